// What the two schedules of the scores' backward pass share. A query takes only the keys whose saved score is finite
// and whose gradient is not zero, so bounds need no handling, and an input that is not finite is never multiplied.
#pragma once

#include <cmath>

#include "backward_rounds.h"

namespace ic {

// One head of one query.
struct Head {
  int64_t batch, query, number;
};

// Packed by backends/cpu_backward.py.
struct ScoresBackwardCall {
  // All the queries take this many columns at a time, which bounds the slots and keeps a full scan's keys in cache.
  // It is whole stretches, and at least the usual 2,048 candidates.
  static constexpr int64_t kPassPlaces = 11 * kMaxStretch;

  Tensor q, k;                     // [B,T,H,D], [B,S,G,D]
  Tensor weights, bias;            // fp32 [B,T,H]; the bias may be absent
  Tensor candidates;               // [B,T,C], or absent
  Tensor scores, grad_scores;      // fp32 [B,T,S] or [B,T,C]
  Tensor grad_q, grad_k;           // fp32 zeros, with rows padded to kStrip
  Tensor grad_weights, grad_bias;  // fp32 zeros

  int64_t group_heads() const { return q.size[2] / k.size[2]; }
  int64_t pass_places() const { return std::min(kPassPlaces, scores.size[2]); }

  Row row_of(Head head) const { return {q.at(head.batch, head.query, head.number), q.size[3], q.step(3), q.dtype}; }
  float weight_of(Head head) const { return *of(weights, head); }
  float bias_of(Head head) const { return bias.data ? *of(bias, head) : 0; }

  // Calls rounds.run for each pass, with read(worker, reader, places, slot).
  template <class Read, class Update>
  void run_passes(const Rounds& rounds, Read read, Update update) const {
    const Range all = {0, scores.size[2]};
    for (int64_t first = 0; first < all.end; first += pass_places()) {
      const Range places = all.within({first, first + pass_places()});
      rounds.run([&](int64_t worker, Reader reader, const Slot& slot) { read(worker, reader, places, slot); }, update);
    }
  }

  // Writes a query's gradients at `places`, with 0 for a score of -inf. Returns whether any is not 0.
  bool read_upstream(int64_t batch, int64_t query, Range places, float* out) const {
    const float* saved = (const float*)scores.at(batch, query, places.begin);
    const float* grads = (const float*)grad_scores.at(batch, query, places.begin);
    const int64_t saved_stride = scores.stride[2], grad_stride = grad_scores.stride[2], count = places.size();
    int any = 0;
    for (int64_t i = 0; i < count; ++i) {
      const float grad = grads[i * grad_stride], score = saved[i * saved_stride];
      out[i] = score - score == 0 ? grad : 0;
      any |= out[i] != 0;
    }
    return any;
  }

  // Lists the keys at those of a query's `places` whose flag is not 0, and returns how many there are.
  // It calls keep(the key's number in the list, its flag's number).
  template <class Flag, class Keep>
  int64_t list(int64_t batch, int64_t query, Range places, int32_t* positions, const Flag* flags, Keep keep) const {
    const Tensor listed = candidates;
    const int64_t keys = k.size[1];
    int64_t count = 0;
    for (int64_t place = places.begin; place < places.end; ++place) {
      const int64_t position = listed.data ? listed.integer(batch, query, place) : place;
      if (flags[place - places.begin] == 0 || position < 0 || position >= keys) continue;
      positions[count] = position;
      keep(count++, place - places.begin);
    }
    return count;
  }

  // Adds one pass's part of a head's gradients. That of its query is `sums * factor`.
  void add_to_head(Head head, const float* sums, float factor, float passed, float passed_times_dots) const {
    float* total = of(grad_q, head);
    for (int64_t i = 0, columns = q.size[3]; i < columns; ++i) total[i] += sums[i] * factor;
    *of(grad_weights, head) += passed_times_dots;
    *of(grad_bias, head) += passed * weight_of(head);
  }

 private:
  static float* of(const Tensor& tensor, Head head) { return (float*)tensor.at(head.batch, head.query, head.number); }
};

void scores_backward_by_tables(Runtime& runtime, const ScoresBackwardCall& call);  // for 16 heads to a group or more

}  // namespace ic
