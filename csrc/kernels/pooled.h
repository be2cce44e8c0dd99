// The steps of pooled-softmax scores. A head's dot products are kept as a row, so each key is multiplied once.
#pragma once

namespace ic::IC_ISA {

// The next R heads against one panel of keys. A missing key's scale is NaN, and so are its dot products.
template <class Operand, int R, class Fetch>
IC_INLINE void store_dots(const float* rows, int64_t padded, const F* panel, const float* key_scales, int64_t words,
                          Dots out, Fetch fetch) {
  F dots[R][kTileVectors];
  IC_UNROLL for (int r = 0; r < R; ++r) IC_UNROLL for (int v = 0; v < kTileVectors; ++v) dots[r][v] = F{};
  const int64_t share = ceil_div(words, R);
  for (int64_t row = 0; row < R; ++row) {
    fetch(out.rows + row * out.stride);
    accumulate<Operand>(dots, [&](int r, int64_t w) { return rows + r * padded + w; }, panel, row * share,
                        min((row + 1) * share, words));
  }
  IC_UNROLL for (int r = 0; r < R; ++r)
    IC_UNROLL for (int v = 0; v < kTileVectors; ++v)
      store(out.rows + r * out.stride + v * kLanes, dots[r][v] * load<F>(key_scales + v * kLanes));
}

template <class Operand>
void block_dots(const Heads& heads, const Block& block, int64_t keys, Ahead& ahead, const Dots& out) {
  const int64_t words = ceil_div(heads.head_dim, Operand::kPerWord), rows = heads.queries * heads.per_query;
  // Tiles of nearly equal height, as in `score`.
  const int64_t tiles = ceil_div(rows, 6), height = rows / tiles, taller = rows % tiles;
  // The next block's keys, and the lines that its dot products go to, are fetched a little for each row.
  const int64_t keys_per_row = ceil_div(kPanelKeys, rows);
  const auto fetch = [&](const float* dots) {
    fetch_some(ahead, keys_per_row);
    fetch_bytes<2, kPanelKeys * 4>((const char*)(dots + kScoreBlock));
  };
  for (int64_t tile = 0, row = 0; tile < tiles; row += height + (tile < taller), ++tile)
    with_constant<6>(height + (tile < taller), [&](auto tile_rows) {
      for (int64_t first = 0; first < keys; first += kPanelKeys)
        store_dots<Operand, tile_rows.value>(heads.rows + row * heads.padded, heads.padded,
                                             (const F*)(block.words + first * block.padded), block.scales + first,
                                             words, {out.rows + row * out.stride + first, out.stride}, fetch);
    });
}

// 2^(x * rate), where that exponent is at most 0, to about two units in the last place. NaN stays NaN, and results
// below 1e-37 are 0. It takes two thirds of the instructions of `exp_nonpositive`.
IC_INLINE F exp2_nonpositive(F x, F rate) {
  constexpr float kBiased = kRounder + 127;  // leaves a float's exponent field in the low bits
  const F shifted = fma(x, rate, splat(kBiased)), fraction = fma(x, rate, kBiased - shifted);
  constexpr float kMinimax[] = {0.00967151299f, 0.0555073358f, 0.240222424f, 0.693147004f, 1.f};
  F series = splat(0.00132647273f);
  IC_UNROLL for (float term : kMinimax) series = fma(series, fraction, splat(term));
  return shifted < kBiased - 122 ? F{} : series * (F)((U)shifted << 23);
}

// The dot product with the largest finite logit. Those whose logits are not finite become NaN.
inline float find_peak(float* dots, int64_t count, float scale) {
  const F sign = splat(scale < 0 ? -1.f : 1.f);
  F peaks[2] = {splat(-__FLT_MAX__), splat(-__FLT_MAX__)};
  for (int64_t at = 0; at < count; at += 2 * kLanes)
    IC_UNROLL for (int v = 0; v < 2; ++v) {
      F dot = load<F>(dots + at + v * kLanes);
      const I size = (I)(dot * scale) & 0x7fffffff;
      if (__builtin_expect(greater(size, splat(0x7f7fffff)), 0))
        store(dots + at + v * kLanes, dot = select(size > 0x7f7fffff, splat(__builtin_nanf("")), dot));
      peaks[v] = max(dot * sign, peaks[v]);
    }
  return greatest(max(peaks[0], peaks[1])) * sign[0];
}

// The i-th key is always in lane i % kLanes, so the sum does not depend on where the row's keys start.
inline float exponentiate(float* dots, int64_t count, float scale, const float* later, float* weights) {
  const F nan = splat(__builtin_nanf(""));
  store(dots + count, nan), store(dots + count + kLanes, nan);
  // Halved, no two dot products are further apart than a float holds.
  const F half_peak = splat(find_peak(dots, count, scale) * -0.5f);
  const double rate = scale * (2 * 1.4426950408889634);
  const F rates = splat(float(rate > __FLT_MAX__ ? __FLT_MAX__ : rate < -__FLT_MAX__ ? -__FLT_MAX__ : rate));

  // Summed in runs, or a long row's small terms would be lost beside its large one.
  constexpr int64_t kRun = 64 * kLanes;
  F sums = {};
  for (int64_t begin = 0; begin < count; begin += kRun) {
    F run = {};
    for (int64_t at = begin, end = min(begin + kRun, count); at < end; at += kLanes) {
      fetch_line<2>((const char*)(later + at));
      const F weight = exp2_nonpositive(fma(load<F>(dots + at), splat(0.5f), half_peak), rates);
      store(weights + at, weight);
      run += max(weight, F{});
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
