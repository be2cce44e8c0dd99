// The kernels for the rest of a model's layer. As in kernels.h, there are no function bodies here.
#pragma once

#include "kernels.h"

namespace ic {

constexpr int64_t kMaxVectors = 4;  // inputs that `project` multiplies by a matrix in one pass
constexpr int64_t kRowBlock = 64;   // matrix rows that it takes at a time

struct LayerKernels {
  // out[i][r] = inputs[i] . row r, for up to kMaxVectors inputs and kRowBlock contiguous fp32 or bf16 rows
  // that lie `stride` bytes apart. Each input is padded with zeros to kMaxLanes.
  void (*project)(const float* inputs, int64_t count, Row first, int64_t stride, int64_t rows, float (*out)[kRowBlock]);
  // The same for a transposed matrix: out[i] = sum over r of inputs[i][r] * row r, padded to kMaxLanes.
  void (*combine)(const float* inputs, int64_t count, Row first, int64_t stride, int64_t rows, float* out);
};

}  // namespace ic
