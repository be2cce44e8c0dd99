// A matrix times a few vectors. Memory bandwidth bounds it, so the matrix is read once, in place.
#pragma once

namespace ic::IC_ISA {

template <int M, class Source, class Widen>
void project_rows(const float* inputs, Row first, int64_t stride, int64_t rows, float (*out)[kRowBlock], Widen widen) {
  constexpr int R = kTileVectors == 4 || M < 4 ? 4 : 2;  // as many streams of weights as the registers allow
  constexpr int64_t kBytes = sizeof(Source) / kLanes;
  const int64_t input_stride = ceil_div(first.size, kMaxLanes) * kMaxLanes;
  // Each stream takes neighbouring rows in turn, so that it is one long run to prefetch along.
  const int64_t run = ceil_div(rows, R);
  for (int64_t step = 0; step < run; ++step) {
    const char* row[R];
    F sums[R][M];
    IC_UNROLL for (int r = 0; r < R; ++r) {
      row[r] = first.data + min(r * run + step, rows - 1) * stride;
      IC_UNROLL for (int m = 0; m < M; ++m) sums[r][m] = F{};
    }
    const auto add = [&](int64_t column, int64_t columns) {
      IC_UNROLL for (int r = 0; r < R; ++r) {
        // The hardware alone stops at each 4 KiB page. Weights are read once, so they need not evict Python's own data.
        __builtin_prefetch(row[r] + column * kBytes + 512, 0, 0);
        const F weights = widen(load_some<Source>(row[r] + column * kBytes, columns * kBytes));
        IC_UNROLL for (int m = 0; m < M; ++m)
          sums[r][m] = fma(weights, load<F>(inputs + m * input_stride + column), sums[r][m]);
      }
    };
    int64_t column = 0;
    for (; column + kLanes <= first.size; column += kLanes) add(column, kLanes);
    if (column < first.size) add(column, std::uint64_t(first.size) % kLanes);

    IC_UNROLL for (int r = 0; r < R; ++r)
      IC_UNROLL for (int m = 0; m < M; ++m) {
        F total = sums[r][m];
        IC_UNROLL for (int lanes = kLanes; lanes > 1; lanes /= 2) total = add_pairs(total, total);
        out[m][min(r * run + step, rows - 1)] = total[0];
      }
  }
}

inline void project(const float* inputs, int64_t count, Row first, int64_t stride, int64_t rows,
                    float (*out)[kRowBlock]) {
  with_constant<kMaxVectors>(count, [&](auto m) {
    if (first.dtype == Dtype::bf16)
      project_rows<m.value, Halves>(inputs, first, stride, rows, out, [](Halves h) { return widen_bf16(h); });
    else
      project_rows<m.value, F>(inputs, first, stride, rows, out, [](F value) { return value; });
  });
}

template <class Source, class Widen>
void combine_rows(const float* inputs, int64_t count, Row first, int64_t stride, int64_t rows, float* out,
                  Widen widen) {
  constexpr int64_t kBytes = sizeof(Source) / kLanes;
  const int64_t input_stride = round_up(rows, kMaxLanes), out_stride = round_up(first.size, kMaxLanes);
  for (int64_t r = 0; r < rows; ++r)
    for (int64_t m = 0; m < count; ++m) {
      const char* row = first.data + r * stride;
      const F factor = splat(inputs[m * input_stride + r]);
      float* sums = out + m * out_stride;
      for (int64_t i = 0; i < first.size; i += kLanes) {
        __builtin_prefetch(row + i * kBytes + 4 * stride);
        const F weights = widen(load_some<Source>(row + i * kBytes, (first.size - i) * kBytes));
        store(sums + i, fma(weights, factor, r ? load<F>(sums + i) : F{}));
      }
    }
}

inline void combine(const float* inputs, int64_t count, Row first, int64_t stride, int64_t rows, float* out) {
  if (first.dtype == Dtype::bf16)
    combine_rows<Halves>(inputs, count, first, stride, rows, out, [](Halves h) { return widen_bf16(h); });
  else
    combine_rows<F>(inputs, count, first, stride, rows, out, [](F value) { return value; });
}

}  // namespace ic::IC_ISA
