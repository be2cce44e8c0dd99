// The C interface that backends/native.py loads.
#include <cstring>
#include <iterator>

#include "instruction_sets.h"
#include "ops.h"

namespace ic {
namespace {

void peak_flops(Runtime& runtime, const PeakFlopsCall& call) {
  runtime.run(call.out.size[0], [&](int64_t, int64_t task) {
    *(int64_t*)call.out.at(task) = runtime.kernels.peak_flops(call.operand_bytes, call.rounds);
  });
}

template <class Call>
int64_t enter(void (*op)(Runtime&, const Call&), const void* packed, int64_t set, int64_t threads,
              ParallelFor parallel_for, char* scratch, int64_t capacity) {
  Call call;
  std::memcpy(&call, packed, sizeof call);
  Runtime runtime(*kSets[set].kernels, threads, parallel_for, scratch, capacity);
  op(runtime, call);
  return runtime.result();
}

}  // namespace
}  // namespace ic

#define IC_EXPORT extern "C" __attribute__((visibility("default")))

// Raised whenever a signature or a packed struct changes; ABI_VERSION in backends/native.py must match.
IC_EXPORT int64_t ic_abi_version() { return 4; }

IC_EXPORT int64_t ic_isa_count() { return std::size(ic::kSets); }
IC_EXPORT const char* ic_isa_name(int64_t set) { return ic::kSets[set].kernels->name; }
IC_EXPORT int64_t ic_isa_supported(int64_t set) { return ic::kSets[set].supported(); }

// An op returns the bytes of scratch that it needs, and has run only if `capacity` is that large.
// A negative result is a failure.
#define IC_OP(name)                                                                                         \
  IC_EXPORT int64_t ic_##name(const void* call, int64_t set, int64_t threads, ic::ParallelFor parallel_for, \
                              char* scratch, int64_t capacity) {                                            \
    return ic::enter(ic::name, call, set, threads, parallel_for, scratch, capacity);                        \
  }

IC_OP(index_scores)
IC_OP(topk)
IC_OP(select)
IC_OP(sparse_attention)
IC_OP(linear)
IC_OP(peak_flops)
