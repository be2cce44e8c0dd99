// A matrix times a few vectors. Memory bandwidth bounds it, so the matrix is read once, in place.
#pragma once

namespace ic::IC_ISA {

IC_INLINE float sum_of_lanes(F value) {
  const Quad quad = add_quads(value);
  return (quad[0] + quad[2]) + (quad[1] + quad[3]);
}

// Adds the products of R rows and M inputs to `sums`. scale(r, column, weights) applies a step's scales.
template <class W, int R, int M, class Scale>
IC_INLINE void add_products(const char* const (&row)[R], int64_t columns, Inputs inputs, Scale scale, F (&sums)[R][M]) {
  constexpr int kLine = 64, kAhead = 1024, kLineColumns = kLine * 8 / W::kBits;
  constexpr int kRun = kLineColumns > kStepColumns ? kLineColumns : kStepColumns;  // columns between prefetches
  const auto add = [&](int64_t column, int64_t at, auto read) __attribute__((always_inline)) {
    IC_UNROLL for (int r = 0; r < R; ++r) {
      const TwoVectors weights = scale(r, column, read(row[r] + at));
      IC_UNROLL for (int m = 0; m < M; ++m) {
        const float* input = inputs.data + m * inputs.stride + column;
        sums[r][m] = fma(weights.second, load<F>(input + kLanes), fma(weights.first, load<F>(input), sums[r][m]));
      }
    }
  };
  int64_t column = 0, at = 0;
  while (column + kStepColumns <= columns) {
    // The hardware alone stops at each 4 KiB page.
    IC_UNROLL for (int r = 0; r < R; ++r)
      for (int line = 0; line < W::kStepBytes; line += kLine) __builtin_prefetch(row[r] + at + line + kAhead);
    const int64_t last = min(column + kRun, columns) - kStepColumns;
    for (; column <= last; column += kStepColumns, at += W::kStepBytes)
      add(column, at, [](const char* step) { return W::read(step); });
  }
  if (column < columns) add(column, at, [&](const char* step) { return W::read_some(step, columns - column); });
}

// With ScalesEachStep, every step of a row is scaled as it is read. Otherwise a row has one scale, if any is left.
template <class W, int M, bool ScalesEachStep>
void project_rows(Inputs inputs, const Matrix& matrix, int64_t first, float* scratch, float (*out)[kRowBlock]) {
  constexpr int R = kTileVectors == 4 || M < 3 ? kMaxStreams : 2;  // as many streams as the registers allow
  constexpr int kSecond = kStepColumns > kMaxLanes ? kLanes : 0;  // a shorter step lies within one block
  const int64_t rows = min(kRowBlock, matrix.rows - first);
  const bool has_scales = W::kHasScales && matrix.scales.data;
  RowScales scales[R] = {};
  for (int r = 0; has_scales && r < R; ++r) scales[r].start(matrix, scratch + r * inputs.stride);
  const auto scale = [&, shift = scales[0].shift()](int r, int64_t column, TwoVectors weights) -> TwoVectors {
    if constexpr (!ScalesEachStep) return weights;
    const float* of_row = scratch + r * inputs.stride;
    return {weights.first * of_row[column >> shift], weights.second * of_row[(column + kSecond) >> shift]};
  };
  // Each stream takes neighbouring rows in turn, so that it is one long run to prefetch along.
  const int64_t run = ceil_div(rows, R);
  for (int64_t step = 0; step < run; ++step) {
    const char* row[R];
    for (int r = 0; r < R; ++r) {
      const int64_t number = first + min(r * run + step, rows - 1);
      row[r] = matrix.data + number * matrix.row_step;
      if (has_scales) scales[r].move_to(number);
    }
    F sums[R][M] = {};
    add_products<W>(row, matrix.columns, inputs, scale, sums);
    IC_UNROLL for (int r = 0; r < R; ++r) {
      const float factor = has_scales && !ScalesEachStep ? scratch[r * inputs.stride] : 1;
      IC_UNROLL for (int m = 0; m < M; ++m)
        out[m][min(r * run + step, rows - 1)] = sum_of_lanes(sums[r][m]) * W::kUnit * factor;
    }
  }
}

// The inputs times the scales of one row. Scratch holds a padded row more than the inputs do.
inline Inputs scaled_inputs(Inputs inputs, const Matrix& matrix, int64_t row, float* scratch) {
  float* scaled = scratch + inputs.stride;
  RowScales scales;
  scales.start(matrix, scratch);
  scales.move_to(row);
  for (int64_t m = 0; m < inputs.count; ++m)
    for (int64_t i = 0, at = m * inputs.stride; i < round_up(matrix.columns, kStepColumns); i += kLanes, at += kLanes)
      store(scaled + at, load<F>(inputs.data + at) * scratch[i >> scales.shift()]);
  return {scaled, inputs.count, inputs.stride};
}

inline void project(Inputs inputs, const Matrix& given, int64_t first, float* scratch, float (*out)[kRowBlock]) {
  Matrix matrix = given;
  bool scales_each_step = matrix.scales.data && matrix.scales.block_columns < matrix.columns;
  // Where these rows all have the same scales, it is cheaper to apply those to the inputs.
  if (scales_each_step && matrix.scales.block_rows % kRowBlock == 0) {
    inputs = scaled_inputs(inputs, matrix, first, scratch);
    matrix.scales.data = nullptr, scales_each_step = false;
  }
  with_weights(matrix.number, [&](auto weights) {
    using W = decltype(weights);
    with_constant<kMaxVectors>(inputs.count, [&](auto m) {
      if (scales_each_step) return project_rows<W, m.value, W::kHasScales>(inputs, matrix, first, scratch, out);
      project_rows<W, m.value, false>(inputs, matrix, first, scratch, out);
    });
  });
}

template <class Source, class Widen>
void combine_rows(Inputs inputs, Row first, int64_t stride, int64_t rows, float* out, Widen widen) {
  constexpr int64_t kBytes = sizeof(Source) / kLanes;
  const int64_t out_stride = round_up(first.size, kMaxLanes);
  for (int64_t r = 0; r < rows; ++r)
    for (int64_t m = 0; m < inputs.count; ++m) {
      const char* row = first.data + r * stride;
      const F factor = splat(inputs.data[m * inputs.stride + r]);
      float* sums = out + m * out_stride;
      for (int64_t i = 0; i < first.size; i += kLanes) {
        __builtin_prefetch(row + i * kBytes + 4 * stride);
        const F weights = widen(load_some<Source>(row + i * kBytes, (first.size - i) * kBytes));
        store(sums + i, fma(weights, factor, r ? load<F>(sums + i) : F{}));
      }
    }
}

inline void combine(Inputs inputs, Row first, int64_t stride, int64_t rows, float* out) {
  if (first.dtype == Dtype::bf16)
    combine_rows<Halves>(inputs, first, stride, rows, out, [](Halves h) { return widen_bf16(h); });
  else
    combine_rows<F>(inputs, first, stride, rows, out, [](F value) { return value; });
}

}  // namespace ic::IC_ISA
