// The three products of the backward pass. No sum's order depends on the tile that it is in.
#pragma once

namespace ic::IC_ISA::backward {

constexpr int kTileRows = 6;

IC_INLINE void add_to(float* total, F part) { store(total, load<F>(total) + part); }

// For many heads, which lie along the lanes as in the forward pass.
template <class Operand>
struct ManyHeads {
  static HeadPanels panels_of(const HeadRows& heads) {
    return {heads.panels, heads.heads, ceil_div(heads.columns, Operand::kPerWord)};
  }

  static void prepare(const HeadRows& heads) { pack_query(heads.rows, heads.stride, panels_of(heads)); }

  static void dots(const HeadRows& heads, const char* const* rows, Grid grid, float* out) {
    const HeadPanels panels = panels_of(heads);
    for_each_panel(ceil_div(grid.heads, kLanes), [&](auto vectors, int64_t first) {
      logits_panel<Operand, vectors.value>(query_panel(panels, first), panels.words, rows, grid.rows, 1.f,
                                           (F*)out + first, grid.pitch / kLanes);
    });
  }
};

// fp32 operands, from rows of bf16 that are read in place.
struct Widening : Fp32 {
  static IC_INLINE F join_rows(const char* const* rows, int64_t /*count*/, int64_t first, int64_t columns) {
    return widen_bf16(load_some<Halves>(rows[0] + first * 2, columns * 2));
  }
};

// For heads that are too few to fill a vector: columns lie along the lanes, and heads are taken four at a time.
template <class Rows, int RowBytes>  // of an element
struct FewHeads {
  static void prepare(const HeadRows&) {}

  static void dots(const HeadRows& heads, const char* const* rows, Grid grid, float* out) {
    constexpr int kRows = 12;  // a multiple of each tile's, which stay in the first cache for the later heads
    for (int64_t first = 0; first < grid.rows; first += kRows) {
      const char* run[2 * kRows];  // these rows and the next; the last stands in past the end
      IC_UNROLL for (int i = 0; i < 2 * kRows; ++i) run[i] = rows[min(first + i, grid.rows - 1)];
      const int64_t count = min(kRows, grid.rows - first);
      for (int64_t head = 0; head < grid.heads; head += 4)
        with_constant<4>(grid.heads - head, [&](auto tile_heads) {
          constexpr int H = tile_heads.value, R = H == 4 ? 3 : H == 3 ? 4 : 6;
          for (int64_t i = 0; i < count; i += R)
            tile<H, R>(heads.rows + head * heads.stride, heads.stride, run + i, run + i + (head ? 0 : kRows),
                       heads.columns, count - i, out + (first + i) * grid.pitch + head, grid.pitch);
        });
    }
  }

 private:
  // Of H heads with R rows, of which the first `count` are written.
  template <int H, int R>
  static IC_INLINE void tile(const char* heads, int64_t stride, const char* const* rows, const char* const* next,
                             int64_t columns, int64_t count, float* out, int64_t pitch) {
    F sums[R][4];
    IC_UNROLL for (int r = 0; r < R; ++r) IC_UNROLL for (int h = 0; h < 4; ++h) sums[r][h] = F{};
    for (int64_t first = 0; first < columns; first += kMaxLanes) {
      IC_UNROLL for (int r = 0; r < R; ++r) __builtin_prefetch(next[r] + first * RowBytes);
      IC_UNROLL for (int step = 0; step < kMaxLanes; step += kLanes) {
        const int64_t at = first + step;
        if constexpr (H < R) {  // the fewer are held in registers
          F head[H];
          IC_UNROLL for (int h = 0; h < H; ++h) head[h] = in_register(load<F>(heads + h * stride + at * 4));
          IC_UNROLL for (int r = 0; r < R; ++r) {
            const F row = in_register(Rows::join_rows(rows + r, 1, at, kLanes));
            IC_UNROLL for (int h = 0; h < H; ++h) sums[r][h] = fma(row, head[h], sums[r][h]);
          }
        } else {
          F row[R];
          IC_UNROLL for (int r = 0; r < R; ++r) row[r] = in_register(Rows::join_rows(rows + r, 1, at, kLanes));
          IC_UNROLL for (int h = 0; h < H; ++h) {
            const F head = in_register(load<F>(heads + h * stride + at * 4));
            IC_UNROLL for (int r = 0; r < R; ++r) sums[r][h] = fma(row[r], head, sums[r][h]);
          }
        }
      }
    }
    IC_UNROLL for (int r = 0; r < R; ++r) {
      F quads[4] = {sums[r][0], sums[r][1], sums[r][2], sums[r][3]};
      transpose_quads(quads);
      if (r < count) store(out + r * pitch, add_quads((quads[0] + quads[1]) + (quads[2] + quads[3])));
    }
  }
};

template <class Operand>
void keep(const float* weights, Grid grid, char* out) {
  for (int64_t i = 0; i < grid.rows * grid.pitch; i += 2 * kLanes)
    Operand::put(out, i, {load<F>(weights + i), load<F>(weights + i + kLanes)});
}

// Sums start from zero and are added to memory a row at a time, so two rows of a tile may be the same.
template <int R, int V, class Out>
IC_INLINE void add_tile(const F (&sums)[R][V], Out out) {
  IC_UNROLL for (int r = 0; r < R; ++r) {
    float* row = out(r);
    IC_UNROLL for (int v = 0; v < V; ++v) add_to(row + v * kLanes, sums[r][v]);
  }
}

template <class Operand, int R, int V>
void heads_tile(const float* weights, int64_t pitch, const F* panel, int64_t words, float* out, int64_t out_stride) {
  F sums[R][V];
  IC_UNROLL for (int r = 0; r < R; ++r) IC_UNROLL for (int v = 0; v < V; ++v) sums[r][v] = F{};
  accumulate<Operand>(sums, [&](int r, int64_t w) { return weights + w * pitch + r; }, panel, 0, words);
  add_tile(sums, [&](int r) { return out + r * out_stride; });
}

// Makes words along the row axis, in place.
template <class Operand>
IC_INLINE void join_weights(float* weights, Grid grid) {
  if constexpr (Operand::kPerWord == 2)
    for (int64_t row = 0; row < grid.rows; row += 2)
      for (int64_t head = 0; head < grid.heads; head += kLanes) {
        const float* from = weights + row * grid.pitch + head;
        const F pair[2] = {load<F>(from), row + 1 < grid.rows ? load<F>(from + grid.pitch) : F{}};
        store(weights + row / 2 * grid.pitch + head, Operand::join(pair));
      }
}

template <class Operand>
void add_to_heads(float* weights, const char* const* rows, Grid grid, int64_t columns, float* scratch, float* sums) {
  const int64_t words = ceil_div(grid.rows, Operand::kPerWord), stride = round_up(columns, kStrip);
  // Tiles of nearly equal height, since a last one of one or two heads would not fill the pipes.
  const int64_t tiles = ceil_div(grid.heads, kTileRows), height = grid.heads / tiles, taller = grid.heads % tiles;
  join_weights<Operand>(weights, grid);
  for_each_panel(ceil_div(columns, kLanes), [&](auto vectors, int64_t first) {
    constexpr int V = vectors.value;
    pack_values<Operand, V>(rows, grid.rows, first * kLanes, columns, (F*)scratch);
    for (int64_t tile = 0, head = 0; tile < tiles; ++tile)
      with_constant<kTileRows>(height + (tile < taller), [&](auto heads) {
        heads_tile<Operand, heads.value, V>(weights + head, grid.pitch, (F*)scratch, words,
                                            sums + head * stride + first * kLanes, stride);
        head += heads.value;
      });
  });
}

// Packs V vectors of the heads' columns, with words along the head axis. Returns the number of words.
template <class Operand, int V>
IC_INLINE int64_t pack_heads(const HeadRows& heads, int64_t column, F* panel) {
  if (column >= heads.columns) return 0;
  for (int64_t head = 0; head < heads.heads; head += Operand::kPerWord) {
    const char* rows[2] = {heads.rows + head * heads.stride, heads.rows + (head + 1) * heads.stride};
    IC_UNROLL for (int v = 0; v < V; ++v)
      *panel++ = Operand::join_rows(rows, heads.heads - head, column + v * kLanes, kLanes);
  }
  return ceil_div(heads.heads, Operand::kPerWord);
}

// Updates V vectors of every row, from `column` on.
template <class Operand, int V>
void rows_strip(const RowUpdate& update, int64_t column, F* panel) {
  constexpr int R = kTileRows;
  const int64_t first_words = pack_heads<Operand, V>(update.first.heads, column, panel);
  const int64_t second_words = pack_heads<Operand, V>(update.second.heads, column, panel + first_words * V);
  const int64_t count = update.count, row_bytes = update.pitch * 4 / Operand::kPerWord;
  float unused[V * kLanes] = {};  // takes the sums of a last tile's rows past the end
  for (int64_t first = 0; first < count; first += R) {
    const auto out = [&](int r) { return first + r < count ? update.rows[first + r] + column : unused; };
    IC_UNROLL for (int r = R; r < 2 * R; ++r)
      IC_UNROLL for (int at = 0; at < V * kLanes; at += 16) __builtin_prefetch(out(r) + at, 1);
    F sums[R][V];
    IC_UNROLL for (int r = 0; r < R; ++r) IC_UNROLL for (int v = 0; v < V; ++v) sums[r][v] = F{};
    const auto add = [&](const char* weights, const F* heads, int64_t words) __attribute__((always_inline)) {
      const char* own[R];
      IC_UNROLL for (int r = 0; r < R; ++r) own[r] = weights + update.places[min(first + r, count - 1)] * row_bytes;
      accumulate<Operand>(sums, [&](int r, int64_t w) { return own[r] + w * 4; }, heads, 0, words);
    };
    add(update.first.weights, panel, first_words);
    if (second_words) add(update.second.weights, panel + first_words * V, second_words);
    add_tile(sums, out);
  }
}

template <class Operand>
void add_to_rows(const RowUpdate& update, float* scratch) {
  for_each_panel(ceil_div(update.first.heads.columns, kLanes), [&](auto vectors, int64_t first) {
    rows_strip<Operand, vectors.value>(update, first * kLanes, (F*)scratch);
  });
}

}  // namespace ic::IC_ISA::backward
