// Attention for the few heads that share one group of keys. Those cannot fill a vector, so here a row's columns lie
// along the lanes, and rows are read where they are. No sum's order depends on the tile that it is in.
#pragma once

namespace ic::IC_ISA {

constexpr int kHeadTile = 3;  // with four keys or four vectors of values, twelve sums

IC_INLINE F widened(F values) { return values; }
IC_INLINE F widened(Halves values) { return widen_bf16(values); }

// Calls body(Constant<heads>, first) for tiles that cover `count` heads. None but the only one has a single head.
template <class Body>
IC_INLINE void for_each_head_tile(int64_t count, Body body) {
  for (int64_t first = 0, heads; first < count; first += heads) {
    heads = count - first == kHeadTile + 1 ? 2 : min(kHeadTile, count - first);
    with_constant<kHeadTile>(heads, [&](auto constant) { body(constant, first); });
  }
}

// The dot products of R heads with four rows.
template <class Source, int R>
IC_INLINE void dots_tile(const float* q, int64_t width, const char* const* rows, const char* const* next, float* out,
                         int64_t out_stride) {
  constexpr int64_t kBytes = sizeof(Source) / kLanes;
  F sums[R][4];
  IC_UNROLL for (int r = 0; r < R; ++r) IC_UNROLL for (int i = 0; i < 4; ++i) sums[r][i] = F{};
  for (int64_t begin = 0; begin < width; begin += kMaxLanes) {
    IC_UNROLL for (int i = 0; i < 4; ++i) __builtin_prefetch(next[i] + begin * kBytes);
    IC_UNROLL for (int step = 0; step < kMaxLanes; step += kLanes) {
      const int64_t column = begin + step;
      F heads[R];
      IC_UNROLL for (int r = 0; r < R; ++r) heads[r] = load<F>(q + r * width + column);
      IC_UNROLL for (int i = 0; i < 4; ++i) {
        const F key = in_register(widened(load<Source>(rows[i] + column * kBytes)));
        IC_UNROLL for (int r = 0; r < R; ++r) sums[r][i] = fma(key, heads[r], sums[r][i]);
      }
    }
  }
  IC_UNROLL for (int r = 0; r < R; ++r) {
    transpose_quads(sums[r]);
    store(out + r * out_stride, add_quads((sums[r][0] + sums[r][1]) + (sums[r][2] + sums[r][3])));
  }
}

template <class Source>
void dots_of(const Visit& visit, const float* q, float* logits) {
  const int64_t width = visit.width, stride = visit.logits_stride;
  for (int64_t first = 0; first < visit.count; first += 4)
    for_each_head_tile(visit.heads, [&](auto heads, int64_t head) {
      dots_tile<Source, heads.value>(q + head * width, width, visit.rows + first, visit.next + first,
                                     logits + head * stride + first, stride);
    });
}

inline void row_dots(const Visit& visit, const float* q, float* logits) {
  visit.dtype == Dtype::bf16 ? dots_of<Halves>(visit, q, logits) : dots_of<F>(visit, q, logits);
}

// Adds the weighted rows to V vectors of R heads' sums, from `column` on.
template <class Source, int R, int V>
IC_INLINE void weighted_tile(const Visit& visit, int64_t column, const float* weights, float* out) {
  constexpr int64_t kBytes = sizeof(Source) / kLanes;
  const int64_t width = visit.width, stride = visit.logits_stride;
  F sums[R][V];
  IC_UNROLL for (int r = 0; r < R; ++r)
    IC_UNROLL for (int v = 0; v < V; ++v) sums[r][v] = load<F>(out + r * width + v * kLanes);
  for (int64_t i = 0; i < visit.count; ++i) {
    const char *row = visit.rows[i] + column * kBytes, *next = visit.next[i] + column * kBytes;
    IC_UNROLL for (unsigned at = 0; at < V * sizeof(Source); at += 64) __builtin_prefetch(next + at);
    F weight[R];
    IC_UNROLL for (int r = 0; r < R; ++r) weight[r] = splat(weights[r * stride + i]);
    IC_UNROLL for (int v = 0; v < V; ++v) {
      const F value = in_register(widened(load<Source>(row + v * sizeof(Source))));
      IC_UNROLL for (int r = 0; r < R; ++r) sums[r][v] = fma(value, weight[r], sums[r][v]);
    }
  }
  IC_UNROLL for (int r = 0; r < R; ++r)
    IC_UNROLL for (int v = 0; v < V; ++v) store(out + r * width + v * kLanes, sums[r][v]);
}

template <class Source>
void weighted_sums_of(const Visit& visit, const float* weights, float* sums) {
  for (int64_t column = 0; column < visit.width; column += 4 * kLanes)
    with_constant<4>((visit.width - column) / kLanes, [&](auto vectors) {
      for_each_head_tile(visit.heads, [&](auto heads, int64_t head) {
        weighted_tile<Source, heads.value, decltype(vectors)::value>(
            visit, column, weights + head * visit.logits_stride, sums + head * visit.width + column);
      });
    });
}

inline void add_rows(const Visit& visit, const float* weights, float* sums) {
  visit.dtype == Dtype::bf16 ? weighted_sums_of<Halves>(visit, weights, sums) : weighted_sums_of<F>(visit, weights, sums);
}

inline Softmax softmax(float* dots, int64_t count, float scale) {
  I lane;
  for (int i = 0; i < kLanes; ++i) lane[i] = i;
  // Starting from a finite number keeps a row whose logits are all -inf from becoming NaN.
  F peaks = splat(-__FLT_MAX__), sums = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    F logits = load<F>(dots + i) * scale;
    if (count - i < kLanes) logits = select(lane < int32_t(count - i), logits, splat(-__builtin_inff()));
    store(dots + i, logits);
    peaks = max(logits, peaks);
  }
  Softmax result = {peaks[0], 0};
  for (int i = 1; i < kLanes; ++i) result.max = peaks[i] > result.max ? peaks[i] : result.max;
  for (int64_t i = 0; i < count; i += kLanes) {
    const F weights = exp_nonpositive(load<F>(dots + i) - result.max);
    store(dots + i, weights);
    sums += weights;
  }
  for (int i = 0; i < kLanes; ++i) result.sum += sums[i];
  return result;
}

}  // namespace ic::IC_ISA
