// The kernels of the backward pass. As in kernels.h, there are no function bodies here.
//
// In both ops, the heads of one query meet a list of rows. Each row and head have a dot product, which a step turns
// into a weight. The gradient of a head is then a weighted sum of rows, and that of a row a weighted sum of heads.
#pragma once

#include "kernels.h"

namespace ic {

constexpr int64_t kStretchWords = 96;  // a stretch is the rows that one call takes: 96 in fp32, and 192 in bf16
constexpr int64_t kMaxStretch = 2 * kStretchWords;

// A number for each row and head, as [rows, pitch]. Steps pass over it as one run of vectors, so a constant for each
// head is given `period / pitch` times over, and there is room for the last period to be whole.
struct Grid {
  int64_t rows, heads, pitch, period;
};

// One query's heads of one group, as operands.
struct HeadRows {
  char* rows;    // [heads], each padded with zero to `stride` bytes
  char* panels;  // the same along the vector lanes, for the products that want that
  int64_t heads, columns, stride;
};

// Heads, and the weights with which rows take them. Row i's start `places[i] * pitch` operands into `weights`.
struct Weighted {
  HeadRows heads;
  const char* weights;
};

// Rows of a gradient, and what is to be added to them.
struct RowUpdate {
  float* const* rows;  // padded to kMaxLanes; one may appear twice
  const int32_t* places;
  int64_t count, pitch;
  Weighted first, second;  // the second has no heads, or no more columns than the first and as long a stride
};

// The three products, for one type of operand and one way to fill the lanes.
struct Products {
  Dtype operand;
  int64_t pitch_unit;   // a grid's pitch is a multiple of this
  int64_t column_unit;  // `dots` reads rows to a multiple of this
  void (*stage)(Row row, char* out);
  void (*prepare)(const HeadRows& heads);  // fills the panels
  void (*dots)(const HeadRows& heads, const char* const* rows, Grid grid, float* out);
  // Rounds a grid to operands.
  void (*keep)(const float* weights, Grid grid, char* out);
  // sums[head] += sum over rows of weights[row][head] * rows[row]. It spoils the weights.
  // `sums` is [heads, columns rounded up to kMaxLanes], and scratch holds kStretchWords * kValueTile floats.
  void (*add_to_heads)(float* weights, const char* const* rows, Grid grid, int64_t columns, float* scratch,
                       float* sums);
  // Scratch holds 2 * heads * kValueTile floats.
  void (*add_to_rows)(const RowUpdate& update, float* scratch);
};

// For each head: with p = exp(logit - lse), a row's weight is p * share and its logit's gradient
// p * (share * the weight's gradient + offset).
struct SoftmaxConstants {
  const float *lse, *share, *offset;
  float scale;
};

// For each head: the indexer's inputs, and running sums of their gradients.
struct ReluConstants {
  const float *weights, *bias;
  float *grad_weights, *grad_bias;
};

struct BackwardKernels {
  // Rows lie along the lanes for a few heads, and heads do for many. `bf16` is null without its instructions.
  const Products *few_heads, *fp32, *bf16;
  // Of two runs of floats, padded with zero to kMaxLanes.
  float (*dot)(const float* a, const float* b, int64_t count);
  // Replaces the keys' dot products with their gradients, and the values' with the attention weights.
  void (*softmax_step)(SoftmaxConstants constants, Grid grid, float* key_dots, float* value_dots);
  // Replaces dot products with their gradients, given each row's `grad_scores`. Scratch is a grid and a vector.
  void (*relu_step)(ReluConstants constants, Grid grid, const float* grad_scores, float* scratch, float* dots);
  // out[row] += the sum over heads of softmax(dots * scale), where `sinks` [heads] join the denominators.
  // It spoils the dots. Scratch holds two periods.
  void (*add_softmaxes)(float* dots, Grid grid, float scale, const float* sinks, float* scratch, float* out);
};

}  // namespace ic
