// Compiled once for each instruction set, into the namespace ic::IC_ISA.
// The kernels use no standard templates, whose copies the linker would share between the sets.
#include IC_SIMD_HEADER

// Each header builds on those above it.
#include "kernels/numbers.h"
#include "kernels/operands.h"
#include "kernels/formats.h"
#include "kernels/tile.h"
#include "kernels/scores.h"
#include "kernels/scan.h"
#include "kernels/one_query.h"
#include "kernels/int8.h"
#include "kernels/attention.h"
#include "kernels/pooled.h"
#include "kernels/estimates.h"
#include "kernels/row_tiles.h"
#include "kernels/few_heads.h"
#include "kernels/grouped_attention.h"
#include "kernels/layer.h"
#include "kernels/backward.h"
#include "kernels/topk.h"
#include "kernels/peak_flops.h"

namespace ic::IC_ISA {

template <class Arithmetic>
constexpr Scoring kScoring = {Arithmetic::prepare, pack_keys<Arithmetic>, score<Arithmetic>};

template <class Operand>
constexpr Engine kEngine = {Operand::kDtype, kFewHeads<Operand>, kScoring<Floating<Operand>>,
                            kScoring<ScaledFloating<Operand>>, scan<Operand, Totals>, block_dots<Operand>,
                            scan<Operand, Dots>, score_one_query<Operand>, Operand::stage,
                            decode_attention_row<Operand>, pack_query, attend<Operand>, attend_few_heads<Operand>,
                            weigh_rows<Operand>, add_rows<Operand>};

#ifdef IC_BF16_DOT
constexpr const Engine* kBf16Engine = &kEngine<Bf16>;
#else
constexpr const Engine* kBf16Engine = nullptr;
#endif

const Kernels kernels = {IC_ISA_NAME, &kEngine<Fp32>, kBf16Engine, kScoring<Integer<false>>, kScoring<Integer<true>>,
                         kEstimating, kFinerEstimating, top, keep_best, exponentiate, add_weights, find_rows, merge,
                         store_scaled, &kLayerKernels, &kBackwardKernels, peak_flops};

}  // namespace ic::IC_ISA
