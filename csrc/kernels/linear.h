// A matrix times a few vectors. Memory bandwidth bounds it, so the matrix is read once, in place.
#pragma once

namespace ic::IC_ISA {

IC_INLINE float sum_of_lanes(F value) {
  const Quad quad = add_quads(value);
  return (quad[0] + quad[2]) + (quad[1] + quad[3]);
}

template <class W, int M>
void project_rows(Inputs inputs, const Matrix& matrix, int64_t first, float* scratch, float (*out)[kRowBlock]) {
  constexpr int R = kTileVectors == 4 || M < 3 ? kMaxStreams : 2;  // as many streams as the registers allow
  constexpr int kSecond = kStepColumns > kMaxLanes ? kLanes : 0;  // a shorter step lies within one block
  const int64_t rows = min(kRowBlock, matrix.rows - first), columns = matrix.columns;
  RowScales scales[R];
  if constexpr (W::kHasScales)
    for (int r = 0; r < R; ++r) scales[r].start(matrix, scratch + r * inputs.stride);
  // Each stream takes neighbouring rows in turn, so that it is one long run to prefetch along.
  const int64_t run = ceil_div(rows, R);
  for (int64_t step = 0; step < run; ++step) {
    const char* row[R];
    for (int r = 0; r < R; ++r) {
      const int64_t number = first + min(r * run + step, rows - 1);
      row[r] = matrix.data + number * matrix.row_step;
      if constexpr (W::kHasScales) scales[r].move_to(number);
    }
    F sums[R][M] = {};
    const int shift = W::kHasScales ? scales[0].shift() : 0;
    const auto add = [&](int64_t column, auto read) __attribute__((always_inline)) {
      IC_UNROLL for (int r = 0; r < R; ++r) {
        TwoVectors weights = read(row[r] + std::uint64_t(column) / kStepColumns * W::kStepBytes);
        if constexpr (W::kHasScales) {
          weights.first *= scratch[r * inputs.stride + (column >> shift)];
          weights.second *= scratch[r * inputs.stride + ((column + kSecond) >> shift)];
        }
        IC_UNROLL for (int m = 0; m < M; ++m) {
          const float* input = inputs.data + m * inputs.stride + column;
          sums[r][m] = fma(weights.second, load<F>(input + kLanes), fma(weights.first, load<F>(input), sums[r][m]));
        }
      }
    };
    int64_t column = 0;
    for (; column + kStepColumns <= columns; column += kStepColumns)
      add(column, [](const char* at) {
        // The hardware alone stops at each 4 KiB page. Weights are read once, so they need not evict Python's own data.
        for (int line = 0; line < W::kStepBytes; line += 64) __builtin_prefetch(at + line + 512, 0, 0);
        return W::read(at);
      });
    if (column < columns) add(column, [&](const char* at) { return W::read_some(at, columns - column); });

    IC_UNROLL for (int r = 0; r < R; ++r)
      IC_UNROLL for (int m = 0; m < M; ++m) out[m][min(r * run + step, rows - 1)] = sum_of_lanes(sums[r][m]) * W::kUnit;
  }
}

inline void project(Inputs inputs, const Matrix& matrix, int64_t first, float* scratch, float (*out)[kRowBlock]) {
  with_weights(matrix.number, [&](auto weights) {
    with_constant<kMaxVectors>(inputs.count, [&](auto m) {
      project_rows<decltype(weights), m.value>(inputs, matrix, first, scratch, out);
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
