// The order in which a task's queries meet their keys. A place is a column of a row of scores: a key's position,
// or its place in the query's list of candidates.
#pragma once

#include "ops.h"

namespace ic {

// Up to kScoreBlock places of some neighbouring queries, and one group of the keys there.
struct Step {
  Range queries, places;  // no places after the last step
  int64_t group;
  Key keys[kScoreBlock];
  int64_t present;  // the keys that exist

  void count_present() { present = std::count_if(keys, keys + places.size(), [](Key key) { return key.data; }); }
};

// The places of row `row` of B*T that may have a score.
inline Range scored_places(const Indexer& in, int64_t row) {
  const int64_t batch = row / in.q.size[1], query = row % in.q.size[1];
  if (in.k.request(batch, query) < 0) return {};
  return in.candidates.data ? Range{0, in.candidates.size[2]} : in.visible.of(batch, query, in.k.count());
}

// The steps of `rows`, which are of one request, within `places`. Queries count from the first of the rows.
class Steps {
 public:
  Steps(const Indexer& in, Range rows, const Range* scored, Range places)
      : in_(in),
        scored_(scored),
        places_(places),
        queries_(rows.size()),
        batch_(rows.begin / in.q.size[1]),
        first_query_(rows.begin % in.q.size[1]),
        request_(in.k.request(batch_, first_query_)) {
    std::fill_n(cursors_, queries_, places.begin);
    for (int64_t i = 0; in.candidates.data && i < queries_; ++i) upcoming_[i] = candidate(i, places.begin);
  }

  void first(Step& out) { in_.candidates.data ? next_listed(out) : next_shared(out); }

  void after(const Step& step, Step& out) {
    if (step.group + 1 == in_.k.groups()) return first(out);
    out.queries = step.queries, out.places = step.places, out.group = step.group + 1, out.present = step.present;
    const int64_t distance = in_.k.rows.step(2);
    for (int64_t i = 0; i < step.places.size(); ++i) {
      const char* data = step.keys[i].data ? step.keys[i].data + distance : nullptr;
      out.keys[i] = {data, data};
    }
  }

 private:
  // A full scan: the next block of keys, for all the queries from the first to the last that sees some of it.
  void next_shared(Step& out) {
    out.group = 0;
    do {
      out.places = places_.within({cursors_[0], cursors_[0] + kScoreBlock});
      cursors_[0] += kScoreBlock;
      const auto is_blind = [&](int64_t query) { return !out.places.within(scored_[query]).size(); };
      out.queries = {0, queries_};
      while (out.queries.size() && is_blind(out.queries.begin)) ++out.queries.begin;
      while (out.queries.size() && is_blind(out.queries.end - 1)) --out.queries.end;
    } while (out.places.size() && !out.queries.size());
    out.present = in_.k.locate(request_, out.places, out.keys);
  }

  // The next candidates of the query that is furthest behind, so that keys which several list are still in cache.
  void next_listed(Step& out) {
    const int64_t query = std::min_element(upcoming_, upcoming_ + queries_) - upcoming_;
    out.queries = {query, query + 1}, out.group = 0;
    out.places = places_.within({cursors_[query], cursors_[query] + kScoreBlock});
    cursors_[query] += kScoreBlock;
    upcoming_[query] = candidate(query, cursors_[query]);
    const Range seen = in_.visible.of(batch_, first_query_ + query, in_.k.count());
    for (int64_t i = 0; i < out.places.size(); ++i) {
      const int64_t position = in_.candidates.integer(batch_, first_query_ + query, out.places.begin + i);
      out.keys[i] = position >= seen.begin && position < seen.end ? in_.k.find(request_, position, 0) : Key{};
    }
    out.count_present();
  }

  // Past the end of the places, a number above every other.
  int64_t candidate(int64_t query, int64_t place) const {
    if (place >= places_.end) return INT64_MAX;
    return std::min<int64_t>(in_.candidates.integer(batch_, first_query_ + query, place), INT32_MAX);
  }

  const Indexer& in_;
  const Range* scored_;
  const Range places_;
  const int64_t queries_, batch_, first_query_, request_;
  int64_t cursors_[kMaxQueries];   // each query's next place
  int64_t upcoming_[kMaxQueries];  // and the candidate there
};

}  // namespace ic
