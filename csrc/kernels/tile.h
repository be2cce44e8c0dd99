// The one inner loop: a tile of sums held in registers, fed by broadcast words and a packed panel.
// Each sum takes its words in order, so its bits do not depend on the tile's shape or its place in it.
#pragma once

namespace ic::IC_ISA {

template <int N>
struct Constant {
  static constexpr int value = N;
};

// Calls body(Constant<n>) for a run-time n in 1..Max.
template <int Max, class Body>
IC_INLINE void with_constant(int64_t n, Body body) {
  if constexpr (Max > 1)
    if (n < Max) return with_constant<Max - 1>(n, body);
  body(Constant<Max>{});
}

// Calls body(Constant<vectors>, first) for each panel of a run of `total` vectors.
template <class Body>
IC_INLINE void for_each_panel(int64_t total, Body body) {
  for (int64_t first = 0; first < total; first += kTileVectors)
    with_constant<kTileVectors>(total - first, [&](auto vectors) { body(vectors, first); });
}

// Twelve sums hide the latency of two multiply pipes; more rows than that would spill their pointers.
constexpr int tile_rows(int vectors) { return vectors == 1 ? 12 : vectors == kTileVectors ? 6 : 8; }

// sums[r][v] += word(r, w) * panel[w][v] for w in begin..end.
template <class Operand, int R, int V, class Word>
IC_INLINE void accumulate(typename Operand::Sum (&sums)[R][V], Word word, const F* panel, int64_t begin,
                          int64_t end) {
  for (int64_t w = begin; w < end; ++w) {
    F column[V];
    IC_UNROLL for (int v = 0; v < V; ++v) column[v] = panel[w * V + v];
    IC_UNROLL for (int r = 0; r < R; ++r) {
      const F a = (F)splat(load<int32_t>(word(r, w)));
      IC_UNROLL for (int v = 0; v < V; ++v) sums[r][v] = Operand::multiply_add(column[v], a, sums[r][v]);
    }
  }
}

IC_INLINE const char* data_of(const char* row) { return row; }
IC_INLINE const char* data_of(const Key& key) { return key.data; }

// The dot products of R key rows with a panel of heads. It fetches the `next` rows a cache line at a time.
template <class Operand, int R, int V, class Address>
IC_INLINE void dot_tile(F (&dots)[R][V], const Address* rows, const Address* next, const F* panel, int64_t words) {
  constexpr int64_t kLineWords = 16;
  IC_UNROLL for (int r = 0; r < R; ++r) IC_UNROLL for (int v = 0; v < V; ++v) dots[r][v] = F{};
  for (int64_t begin = 0; begin < words; begin += kLineWords) {
    const Address* const later = in_register(next);
    IC_UNROLL for (int r = 0; r < R; ++r) __builtin_prefetch(data_of(later[r]) + begin * 4);
    accumulate<Operand>(dots, [&](int r, int64_t w) { return data_of(rows[r]) + w * 4; }, panel, begin,
                        min(begin + kLineWords, words));
  }
}

// Four neighbouring words of kLanes rows, which start at row(lane), as one vector for each word.
template <class RowAt>
IC_INLINE void load_columns(RowAt row, F (&columns)[4]) {
  IC_UNROLL for (int i = 0; i < 4; ++i)
    columns[i] = join_quads([&](int quad) { return load<Quad>(row(4 * quad + i)); });
  transpose_quads(columns);
}

// Writes word w of kLanes rows of `bytes` bytes to out[w * Stride], with the bits of Flip inverted.
template <int Stride, std::uint32_t Flip = 0>
IC_INLINE void transpose_rows(const char* const* rows, int64_t bytes, F* out) {
  constexpr int64_t kBytes = sizeof(F);
  int64_t at = 0;
  for (; at + kBytes <= bytes; at += kBytes, out += kLanes * Stride) {
    F square[kLanes];
    IC_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = (F)(load<U>(rows[i] + at) ^ Flip);
    transpose(square);
    IC_UNROLL for (int i = 0; i < kLanes; ++i) out[i * Stride] = square[i];
  }
  for (; at < bytes; at += 4, out += Stride)
    for (int i = 0; i < kLanes; ++i) (*(U*)out)[i] = load_some<std::uint32_t>(rows[i] + at, bytes - at) ^ Flip;
}

// The panel that starts at vector `first` of the heads: [words][vectors of this panel].
IC_INLINE F* query_panel(HeadPanels query, int64_t first) { return (F*)query.panels + first * query.words; }

// The last head stands in for those past the end.
inline void pack_query(const char* rows, int64_t stride, HeadPanels query) {
  for_each_panel(ceil_div(query.heads, kLanes), [&](auto vectors, int64_t first) {
    for (int v = 0; v < vectors.value; ++v) {
      const char* heads[kLanes];
      for (int i = 0; i < kLanes; ++i) heads[i] = rows + min((first + v) * kLanes + i, query.heads - 1) * stride;
      transpose_rows<vectors.value>(heads, query.words * 4, query_panel(query, first) + v);
    }
  });
}

}  // namespace ic::IC_ISA
