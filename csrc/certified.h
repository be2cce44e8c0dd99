// Certified selection: every key's score is estimated in integers, and only the keys that the estimates leave in doubt
// are scored as the full scan would score them. docs/internals/selection.md explains the steps, and why the result is the same.
#pragma once

#include <cmath>
#include <optional>

#include "estimator.h"
#include "selector.h"

namespace ic {

class Certified {
 public:
  // `scores` has room for `held_rows` of the scorer's rows. Nothing is reserved for a call that cannot gain.
  Certified(Runtime& runtime, const SelectCall& call, const Scorer& scorer, const Selector& selector, float* scores,
            int64_t held_rows)
      : runtime_(runtime),
        call_(call),
        in_(call.indexer),
        scorer_(scorer),
        selector_(selector),
        top_k_(call.selection.out.size[2]),
        is_forced_(call.certify == Certify::always || call.certify == Certify::always_finely),
        tile_(ceil_div(scorer.queries, ceil_div(scorer.queries, std::min(held_rows, kMaxQueries)))) {
    if (call.certify == Certify::never || !is_supported() || !may_pay(tile_, scorer.columns)) return;
    const Kernels& kernels = runtime.kernels;
    estimator_ = &first_.emplace(runtime, *kernels.estimating, in_, scores, tile_, scorer.columns);
    // Pairs of 12-bit codes are multiplied no faster than pairs of bf16.
    if (kernels.finer_estimating && (is_forced_ || &engine_for(kernels, in_.q, in_.k) == kernels.fp32))
      finer_.emplace(runtime, *kernels.finer_estimating, in_, scores, tile_, scorer.columns);
    if (finer_ && call.certify == Certify::always_finely) estimator_ = &*finer_;
    contenders_ = runtime.reserve<int32_t>(runtime.workers(tile_), scorer.columns + kMaxLanes);
    doubtful_ = runtime.reserve<int32_t>(runtime.workers(tile_), scorer.columns);
    deferred_ = runtime.reserve<int32_t>(runtime.workers(tile_), std::min(top_k_, scorer.columns));
  }

  // The rows of one request, from row `first` of B*T on, that are tried together. None when there is nothing to try.
  Range tile_at(int64_t first) const {
    if (!estimator_ || first == in_.rows()) return {};
    const int64_t limit = std::min(first + tile_, in_.rows());
    int64_t end = first + 1;
    while (end < limit && scorer_.request(end) == scorer_.request(first)) ++end;
    return {first, end};
  }

  // Writes a tile's rows of indices, or returns false if a full scan would be faster.
  bool select(Range tile) {
    // The keys that any of the rows sees, and those that all do.
    Range any = {scorer_.columns, 0}, all = {0, scorer_.columns};
    for (int64_t row = tile.begin; row < tile.end; ++row) {
      const Range seen = scored_places(in_, row);
      any = {std::min(any.begin, seen.begin), std::max(any.end, seen.end)};
      all = all.within(seen);
    }
    const int64_t request = scorer_.request(tile.begin);
    if (request < 0 || !may_pay(tile.size(), all.size())) return false;
    if (!is_forced_ && 8 * all.size() < 7 * any.size()) return false;  // every row would pay for all the rows' keys

    const auto is_sure_enough = [&] {
      estimator_->prepare(tile);
      return is_forced_ || share_in_doubt(tile.size(), request, all) <= kMaxDoubt;
    };
    if (!is_sure_enough() && !(refine() && is_sure_enough())) {
      add(Tally::fallback_rows, tile.size());
      return false;
    }
    estimator_->estimate(tile.size(), any, [&](Range columns, Key* out) { in_.k.locate(request, columns, out); });
    runtime_.run(tile.size(), [&](int64_t worker, int64_t member) { settle(worker, tile.begin + member, member); });
    add(Tally::certified_rows, tile.size());
    return true;
  }

 private:
  static constexpr int64_t kSample = 512;  // keys that foretell how many are in doubt
  static constexpr double kMaxDoubt = 0.25;
  static constexpr float kLargest = std::numeric_limits<float>::max();

  bool is_supported() const {
    const bool is_plain = !in_.int8 && !in_.bias.data && !in_.candidates.data && in_.k.groups() == 1;
    return runtime_.kernels.estimating && is_plain && in_.q.size[2] <= kMaxEstimatedHeads &&
           in_.k.size <= kMaxEstimatedDim;
  }

  // Enough heads must share the rounding of each key, and enough keys the bound of each query.
  bool may_pay(int64_t queries, int64_t keys) const {
    const int64_t heads = in_.q.size[2];
    return is_forced_ || (heads * in_.k.size >= 1024 && queries * heads >= 256 && keys >= 16 * kSample &&
                          keys >= 4 * top_k_);
  }

  // Moves to the finer codes, if there are any, for the rest of the call: its other tiles have much the same keys.
  bool refine() {
    if (!finer_ || estimator_ == &*finer_) return false;
    estimator_ = &*finer_;
    return true;
  }

  // The share of keys that `settle` would rescore, judged from a sample of those that the whole tile sees.
  double share_in_doubt(int64_t queries, int64_t request, Range seen) const {
    const int64_t stride = seen.size() / kSample;
    estimator_->estimate(queries, {0, kSample}, [&](Range columns, Key* out) {
      for (int64_t i = columns.begin; i < columns.end; ++i) {
        const int64_t jitter = (int64_t{std::uint32_t(i) * 0x9e3779b9u} * stride) >> 32;  // against periodic keys
        *out++ = in_.k.find(request, seen.begin + i * stride + jitter, 0);
      }
    });
    // The k-th score is taken too low rather than too high, so that a crowd just below it is not missed.
    const double expected = double(kSample) * top_k_ / seen.size();
    const int64_t place = int64_t(expected + 2 * std::sqrt(expected)) + 2;
    std::atomic<int64_t> doubtful{0};
    runtime_.run(queries, [&](int64_t worker, int64_t member) {
      const Estimates sample = estimator_->of(member, 0);
      float ranked[kSample];
      std::copy_n(sample.values, kSample, ranked);
      std::nth_element(ranked, ranked + place, ranked + kSample, std::greater<float>());
      const int64_t count = list_contenders(worker, sample, kSample, ranked[place]);
      doubtful += std::count_if(contenders_[worker], contenders_[worker] + count, [&](int32_t key) {
        return call_.selection.best_first || !(sample.lower_bound(key) > ranked[place]);
      });
    });
    return double(doubtful) / (queries * kSample);
  }

  // Turns a row's estimates into its indices. An estimate is overwritten once its key is rescored.
  void settle(int64_t worker, int64_t row, int64_t member) const {
    const Range seen = scored_places(in_, row);
    const Estimates estimates = estimator_->of(member, seen.begin);
    float* const values = estimates.values;
    int32_t *const doubtful = doubtful_[worker], *const deferred = deferred_[worker];
    const auto rescore = [&](int64_t count) {
      scorer_.rescore(worker, row, seen.begin, doubtful, count, values);
      add(Tally::rescored_keys, count);
    };
    scorer_.load(worker, row);

    // 1. The leaders have the k best estimates. Those well clear of the last are deferred, and the others rescored.
    const Shortlist leaders = selector_.find(worker, values, seen.size());
    const int32_t *const first_leader = leaders.positions, *const last_leader = first_leader + leaders.count;
    float last_estimate = kLargest;
    for (int64_t i = 0; i < leaders.count; ++i) last_estimate = std::min(last_estimate, values[first_leader[i]]);
    int64_t doubts = 0, deferrals = 0;
    for (const int32_t* key = first_leader; key < last_leader; ++key) {
      const bool is_clear = !call_.selection.best_first && estimates.lower_bound(*key) > last_estimate;
      doubtful[doubts] = deferred[deferrals] = *key;
      doubts += !is_clear, deferrals += is_clear;
    }
    rescore(doubts);

    // 2. Every leader scores at least `floor`, so only other keys that may reach it are rescored.
    float floor = leaders.count < top_k_ ? kUnseen : last_estimate;
    for (int64_t i = 0; i < doubts; ++i) floor = std::min(floor, values[doubtful[i]]);
    const int32_t* const contenders = contenders_[worker];
    const int64_t count = list_contenders(worker, estimates, seen.size(), floor);
    doubts = std::set_difference(contenders, contenders + count, first_leader, last_leader, doubtful) - doubtful;
    rescore(doubts);

    // 3. A deferred leader that is surely above all of those has won, whatever its score.
    float best_rival = kUnseen;
    for (int64_t i = 0; i < doubts; ++i) best_rival = std::max(best_rival, values[doubtful[i]]);
    doubts = 0;
    for (int64_t i = 0; i < deferrals; ++i) {
      if (!(estimates.lower_bound(deferred[i]) > best_rival)) doubtful[doubts++] = deferred[i];
      values[deferred[i]] = kLargest;
    }
    rescore(doubts);

    // 4. The best k of the contenders.
    float* const scores = (float*)doubtful;
    for (int64_t i = 0; i < count; ++i) scores[i] = values[contenders[i]];
    const Shortlist best = selector_.find(worker, scores, count);
    for (int64_t i = 0; i < best.count; ++i) best.positions[i] = contenders[best.positions[i]];
    selector_.write(worker, best, seen.begin, row);
  }

  int64_t list_contenders(int64_t worker, const Estimates& estimates, int64_t count, float floor) const {
    return runtime_.kernels.estimating->contenders(estimates.values, estimates.keys, count, estimates.slopes, floor,
                                                   contenders_[worker]);
  }

  void add(Tally which, int64_t count) const {
    if (call_.tally.data) __atomic_fetch_add((int64_t*)call_.tally.at(int64_t(which)), count, __ATOMIC_RELAXED);
  }

  Runtime& runtime_;
  const SelectCall& call_;
  const Indexer& in_;
  const Scorer& scorer_;
  const Selector& selector_;
  const int64_t top_k_;
  const bool is_forced_;
  const int64_t tile_;
  std::optional<Estimator> first_, finer_;
  const Estimator* estimator_ = nullptr;  // the one in use
  Slots<int32_t> contenders_ = {}, doubtful_ = {}, deferred_ = {};
};

}  // namespace ic
