// Attention of one query's heads over one segment of selected rows, and the merging of segments.
#pragma once

namespace ic::IC_ISA {

// exp(x) for x <= 0, to about one unit in the last place. NaN stays NaN, and results below 1e-37 are 0.
IC_INLINE F exp_nonpositive(F x) {
  constexpr float kMin = -85.f;
  const F clamped = max(splat(kMin), x);
  const F shifted = fma(clamped, splat(1.44269504f), splat(kRounder));
  const F n = shifted - kRounder;
  // ln 2 in two parts, the first short enough for its product with n to be exact.
  const F r = fma(n, splat(-0x1.7f7d1cp-20f), fma(n, splat(-0x1.62e4p-1f), clamped));
  constexpr float kTaylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f};
  F series = splat(1.f / 5040);
  IC_UNROLL for (float term : kTaylor) series = fma(series, r, splat(term));
  return select(x < kMin, F{}, series * (F)(((U)shifted + 127) << 23));
}

// logits[key][head] for one panel of heads; a key's row is `width` vectors long.
template <class Operand, int V>
void logits_panel(const F* panel, int64_t words, const char* const* rows, int64_t count, float scale, F* logits,
                  int64_t width) {
  constexpr int R = tile_rows(V);
  for (int64_t first = 0; first < count; first += R) {
    const char* tile[2 * R];  // this tile's rows and the next one's; the last row stands in past the end
    IC_UNROLL for (int r = 0; r < 2 * R; ++r) tile[r] = rows[min(first + r, count - 1)];
    F dots[R][V];
    dot_tile<Operand>(dots, tile, tile + R, panel, words);
    IC_UNROLL for (int r = 0; r < R; ++r) {
      F* out = logits + min(first + r, count - 1) * width;
      IC_UNROLL for (int v = 0; v < V; ++v) out[v] = dots[r][v] * scale;
    }
  }
}

// Replaces V columns of logits with exp(logit - max), joined into words along the key axis.
template <class Operand, int V>
void exponentiate(F* logits, int64_t count, int64_t width, float* max_out, float* sum_out) {
  F peak[V], sum[V];
  // Starting from a finite number keeps a segment whose logits are all -inf from becoming NaN.
  IC_UNROLL for (int v = 0; v < V; ++v) peak[v] = splat(-__FLT_MAX__), sum[v] = F{};
  for (int64_t key = 0; key < count; ++key)
    IC_UNROLL for (int v = 0; v < V; ++v) peak[v] = max(peak[v], logits[key * width + v]);

  for (int64_t key = 0; key < count; key += Operand::kPerWord) {
    IC_UNROLL for (int v = 0; v < V; ++v) {
      F weights[Operand::kPerWord];
      IC_UNROLL for (int i = 0; i < Operand::kPerWord; ++i) {
        weights[i] = key + i < count ? exp_nonpositive(logits[(key + i) * width + v] - peak[v]) : F{};
        sum[v] += weights[i];
      }
      logits[key / Operand::kPerWord * width + v] = Operand::join(weights);
    }
  }
  IC_UNROLL for (int v = 0; v < V; ++v) store(max_out + v * kLanes, peak[v]), store(sum_out + v * kLanes, sum[v]);
}

// out[head][column] = sum over keys of weights[key][head] * panel[key][column], for R heads.
template <class Operand, int R, int V>
void values_tile(const float* weights, int64_t weights_stride, const F* panel, int64_t words, float* out,
                 int64_t out_stride) {
  F sums[R][V];
  IC_UNROLL for (int r = 0; r < R; ++r) IC_UNROLL for (int v = 0; v < V; ++v) sums[r][v] = F{};
  accumulate<Operand>(sums, [&](int r, int64_t w) { return weights + w * weights_stride + r; }, panel, 0, words);
  IC_UNROLL for (int r = 0; r < R; ++r)
    IC_UNROLL for (int v = 0; v < V; ++v) store(out + r * out_stride + v * kLanes, sums[r][v]);
}

// Packs V vectors of value columns from `column` on, with words along the key axis.
template <class Operand, int V>
void pack_values(const char* const* rows, int64_t count, int64_t column, int64_t v_dim, F* panel) {
  const auto pack = [&](int64_t last_columns) {
    for (int64_t key = 0; key < count; key += Operand::kPerWord)
      IC_UNROLL for (int v = 0; v < V; ++v)
        *panel++ = Operand::join_rows(rows + key, count - key, column + v * kLanes, v < V - 1 ? kLanes : last_columns);
  };
  // A constant width lets the compiler drop the check for a partial vector.
  v_dim - column >= V * kLanes ? pack(kLanes) : pack(std::uint64_t(v_dim) % kLanes);
}

template <class Operand>
void attend(HeadPanels query, const char* const* rows, int64_t count, int64_t v_dim, float scale, float* scratch,
            Partial out) {
  const int64_t width = ceil_div(query.heads, kLanes), key_words = ceil_div(count, Operand::kPerWord);
  F* values = (F*)scratch;
  F* logits = values + kSegment * kTileVectors;

  for_each_panel(width, [&](auto vectors, int64_t first) {
    constexpr int V = vectors.value;
    logits_panel<Operand, V>(query_panel(query, first), query.words, rows, count, scale, logits + first, width);
    exponentiate<Operand, V>(logits + first, count, width, out.max + first * kLanes, out.sum + first * kLanes);
  });

  for_each_panel(ceil_div(v_dim, kLanes), [&](auto vectors, int64_t first) {
    constexpr int V = vectors.value, R = 6;
    pack_values<Operand, V>(rows, count, first * kLanes, v_dim, values);
    for (int64_t head = 0; head < query.heads; head += R)
      with_constant<R>(query.heads - head, [&](auto heads) {
        values_tile<Operand, heads.value, V>((const float*)logits + head, width * kLanes, values, key_words,
                                             out.values + head * out.stride + first * kLanes, out.stride);
      });
  });
}

inline void merge(Partial total, Partial part, int64_t heads, int64_t v_dim) {
  for (int64_t first = 0; first < heads; first += kLanes) {
    const F old_max = load<F>(total.max + first), part_max = load<F>(part.max + first);
    const F new_max = max(old_max, part_max);
    const F keep = exp_nonpositive(old_max - new_max), add = exp_nonpositive(part_max - new_max);
    store(total.max + first, new_max);
    store(total.sum + first, fma(load<F>(total.sum + first), keep, load<F>(part.sum + first) * add));
    for (int64_t lane = 0; lane < min(kLanes, heads - first); ++lane) {
      float* into = total.values + (first + lane) * total.stride;
      const float* from = part.values + (first + lane) * part.stride;
      const F keep_head = splat(keep[lane]), add_head = splat(add[lane]);
      for (int64_t i = 0; i < v_dim; i += kLanes)
        store(into + i, fma(load<F>(into + i), keep_head, load<F>(from + i) * add_head));
    }
  }
}

inline void store_scaled(const float* values, int64_t count, float factor, Dtype dtype, char* out) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const F value = load<F>(values + i) * factor;
    if (dtype == Dtype::bf16)
      store_some(out + i * 2, narrow_bf16(value), (count - i) * 2);
    else
      store_some(out + i * 4, value, (count - i) * 4);
  }
}

}  // namespace ic::IC_ISA
