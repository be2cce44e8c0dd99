// Attention for the few heads that share one group of keys, a visit at a time.
#pragma once

namespace ic::IC_ISA {

inline bool find_rows(EvenRows rows, const int32_t* positions, int64_t count, const char** out) {
  std::uint32_t last = 0;
  for (int64_t i = 0; i < round_up(count, kMaxLanes); ++i) {
    const std::uint32_t position = positions[i];
    last = position > last ? position : last;
    out[i] = (const char*)(std::uintptr_t(rows.first) + std::uint64_t{position} * std::uint32_t(rows.step));
  }
  return last < rows.count && rows.step == std::uint32_t(rows.step);
}

// A visit's tiles of heads take turns to fetch the next rows, so that the memory is kept busy throughout.
class Turns {
 public:
  explicit Turns(const Visit& visit) : turns_(visit.heads > 3 * kHeadTile ? kTurns : 2) {
    for (int64_t turn = 0; turn < turns_; ++turn)
      for (int64_t i = 0; i < round_up(visit.count, 4); ++i)
        next_[turn][i] = (i & (turns_ - 1)) == turn ? visit.next[i] : visit.rows[i];
  }

  const char* const* rows_to_fetch(int64_t tile) const { return next_[tile & (turns_ - 1)]; }

 private:
  static constexpr int64_t kTurns = 4;
  const int64_t turns_;
  const char* next_[kTurns][kFewHeadsStep];
};

template <class Rows>
void dots_of(const Visit visit, const float* q, F* dots) {
  const int64_t words = visit.width / Rows::Operand::kPerWord;
  const auto tile = [&](int64_t first, auto heads, int64_t head, const char* const* next) {
    const auto fetch = [&](int64_t at, auto bytes) {
      const char* const* const later = in_register(next + first);
      IC_UNROLL for (int i = 0; i < 4; ++i) fetch_bytes<1, bytes.value>(later[i] + at);
    };
    dots_tile<Rows, heads.value>(q + head * words, words, visit.rows + first, dots + head * kStepQuads + first / 4,
                                 fetch);
  };
  if (visit.heads <= kMaxLoneTile)
    return with_constant<kMaxLoneTile>(visit.heads, [&](auto heads) {
      for (int64_t first = 0; first < visit.count; first += 4) tile(first, heads, 0, visit.next);
    });
  const Turns turns(visit);
  for (int64_t first = 0; first < visit.count; first += 4)
    for_each_head_tile(visit.heads, [&](auto heads, int64_t head, int64_t number) {
      tile(first, heads, head, turns.rows_to_fetch(number));
    });
}

template <class Operand>
void weigh_rows(const Visit& visit, const float* q, float scale, const Running& running, float* weights) {
  F dots[kMaxFewHeads * kStepQuads];
  with_rows<Operand>(visit.dtype, [&](auto rows) { dots_of<decltype(rows)>(visit, q, dots); });
  weigh_heads<Operand>(dots, visit.heads, visit.count, scale, running, weights);
}

template <class Rows>
void weighted_sums_of(const Visit visit, const float* weights, float* sums) {
  const auto tile = [&](auto vectors, int64_t column, auto heads, int64_t head, const char* const* next) {
    const auto fetch = [&](int64_t first) {
      IC_UNROLL for (int i = 0; i < Rows::Operand::kPerWord; ++i)
        fetch_bytes<1, vectors.value * kLanes * Rows::kBytes>(next[first + i] + column * Rows::kBytes);
    };
    weighted_tile<Rows, heads.value, vectors.value>(visit, column, weights + head * kFewHeadsStep,
                                                    sums + head * visit.width + column, fetch);
  };
  if (visit.heads <= kMaxLoneTile)
    return with_constant<kMaxLoneTile>(visit.heads, [&](auto heads) {
      for_each_strip<(heads.value > 2 ? 4 : 4 + kTileVectors)>(
          visit.width, [&](auto vectors, int64_t column) { tile(vectors, column, heads, 0, visit.next); });
    });
  const Turns turns(visit);
  for_each_strip<4>(visit.width, [&](auto vectors, int64_t column) {
    for_each_head_tile(visit.heads, [&](auto heads, int64_t head, int64_t number) {
      tile(vectors, column, heads, head, turns.rows_to_fetch(number));
    });
  });
}

template <class Operand>
void add_rows(const Visit& visit, const float* weights, float* sums) {
  with_rows<Operand>(visit.dtype, [&](auto rows) { weighted_sums_of<decltype(rows)>(visit, weights, sums); });
}

}  // namespace ic::IC_ISA
