// Attention for the few heads that share one group of keys. Those cannot fill a vector, so here a row's columns lie
// along the lanes, and rows are read where they are. No sum's order depends on the tile that it is in.
#pragma once

namespace ic::IC_ISA {

constexpr int kHeadTile = 3;  // with four keys or four vectors of values, twelve sums

// One vector of a row, loaded once however many instructions use it.
template <class Source>
IC_INLINE F read(const void* from) {
  typedef float Unaligned __attribute__((vector_size(sizeof(F)), aligned(4)));
  if constexpr (sizeof(Source) == sizeof(F))
    return in_register(*(const Unaligned*)from);
  else
    return widen_bf16(load<Source>(from));
}

// A visit's heads in tiles. They take turns to fetch the next rows, so that the memory is kept busy throughout.
class HeadTiles {
 public:
  explicit HeadTiles(const Visit& visit) : heads_(visit.heads), turns_(heads_ > 3 * kHeadTile ? kTurns : 2) {
    for (int64_t turn = 0; turn < turns_; ++turn)
      for (int64_t i = 0; i < round_up(visit.count, 4); ++i)
        next_[turn][i] = (i & (turns_ - 1)) == turn ? visit.next[i] : visit.rows[i];
  }

  // Calls body(Constant<heads>, first head, the rows to fetch). A tile of one head would not fill the pipes.
  template <class Body>
  IC_INLINE void each(Body body) const {
    for (int64_t first = 0, turn = 0; first < heads_; turn = (turn + 1) & (turns_ - 1)) {
      const bool is_pair = heads_ - first == 2 || heads_ - first == 4;
      is_pair ? body(Constant<2>{}, first, next_[turn]) : body(Constant<kHeadTile>{}, first, next_[turn]);
      first += is_pair ? 2 : kHeadTile;
    }
  }

 private:
  static constexpr int64_t kTurns = 4;
  const int64_t heads_, turns_;
  const char* next_[kTurns][kMaxVisit];
};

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
      F heads[R];  // holding a third would leave AVX2 no spare register
      IC_UNROLL for (int r = 0; r < R; ++r)
        heads[r] = r < 2 ? read<F>(q + r * width + column) : load<F>(q + r * width + column);
      IC_UNROLL for (int i = 0; i < 4; ++i) {
        const F key = read<Source>(rows[i] + column * kBytes);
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
void dots_of(const Visit visit, const float* q, float* dots) {
  const auto tile = [&](int64_t first, auto heads, int64_t head, const char* const* next) {
    dots_tile<Source, heads.value>(q + head * visit.width, visit.width, visit.rows + first, next + first,
                                   dots + head * visit.room + first, visit.room);
  };
  if (visit.heads <= kHeadTile)
    return with_constant<kHeadTile>(visit.heads, [&](auto heads) {
      for (int64_t first = 0; first < visit.count; first += 4) tile(first, heads, 0, visit.next);
    });
  const HeadTiles tiles(visit);
  for (int64_t first = 0; first < visit.count; first += 4)
    tiles.each([&](auto heads, int64_t head, const char* const* next) { tile(first, heads, head, next); });
}

inline void row_dots(const Visit& visit, const float* q, float* dots) {
  visit.dtype == Dtype::bf16 ? dots_of<Halves>(visit, q, dots) : dots_of<F>(visit, q, dots);
}

// Adds the weighted rows to V vectors of R heads' sums, from `column` on.
template <class Source, int R, int V>
IC_INLINE void weighted_tile(const Visit& visit, const char* const* next, int64_t column, const float* weights,
                             float* out) {
  const int64_t skip = column * (sizeof(Source) / kLanes);
  F sums[R][V];
  IC_UNROLL for (int r = 0; r < R; ++r)
    IC_UNROLL for (int v = 0; v < V; ++v) sums[r][v] = read<F>(out + r * visit.width + v * kLanes);
  for (int64_t i = 0; i < visit.count; ++i) {
    const char *row = in_register(visit.rows[i] + skip), *later = in_register(next[i] + skip);
    IC_UNROLL for (unsigned at = 0; at < V * sizeof(Source); at += 64) __builtin_prefetch(later + at);
    F weight[R];
    IC_UNROLL for (int r = 0; r < R; ++r) weight[r] = splat(weights[r * visit.room + i]);
    IC_UNROLL for (int v = 0; v < V; ++v) {
      const F value = read<Source>(row + v * sizeof(Source));
      IC_UNROLL for (int r = 0; r < R; ++r) sums[r][v] = fma(value, weight[r], sums[r][v]);
    }
  }
  IC_UNROLL for (int r = 0; r < R; ++r)
    IC_UNROLL for (int v = 0; v < V; ++v) store(out + r * visit.width + v * kLanes, sums[r][v]);
}

// Calls body(Constant<vectors>, column) for strips of up to Max vectors. It avoids a narrow one at the end.
template <int Max, class Body>
IC_INLINE void for_each_strip(int64_t width, Body body) {
  for (int64_t column = 0; column < width;) {
    const int64_t left = (width - column) / kLanes, vectors = left == 8 ? 4 : min(left, Max);
    with_constant<Max>(vectors, [&](auto constant) { body(constant, column); });
    column += vectors * kLanes;
  }
}

template <class Source>
void weighted_sums_of(const Visit visit, const float* weights, float* sums) {
  const auto tile = [&](auto vectors, int64_t column, auto heads, int64_t head, const char* const* next) {
    weighted_tile<Source, heads.value, vectors.value>(visit, next, column, weights + head * visit.room,
                                                      sums + head * visit.width + column);
  };
  if (visit.heads <= kHeadTile)
    return with_constant<kHeadTile>(visit.heads, [&](auto heads) {
      for_each_strip<heads.value == kHeadTile ? 4 : 6>(
          visit.width, [&](auto vectors, int64_t column) { tile(vectors, column, heads, 0, visit.next); });
    });
  const HeadTiles tiles(visit);
  for_each_strip<4>(visit.width, [&](auto vectors, int64_t column) {
    tiles.each([&](auto heads, int64_t head, const char* const* next) { tile(vectors, column, heads, head, next); });
  });
}

inline void add_rows(const Visit& visit, const float* weights, float* sums) {
  if (visit.dtype == Dtype::bf16) return weighted_sums_of<Halves>(visit, weights, sums);
  weighted_sums_of<F>(visit, weights, sums);
}

// Calls body(a vector's dot products, the lanes that count, its head's number, that head's running vector).
template <class Body>
IC_INLINE void for_each_vector(const Logits& logits, F* running, Body body) {
  float* dots = logits.dots;
  for (const Stop* stop = logits.stops; stop < logits.stops + logits.stop_count; ++stop)
    for (int64_t head = 0; head < logits.heads; ++head, dots += logits.room) {
      __builtin_prefetch(dots + 512);
      F total = running[stop->query * logits.heads + head];
      for (int32_t i = 0; i < stop->count; i += kLanes)
        body(dots + i, stop->count - i, stop->query * logits.heads + head, total);
      running[stop->query * logits.heads + head] = total;
    }
}

// Row i of a list is always in lane i % kLanes, so a head's sum does not depend on how the list was cut.
inline void softmax(const Logits logits, float scale, float* scratch, Softmax* out) {
  const int64_t count = logits.queries * logits.heads;
  F* running = (F*)scratch;
  I lane;
  for (int i = 0; i < kLanes; ++i) lane[i] = i;
  const auto logits_at = [&](const float* dots, int32_t lanes) {
    const F scaled = load<F>(dots) * scale;
    return lanes >= kLanes ? scaled : select(lane < lanes, scaled, splat(-__builtin_inff()));
  };

  // Starting from a finite number keeps a head whose logits are all -inf from becoming NaN.
  for (int64_t head = 0; head < count; ++head) running[head] = splat(-__FLT_MAX__);
  for_each_vector(logits, running,
                  [&](float* dots, int32_t lanes, int64_t, F& peaks) { peaks = max(logits_at(dots, lanes), peaks); });
  for (int64_t head = 0; head < count; ++head) {
    float peak = running[head][0];
    for (int i = 1; i < kLanes; ++i) peak = running[head][i] > peak ? running[head][i] : peak;
    out[head] = {peak, 0}, running[head] = F{};
  }

  for_each_vector(logits, running, [&](float* dots, int32_t lanes, int64_t head, F& sums) {
    const F weights = exp_nonpositive(logits_at(dots, lanes) - out[head].max);
    store(dots, weights);
    sums += weights;
  });
  for (int64_t head = 0; head < count; ++head)
    for (int i = 0; i < kLanes; ++i) out[head].sum += running[head][i];
}

}  // namespace ic::IC_ISA
