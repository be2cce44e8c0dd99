// Tiles for attention with a few heads: those of one group of keys, or of one tensor-parallel rank. They cannot fill a
// vector, so here a row's columns lie along the lanes, and rows are read where they are. No sum's order depends on the
// tile that it is in.
#pragma once

namespace ic::IC_ISA {

constexpr int kHeadTile = kTileVectors == 4 ? 4 : 3;  // with four keys or four vectors of values, 16 or 12 sums

// More heads than this can be dealt into tiles of kHeadTile and of one less.
constexpr int kMaxLoneTile = kHeadTile == 4 ? 5 : 3;

// One vector of a row, loaded once however many instructions use it.
IC_INLINE F read(const void* from) {
  typedef float Unaligned __attribute__((vector_size(sizeof(F)), aligned(2)));
  return in_register(*(const Unaligned*)from);
}

// Rows that are stored as operands.
template <class FloatOperand>
struct AsStored {
  using Operand = FloatOperand;
  static constexpr int64_t kBytes = 4 / Operand::kPerWord;  // of an element

  // Words along the row, and words along the key axis.
  static IC_INLINE F along(const char* row) { return read(row); }
  static IC_INLINE F across(const char* const* rows, int64_t column) {
    if constexpr (Operand::kPerWord == 1) return read(rows[0] + column * kBytes);
    return Operand::join_rows(rows, Operand::kPerWord, column, kLanes);
  }
};

// bf16 or fp16 rows that are multiplied in fp32.
template <Dtype kStored>
struct Widened {
  using Operand = Fp32;
  static constexpr int64_t kBytes = 2;

  static IC_INLINE F along(const char* row) {
    return kStored == Dtype::bf16 ? widen_bf16(load<Halves>(row)) : widen_f16(load<Halves>(row));
  }
  static IC_INLINE F across(const char* const* rows, int64_t column) { return along(rows[0] + column * kBytes); }
};

// Calls body(the kind of rows) for those that are stored as `dtype`.
template <class Operand, class Body>
IC_INLINE void with_rows(Dtype dtype, Body body) {
  if constexpr (Operand::kDtype == Dtype::f32) {
    if (dtype == Dtype::bf16) return body(Widened<Dtype::bf16>{});
    if (dtype == Dtype::f16) return body(Widened<Dtype::f16>{});
  }
  body(AsStored<Operand>{});
}

constexpr int64_t kStepQuads = kFewHeadsStep / 4;

// The dot products of R heads, each of `words` words, with four rows. They are the sum of the quads of
// out[head * kStepQuads]. It calls fetch(first, Constant<count>) before it reads those bytes of each row.
template <class Rows, int R, class Fetch>
IC_INLINE void dots_tile(const float* q, int64_t words, const char* const* rows, F* out, Fetch fetch) {
  constexpr int64_t kWordBytes = Rows::kBytes * Rows::Operand::kPerWord;
  F sums[R][4];
  IC_UNROLL for (int r = 0; r < R; ++r) IC_UNROLL for (int i = 0; i < 4; ++i) sums[r][i] = F{};
  const auto multiply = [&](int64_t begin, auto size) {
    fetch(begin * kWordBytes, Constant<size.value * kWordBytes>{});
    IC_UNROLL for (int step = 0; step < size.value; step += kLanes) {
      const int64_t word = begin + step;
      F heads[R];  // holding a third would leave AVX2 no spare register
      IC_UNROLL for (int r = 0; r < R; ++r)
        heads[r] = r < 2 || kTileVectors == 4 ? read(q + r * words + word) : load<F>(q + r * words + word);
      IC_UNROLL for (int i = 0; i < 4; ++i) {
        const F key = Rows::along(rows[i] + word * kWordBytes);
        IC_UNROLL for (int r = 0; r < R; ++r) sums[r][i] = Rows::Operand::multiply_add(key, heads[r], sums[r][i]);
      }
    }
  };
  constexpr int kRun = 64 / Rows::Operand::kPerWord;  // words: most heads are a multiple of it
  int64_t begin = 0;
  for (; begin + kRun <= words; begin += kRun) multiply(begin, Constant<kRun>{});
  for (; begin < words; begin += kMaxLanes) multiply(begin, Constant<kMaxLanes>{});
  IC_UNROLL for (int r = 0; r < R; ++r) {
    transpose_quads(sums[r]);
    out[r * kStepQuads] = (sums[r][0] + sums[r][1]) + (sums[r][2] + sums[r][3]);
  }
}

// Turns a head's dot products at a step into weights. What it has summed so far is scaled down to any new maximum.
template <class Operand>
IC_INLINE void weigh_step(const F* dots, int64_t count, float scale, const Running& head, float* weights) {
  constexpr int V = kFewHeadsStep / kLanes;
  I lane;
  for (int i = 0; i < kLanes; ++i) lane[i] = i;
  float peak = *head.peaks;
  F logits[V], peaks = splat(peak), sums = load<F>(head.sums);
  IC_UNROLL for (int v = 0; v < V; ++v) {
    const int32_t left = count - v * kLanes;
    logits[v] = left > 0 ? add_quads_of_each(dots + v * kLanes / 4) * scale : F{};
    if (left < kLanes) logits[v] = select(lane < left, logits[v], splat(-__builtin_inff()));
    peaks = max(logits[v], peaks);
  }
  if (greater(I{}, peaks > peak)) {
    const float before = peak;
    *head.peaks = peak = greatest(peaks);
    const F shrink = exp_nonpositive(splat(before - peak));
    sums *= shrink;
    for (int64_t i = 0; i < head.width; i += kLanes) store(head.values + i, load<F>(head.values + i) * shrink);
  }
  IC_UNROLL for (int v = 0; v < V; ++v) {
    if (v * kLanes >= count) break;
    const F weight = exp_nonpositive(logits[v] - peak);
    Operand::put((char*)weights, v * kLanes, weight);
    sums += weight;
  }
  store(head.sums, sums);
}

// The same for all the heads. `weights` is [heads, kFewHeadsStep words].
template <class Operand>
void weigh_heads(const F* dots, int64_t heads, int64_t count, float scale, const Running all, float* weights) {
  for (int64_t h = 0; h < heads; ++h) {
    const Running head = {all.values + h * all.width, all.sums + h * kMaxLanes, all.peaks + h, all.width};
    weigh_step<Operand>(dots + h * kStepQuads, count, scale, head, weights + h * kFewHeadsStep);
  }
}

// Adds the weighted rows to V vectors of R heads' sums, from `column` on. It calls fetch(i) before it reads row i.
template <class Rows, int R, int V, class Fetch>
IC_INLINE void weighted_tile(const Visit& visit, int64_t column, const float* weights, float* out, Fetch fetch) {
  constexpr int kPerWord = Rows::Operand::kPerWord;
  const int64_t skip = column * Rows::kBytes;
  F sums[R][V];
  IC_UNROLL for (int r = 0; r < R; ++r)
    IC_UNROLL for (int v = 0; v < V; ++v) sums[r][v] = read(out + r * visit.width + v * kLanes);
  for (int64_t i = 0; i < visit.count; i += kPerWord, ++weights) {
    const char* rows[kPerWord];
    fetch(i);
    IC_UNROLL for (int j = 0; j < kPerWord; ++j) rows[j] = in_register(visit.rows[i + j] + skip);
    F weight[R];
    IC_UNROLL for (int r = 0; r < R; ++r) weight[r] = (F)splat(load<int32_t>(weights + r * kFewHeadsStep));
    IC_UNROLL for (int v = 0; v < V; ++v) {
      const F value = Rows::across(rows, v * kLanes);
      IC_UNROLL for (int r = 0; r < R; ++r) sums[r][v] = Rows::Operand::multiply_add(value, weight[r], sums[r][v]);
    }
  }
  IC_UNROLL for (int r = 0; r < R; ++r)
    IC_UNROLL for (int v = 0; v < V; ++v) store(out + r * visit.width + v * kLanes, sums[r][v]);
}

// Calls body(Constant<heads>, first head, the tile's number), for more than kMaxLoneTile heads.
template <class Body>
IC_INLINE void for_each_head_tile(int64_t heads, Body body) {
  const int64_t tiles = ceil_div(heads, kHeadTile);
  for (int64_t tile = 0, first = 0; tile < tiles; ++tile) {
    const bool is_short = tile < tiles * kHeadTile - heads;
    is_short ? body(Constant<kHeadTile - 1>{}, first, tile) : body(Constant<kHeadTile>{}, first, tile);
    first += kHeadTile - is_short;
  }
}

// Calls body(Constant<vectors>, column) for strips of up to Max vectors. It avoids a narrow one at the end.
template <int Max, class Body>
IC_INLINE void for_each_strip(int64_t width, Body body) {
  for (int64_t column = 0; column < width;) {
    const int64_t left = (width - column) / kLanes, vectors = left == 8 && Max < 8 ? 4 : min(left, Max);
    with_constant<Max>(vectors, [&](auto constant) { body(constant, column); });
    column += vectors * kLanes;
  }
}

}  // namespace ic::IC_ISA
