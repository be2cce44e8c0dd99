// The C interface that backends/native.py loads.
#include <iterator>

#include "entry.h"
#include "instruction_sets.h"
#include "ops.h"

namespace ic {
namespace {

void peak_flops(Runtime& runtime, const PeakFlopsCall& call) {
  runtime.run(call.out.size[0], [&](int64_t, int64_t task) {
    *(int64_t*)call.out.at(task) = runtime.kernels.peak_flops(call.operand_bytes, call.rounds);
  });
}

}  // namespace

const Kernels& kernels_of(int64_t set) { return *kSets[set].kernels; }

}  // namespace ic

// Raised whenever a signature or a packed struct changes; ABI_VERSION in backends/native.py must match.
IC_EXPORT int64_t ic_abi_version() { return 6; }

IC_EXPORT int64_t ic_isa_count() { return std::size(ic::kSets); }
IC_EXPORT const char* ic_isa_name(int64_t set) { return ic::kSets[set].kernels->name; }
IC_EXPORT int64_t ic_isa_supported(int64_t set) { return ic::kSets[set].supported(); }

IC_OP(index_scores)
IC_OP(topk)
IC_OP(select)
IC_OP(sparse_attention)
IC_OP(peak_flops)
