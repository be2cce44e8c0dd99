// Gathers the kernels of the backward pass.
#pragma once

#include "backward_kernels.h"
#include "kernels/backward_products.h"
#include "kernels/backward_steps.h"
#include "kernels/backward_tables.h"

namespace ic::IC_ISA {
namespace backward {

template <class Operand, class Lanes, int64_t PitchUnit, int64_t ColumnUnit>
constexpr Products kProducts = {Operand::kDtype, PitchUnit, ColumnUnit, Operand::stage, Lanes::prepare, Lanes::dots,
                                keep<Operand>, add_to_heads<Operand>, add_to_rows<Operand>};

constexpr const Products* kFewHeads = &kProducts<Fp32, FewHeads, 4, kMaxLanes>;
constexpr const Products* kFp32 = &kProducts<Fp32, ManyHeads<Fp32>, kMaxLanes, 1>;
#ifdef IC_BF16_DOT
constexpr const Products* kBf16 = &kProducts<Bf16, ManyHeads<Bf16>, kMaxLanes, 2>;
#else
constexpr const Products* kBf16 = nullptr;
#endif

constexpr Tables kByTables = {relu_bits, look_up_for_heads, look_up_for_rows};
constexpr BackwardKernels kAll = {kFewHeads, kFp32, kBf16, kByTables, dot, softmax_step, relu_step, add_softmaxes};

}  // namespace backward

constexpr BackwardKernels kBackwardKernels = backward::kAll;

}  // namespace ic::IC_ISA
