// Attention for the few heads that share one group of keys, a visit at a time.
#pragma once

namespace ic::IC_ISA {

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
  const char* next_[kTurns][kMaxVisit];
};

template <class Rows>
void dots_of(const Visit visit, const float* q, float* dots) {
  const int64_t words = visit.width / Rows::Operand::kPerWord;
  const auto tile = [&](int64_t first, auto heads, int64_t head, const char* const* next) {
    dots_tile<Rows, heads.value>(q + head * words, words, visit.rows + first, dots + head * visit.room + first,
                                 visit.room, [&](int64_t at) {
                                   IC_UNROLL for (int i = 0; i < 4; ++i) fetch_line<1>(next[first + i] + at);
                                 });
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
void row_dots(const Visit& visit, const float* q, float* dots) {
  visit.dtype == Operand::kDtype ? dots_of<AsStored<Operand>>(visit, q, dots) : dots_of<Widened>(visit, q, dots);
}

template <class Rows>
void weighted_sums_of(const Visit visit, const float* weights, float* sums) {
  const auto tile = [&](auto vectors, int64_t column, auto heads, int64_t head, const char* const* next) {
    const auto fetch = [&](int64_t first) {
      IC_UNROLL for (int i = 0; i < Rows::Operand::kPerWord; ++i) {
        const char* later = in_register(next[first + i] + column * Rows::kBytes);
        IC_UNROLL for (int at = 0; at < vectors.value * kLanes * Rows::kBytes; at += 64) fetch_line<1>(later + at);
      }
    };
    weighted_tile<Rows, heads.value, vectors.value>(visit, column, weights + head * visit.room,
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
  if (visit.dtype == Operand::kDtype) return weighted_sums_of<AsStored<Operand>>(visit, weights, sums);
  weighted_sums_of<Widened>(visit, weights, sums);
}

// Calls body(a head's dot products at a stop, a vector's place in them, the lanes that count, the head's number,
// its running vector).
template <class Body>
IC_INLINE void for_each_vector(const Logits& logits, F* running, Body body) {
  float* dots = logits.dots;
  for (const Stop* stop = logits.stops; stop < logits.stops + logits.stop_count; ++stop)
    for (int64_t head = 0; head < logits.heads; ++head, dots += logits.room) {
      __builtin_prefetch(dots + 512);
      F total = running[stop->query * logits.heads + head];
      for (int32_t i = 0; i < stop->count; i += kLanes)
        body(dots, i, stop->count - i, stop->query * logits.heads + head, total);
      running[stop->query * logits.heads + head] = total;
    }
}

// Row i of a list is always in lane i % kLanes, so a head's sum does not depend on how the list was cut.
template <class Operand>
void softmax(const Logits logits, float scale, float* scratch, Softmax* out) {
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
  for_each_vector(logits, running, [&](float* dots, int32_t first, int32_t lanes, int64_t, F& peaks) {
    peaks = max(logits_at(dots + first, lanes), peaks);
  });
  for (int64_t head = 0; head < count; ++head) {
    float peak = running[head][0];
    for (int i = 1; i < kLanes; ++i) peak = running[head][i] > peak ? running[head][i] : peak;
    out[head] = {peak, 0}, running[head] = F{};
  }

  for_each_vector(logits, running, [&](float* dots, int32_t first, int32_t lanes, int64_t head, F& sums) {
    const F weights = exp_nonpositive(logits_at(dots + first, lanes) - out[head].max);
    Operand::put((char*)dots, first, weights);
    sums += weights;
  });
  for (int64_t head = 0; head < count; ++head)
    for (int i = 0; i < kLanes; ++i) out[head].sum += running[head][i];
}

}  // namespace ic::IC_ISA
