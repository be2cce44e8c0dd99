// The kernels of the backward pass. As in kernels.h, there are no function bodies here.
//
// In both ops, the heads of one query meet a list of rows. Each row and head have a dot product, which a step turns
// into a weight. The gradient of a head is then a weighted sum of rows, and that of a row a weighted sum of heads.
#pragma once

#include "kernels.h"

namespace ic {

constexpr int64_t kStretchWords = 96;  // a stretch is the rows that one call takes: 96 in fp32, and 192 in bf16
constexpr int64_t kMaxStretch = 2 * kStretchWords;
constexpr int64_t kStrip = 32;  // columns to which heads and the rows of gradients are padded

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
  float* const* rows;  // one may appear twice
  const int32_t* places;
  int64_t count, pitch;
  Weighted first, second;  // the second has no heads, or no more columns than the first and as long a stride
};

// The three products, for one type of operand and one way to fill the lanes.
struct Products {
  Dtype operand, rows;  // heads and weights are operands, and rows may be narrower
  int64_t pitch_unit;   // a grid's pitch is a multiple of this
  int64_t column_unit;  // `dots` reads rows to a multiple of this
  void (*stage)(Row row, char* out);
  void (*prepare)(const HeadRows& heads);  // fills the panels
  void (*dots)(const HeadRows& heads, const char* const* rows, Grid grid, float* out);
  // Rounds a grid to operands.
  void (*keep)(const float* weights, Grid grid, char* out);
  // sums[head] += sum over rows of weights[row][head] * rows[row]. It spoils the weights.
  // `sums` is [heads, padded columns], and scratch holds kStretchWords * kValueTile floats.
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

// For each head: the indexer's inputs, and running sums of the scores' gradients where ReLU passes them: alone, and
// times the biased dot product.
struct ReluConstants {
  const float *weights, *bias;
  float *passed, *passed_times_dots;
};

// The scores' gradients for a grid whose heads are those of several queries. Query i's for row r is
// `values[i * stride + places[r]]`.
struct Upstream {
  const float* values;
  const int32_t* places;
  int64_t stride, queries, heads_per_query;
};

// Where ReLU passes, in the two layouts that the tables want. A word stands for 16 rows or heads.
struct ReluBits {
  std::uint32_t* by_rows;   // [rows / 16, pitch]
  std::uint32_t* by_heads;  // [rows, pitch / 16], with room for a vector more
};

// sums[head] += upstream[row] * rows[row], over the rows where the head's bit is set.
struct BitSums {
  float* sums;  // [heads, columns]
  Grid grid;
  const float* upstream;
  const std::uint32_t* by_rows;
  const char* const* rows;  // fp32
  int64_t columns;          // a multiple of kStrip
};

// rows[i] += upstream[places[i]] times the sum of the heads that the bits at that place name.
struct BitUpdate {
  static constexpr int64_t kAhead = 8;

  float* const* rows;  // with kAhead more, which are only fetched
  const int32_t* places;
  int64_t count, pitch;
  const float* upstream;
  const std::uint32_t* by_heads;
  const float* heads;  // [pitch, columns], times their weights
  int64_t columns;     // a multiple of kStrip
};

// The last two products where the weights are bits, for one query. The pitch is a multiple of 16.
struct Tables {
  static constexpr int64_t kScratchFloats = 8 * 16 * 4 * kMaxLanes;

  // It also replaces each dot product with its row's `upstream`, or with 0 where ReLU passes nothing.
  void (*relu_bits)(ReluConstants constants, Grid grid, const float* upstream, float* dots, ReluBits out);
  void (*add_to_heads)(const BitSums& task, float* scratch);
  void (*add_to_rows)(const BitUpdate& update, float* scratch);
};

struct BackwardKernels {
  // Columns lie along the lanes for a few heads, and heads do for many. `bf16` is null without its instructions.
  const Products *few_heads, *few_heads_and_bf16_rows, *fp32, *bf16;
  Tables tables;
  // Of two runs of floats, padded with zero to kMaxLanes.
  float (*dot)(const float* a, const float* b, int64_t count);
  // Replaces the keys' dot products with their gradients, and the values' with the attention weights.
  void (*softmax_step)(SoftmaxConstants constants, Grid grid, float* key_dots, float* value_dots);
  // Replaces dot products with their gradients. Scratch is a grid.
  void (*relu_step)(ReluConstants constants, Grid grid, Upstream upstream, float* scratch, float* dots);
  // out[row] += the sum over heads of softmax(dots * scale), where `sinks` [heads] join the denominators.
  // It spoils the dots. Scratch holds two periods.
  void (*add_softmaxes)(float* dots, Grid grid, float scale, const float* sinks, float* scratch, float* out);
};

}  // namespace ic
