// The ops for the rest of a model's layer, in the order in which backends/cpu_layer.py packs their arguments.
#pragma once

#include "keys.h"
#include "layer_kernels.h"

namespace ic {

struct LinearCall {
  Tensor x;       // [...,K] or [...,H,K], with a few tokens
  Tensor weight;  // fp32 or bf16 [N,K] or [H,N,K], contiguous along K or N
  Tensor bias;    // [N], or absent, as it must be for a weight that is not contiguous along K
  Tensor out;     // fp32 or bf16 [...,N] or [...,H,N]
};

struct QuantizedLinearCall {
  Tensor x;     // [...,K], with a few tokens
  Tensor bias;  // [N], or absent
  Tensor out;   // [...,N]
  Matrix weight;
};

struct DequantizeCall {
  Tensor out;  // [N,K]
  Matrix weight;
};

struct WriteCacheCall {
  Tensor slots;   // [n]
  Tensor values;  // [n,D] or [n,G,D]
  Keys keys;      // with no table
  int64_t ue8m0;
};

struct HadamardCall {
  Tensor x, out;  // [n,D]
  double factor;
};

struct NormRopeCall {
  Tensor x;             // fp32 or bf16 [B,T,D] or [B,T,H,D]
  Tensor weight, bias;  // [n] for the first n columns, or absent
  Tensor cos, sin;      // [B,T,*] or [1,T,*], or absent
  Tensor out;           // as x, or else a cache [B,S,D] or [B,H,S,D]; its rows are contiguous
  Tensor starts;        // [B], or absent. Token t of row b goes to starts[b] + offset + t, if there is such a place.
  int64_t is_cache, offset, rope_start, rope_width, interleaved;
  double eps;
};

// The rows along a tensor's last axis, counted over all its other axes.
inline int64_t row_count(const Tensor& tensor) {
  int64_t count = 1;
  for (int axis = 0; axis < tensor.axes() - 1; ++axis) count *= tensor.size[axis];
  return count;
}

inline Row row_of(const Tensor& tensor, int64_t number) {
  const int last = tensor.axes() - 1;
  const char* data = tensor.data;
  for (int axis = last - 1; axis >= 0; --axis) {
    data += number % tensor.size[axis] * tensor.step(axis);
    number /= tensor.size[axis];
  }
  return {data, tensor.size[last], tensor.step(last), tensor.dtype};
}

constexpr int64_t padded(int64_t size) { return round_up(size, kColumnStep); }

// Copies a row as fp32, padded with zeros.
inline void stage_padded(const Kernels& kernels, Row row, float* out) {
  kernels.fp32->stage(row, (char*)out);
  std::fill(out + row.size, out + padded(row.size), 0.f);
}

// Rows to a task, so that a task is worth waking a thread for.
constexpr int64_t rows_per_task(int64_t row_size) { return ceil_div(1 << 15, row_size); }

}  // namespace ic
