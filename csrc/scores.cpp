// Schedules `index_scores`, and `select`: certified where that pays, and otherwise a full scan fused with top-k.
#include "certified.h"
#include "ops.h"
#include "scorer.h"
#include "selector.h"

namespace ic {
namespace {

constexpr int64_t kTileScoreBytes = 16 << 20;  // the scores that one worker of `select` holds

// The most scores that a row has. An engine's block table is usually far wider than its longest request.
int64_t longest_row(const Indexer& in) {
  int64_t keys = 1;
  for (int64_t row = 0; row < in.rows(); ++row) keys = std::max(keys, scored_places(in, row).end);
  return keys;
}

class Select {
 public:
  Select(Runtime& runtime, const SelectCall& call)
      : runtime_(runtime),
        in_(call.indexer),
        rows_(in_.rows()),
        keys_(longest_row(in_)),
        max_tile_(std::clamp<int64_t>(kTileScoreBytes / (keys_ * 4), 1, tile_queries(in_, keys_))),
        held_rows_(std::min(rows_, runtime.threads * max_tile_)),
        scorer_(runtime, in_, keys_,
                rows_ == held_rows_ ? max_tile_ : std::min(max_tile_, ceil_div(rows_, 4 * runtime.threads))),
        scores_(runtime.reserve<float>(1, held_rows_ * keys_)),
        selector_(runtime, call.selection, keys_, runtime.workers(rows_)),
        certified_(runtime, call, scorer_, selector_, scores_[0], held_rows_) {}

  // Neighbouring tiles that are not certified are scanned together.
  void run() {
    int64_t unscanned = 0;
    for (Range tile = certified_.tile_at(0); tile.size(); tile = certified_.tile_at(tile.end)) {
      if (!certified_.select(tile)) continue;
      scan({unscanned, tile.begin});
      unscanned = tile.end;
    }
    scan({unscanned, rows_});
  }

 private:
  // Few rows are split by their keys. Of more, each thread takes whole tiles.
  void scan(Range rows) const {
    if (!rows.size()) return;
    if (rows.size() <= held_rows_) {
      scorer_.score_all(rows, scores_[0], [](Range) {});
      runtime_.run(rows.size(),
                   [&](int64_t worker, int64_t i) { write(worker, rows.begin + i, scores_[0] + i * keys_); });
      return;
    }
    runtime_.run(scorer_.tiles(rows), [&](int64_t worker, int64_t task) {
      const Range tile = scorer_.tile_rows(rows, task);
      float* const scores = scores_[0] + worker * scorer_.tile * keys_;
      scorer_.score(worker, tile, 0, 1, scores);
      for (int64_t i = 0; i < tile.size(); ++i) write(worker, tile.begin + i, scores + i * keys_);
    });
  }

  void write(int64_t worker, int64_t row, const float* scores) const {
    const Range seen = scored_places(in_, row);
    const Shortlist best = selector_.find(worker, scores + seen.begin, seen.size());
    const int64_t batch = row / scorer_.queries, query = row % scorer_.queries;
    for (int64_t i = 0; in_.candidates.data && i < best.count; ++i)
      best.positions[i] = in_.candidates.integer(batch, query, best.positions[i]);
    selector_.write(worker, best, seen.begin, row);
  }

  Runtime& runtime_;
  const Indexer& in_;
  const int64_t rows_, keys_, max_tile_;
  const int64_t held_rows_;  // whose scores may be held at once
  const Scorer scorer_;
  const Slots<float> scores_;
  const Selector selector_;
  Certified certified_;
};

}  // namespace

void index_scores(Runtime& runtime, const ScoresCall& call) {
  const Scorer scorer(runtime, call.indexer, call.out.size[2], tile_queries(call.indexer, call.out.size[2]));
  if (!runtime.fits()) return;

  float* out = (float*)call.out.data;
  scorer.score_all({0, call.indexer.rows()}, out, [&](Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      float* scores = out + row * scorer.columns;
      const Range seen = scored_places(call.indexer, row);
      std::fill(scores, scores + seen.begin, kUnseen);
      std::fill(scores + seen.end, scores + scorer.columns, kUnseen);
    }
  });
}

void select(Runtime& runtime, const SelectCall& call) {
  Select select(runtime, call);
  if (runtime.fits()) select.run();
}

}  // namespace ic
