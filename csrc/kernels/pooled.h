// The steps of pooled-softmax scores. A head's dot products are kept as a row, so each key is multiplied once.
#pragma once

namespace ic::IC_ISA {

// The next R heads against one panel of keys. A missing key's scale is NaN, and so are its dot products.
template <class Operand, int R>
IC_INLINE void store_dots(const float* rows, int64_t padded, const F* panel, const float* key_scales, int64_t words,
                         Dots out) {
  F dots[R][kTileVectors];
  IC_UNROLL for (int r = 0; r < R; ++r) IC_UNROLL for (int v = 0; v < kTileVectors; ++v) dots[r][v] = F{};
  accumulate<Operand>(dots, [&](int r, int64_t w) { return rows + r * padded + w; }, panel, 0, words);
  IC_UNROLL for (int r = 0; r < R; ++r)
    IC_UNROLL for (int v = 0; v < kTileVectors; ++v)
      store(out.rows + r * out.stride + v * kLanes, dots[r][v] * load<F>(key_scales + v * kLanes));
}

template <class Operand>
void block_dots(const Heads& heads, const Block& block, int64_t keys, Ahead& ahead, const Dots& out) {
  const int64_t words = ceil_div(heads.head_dim, Operand::kPerWord), rows = heads.queries * heads.per_query;
  // Tiles of nearly equal height, as in `score`.
  const int64_t tiles = ceil_div(rows, 6), height = rows / tiles, taller = rows % tiles;
  const int64_t keys_per_tile = ceil_div(kPanelKeys, tiles);
  for (int64_t tile = 0, row = 0; tile < tiles; row += height + (tile < taller), ++tile)
    with_constant<6>(height + (tile < taller), [&](auto tile_rows) {
      for (int64_t first = 0; first < keys; first += kPanelKeys) {
        fetch_some(ahead, keys_per_tile);
        store_dots<Operand, tile_rows.value>(heads.rows + row * heads.padded, heads.padded,
                                            (const F*)(block.words + first * block.padded), block.scales + first, words,
                                            {out.rows + row * out.stride + first, out.stride});
      }
    });
}

// The i-th key is always in lane i % kLanes, so the sum does not depend on where the row's keys start.
inline float exponentiate(float* dots, int64_t count, float scale) {
  const F nan = splat(__builtin_nanf(""));
  store(dots + count, nan), store(dots + count + kLanes, nan);
  // x - x turns an infinity into NaN, which `max` passes over.
  const auto logits = [&](int64_t at) {
    const F scaled = load<F>(dots + at) * scale;
    return scaled + (scaled - scaled);
  };

  F even = splat(-__FLT_MAX__), odd = even;
  for (int64_t at = 0; at < count; at += 2 * kLanes) even = max(logits(at), even), odd = max(logits(at + kLanes), odd);
  const F peaks = max(even, odd);
  float peak = peaks[0];
  for (int i = 1; i < kLanes; ++i) peak = peaks[i] > peak ? peaks[i] : peak;

  // Summed in runs, or a long row's small terms would be lost beside its large one.
  constexpr int64_t kRun = 64 * kLanes;
  F sums = {};
  for (int64_t begin = 0; begin < count; begin += kRun) {
    F run = {};
    for (int64_t at = begin, end = min(begin + kRun, count); at < end; at += kLanes) {
      const F weights = exp_nonpositive(logits(at) - peak);
      store(dots + at, weights);
      run += max(weights, F{});
    }
    sums += run;
  }
  float sum = 0;
  for (int i = 0; i < kLanes; ++i) sum += sums[i];
  return sum;
}

inline void add_weights(const float* weights, int64_t count, float factor, float* scores) {
  const auto added = [&](int64_t at, F earlier) {
    return max(fma(load<F>(weights + at), splat(factor), earlier), splat(-__builtin_inff()));
  };
  int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) store(scores + at, added(at, load<F>(scores + at)));
  const int64_t bytes = (count - at) * 4;
  store_some(scores + at, added(at, load_some<F>(scores + at, bytes)), bytes);
}

}  // namespace ic::IC_ISA
