// The kernels for the rest of a model's layer. As in kernels.h, there are no function bodies here.
#pragma once

#include "kernels.h"

namespace ic {

constexpr int64_t kMaxVectors = 4;               // inputs that `project` multiplies by a matrix in one pass
constexpr int64_t kRowBlock = 64;                // matrix rows that it takes at a time
constexpr int64_t kMaxStreams = 4;               // rows that it reads side by side
constexpr int64_t kScaleRows = kMaxVectors + 1;  // enough for the scales of each stream, or for scaled inputs
constexpr int64_t kColumnStep = 2 * kMaxLanes;   // rows of fp32 in scratch are padded to it

// Mirrored by NUMBERS in backends/cpu_layer.py. cache/weights.py says what the codes are.
enum class Number : int64_t { f32, bf16, e4m3, int8, int4, e2m1, ue8m0, f16 };

// One scale for each block of a quantised matrix. Steps are in bytes.
struct Scales {
  const char* data;
  Number number;
  int64_t row_step, column_step;
  int64_t block_rows, block_columns;
  double divisor;
};

// Weights with contiguous rows. Those in fp32 or bf16 have no scales.
struct Matrix {
  const char* data;
  Number number;
  int64_t rows, columns;
  int64_t row_step;  // in bytes
  Scales scales;
};

// Up to kMaxVectors inputs in fp32, each padded with zeros to kColumnStep.
struct Inputs {
  const float* data;
  int64_t count, stride;
};

// RMSNorm of a row's first `size` columns, or LayerNorm if there is a bias. Both rows are padded.
struct Norm {
  const float *weight, *bias;
  int64_t size;
  float eps;
};

// RoPE on `pairs` pairs of columns from `start`, which end up half of those columns apart. The angles are padded.
struct Rotation {
  const float *cos, *sin;
  int64_t start, pairs;
  bool interleaved;  // whether they begin as neighbours
};

struct LayerKernels {
  // out[i][r] = input i . row (first + r), for up to kRowBlock rows from a multiple of that. A block's columns must be
  // all of a row, or a power of two from kMaxLanes. With scales, scratch holds kScaleRows padded rows.
  void (*project)(Inputs inputs, const Matrix& matrix, int64_t first, float* scratch, float (*out)[kRowBlock]);
  // The same for a transposed matrix: out[i] = sum over r of inputs[i][r] * row r, padded to kMaxLanes.
  void (*combine)(Inputs inputs, Row first, int64_t stride, int64_t rows, float* out);
  // Writes `count` quantised rows from `first`, in any blocks, as floats. Scratch holds two padded rows.
  void (*widen_rows)(const Matrix& matrix, int64_t first, int64_t count, float* scratch, Dtype dtype, char* out);
  // Rounds padded fp32 values to a floating type.
  void (*narrow_row)(const float* values, int64_t count, Dtype dtype, char* out);
  // Writes one padded row in a quantised cache's format.
  void (*encode)(Format format, bool ue8m0, const float* values, int64_t size, char* data, char* scales);
  // The Hadamard transform of a padded row, times `factor`, in place.
  void (*hadamard)(float* values, int64_t size, float factor);
  // These two work in place on a padded row that came from fp32 or bf16. `spare` holds another.
  void (*normalize)(float* values, Norm norm, Dtype dtype);
  void (*rotate)(float* values, Rotation rotation, Dtype dtype, float* spare);
};

}  // namespace ic
