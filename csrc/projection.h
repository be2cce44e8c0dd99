// One task of a linear layer, for the schedules that multiply a few tokens by matrices.
#pragma once

#include "layer_ops.h"

namespace ic {

// The matrix along a tensor's last two axes.
inline Matrix matrix_of(const Tensor& weight) {
  const int last = weight.axes() - 1;
  const Number number = weight.dtype == Dtype::bf16 ? Number::bf16 : Number::f32;
  return {weight.data, number, weight.size[last - 1], weight.size[last], weight.step(last - 1), {}};
}

inline int64_t projection_scratch(const Matrix& matrix) {
  return matrix.scales.data ? kScaleRows * padded(matrix.columns) : 0;
}

// Calls write(token, sums, count) with the outputs of up to kRowBlock rows from `first`, for any number of tokens.
template <class Write>
void project_block(const Kernels& kernels, Inputs inputs, const Matrix& matrix, const Tensor& bias, int64_t first,
                   float* scratch, Write write) {
  const int64_t rows = std::min(kRowBlock, matrix.rows - first);
  float sums[kMaxVectors][kRowBlock] = {}, offsets[kRowBlock] = {};
  if (bias.data) kernels.fp32->stage({bias.at(first), rows, bias.step(0), bias.dtype}, (char*)offsets);
  for (int64_t token = 0; token < inputs.count; token += kMaxVectors) {
    const int64_t count = std::min(kMaxVectors, inputs.count - token);
    kernels.layer->project({inputs.data + token * inputs.stride, count, inputs.stride}, matrix, first, scratch, sums);
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t r = 0; r < kRowBlock; ++r) sums[i][r] += offsets[r];
      write(token + i, sums[i], rows);
    }
  }
}

}  // namespace ic
