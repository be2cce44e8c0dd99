// The last step of attention, which both of its schedules share.
#pragma once

#include <cmath>
#include <limits>

#include "ops.h"

namespace ic {

// Writes one head's `out` and `lse` from its unnormalised `values`, which are null if it had no key.
inline void write_head(const Kernels& kernels, const AttentionCall& call, int64_t batch, int64_t query, int64_t head,
                       Softmax softmax, const float* values) {
  const int64_t v_dim = call.out.size[3];
  char* out = call.out.at(batch, query, head);
  constexpr float kNone = -std::numeric_limits<float>::infinity();
  if (call.max_logits.data)
    *(float*)call.max_logits.at(batch, query, head) = values && softmax.sum != 0 ? softmax.max : kNone;
  if (call.lse.data) *(float*)call.lse.at(batch, query, head) = values ? softmax.max + std::log(softmax.sum) : kNone;
  if (!values) {
    std::fill_n(out, v_dim * byte_size(call.out.dtype), 0);
    return;
  }
  const float sink = call.sink.data ? std::exp(*(const float*)call.sink.at(head) - softmax.max) : 0.f;
  kernels.store_scaled(values, v_dim, softmax.sum == 0 ? 0 : 1 / (softmax.sum + sink), call.out.dtype, out);
}

}  // namespace ic
