// Schedules scoring, alone and fused with top-k. A task is a tile of queries, which share each block of keys
// once it is decoded and packed. With few queries, tasks also split the keys.
#include <cstring>
#include <limits>

#include "ops.h"
#include "selector.h"
#include "steps.h"

namespace ic {
namespace {

constexpr float kUnseen = -std::numeric_limits<float>::infinity();
constexpr int64_t kTileScoreBytes = 16 << 20;  // the scores that one worker of `select` holds

// Sixteen queries of many heads repay packing a block. With few heads it takes more, as long as their heads stay in
// L2 and their scores in L3.
int64_t tile_queries(const Indexer& in, int64_t columns) {
  const int64_t head_bytes = in.q.size[2] * in.q.size[3] * 4;
  return std::clamp<int64_t>(std::min((256 << 10) / head_bytes, (4 << 20) / (columns * 4)), 16, kMaxQueries);
}

const Scoring& scoring_for(const Kernels& kernels, const Indexer& in) {
  if (in.int8) return in.bias.data ? kernels.biased_int8 : kernels.int8;
  const Engine& engine = engine_for(kernels, in.q, in.k);
  return in.bias.data && in.k.format == Format::fp8 ? engine.biased_fp8_scoring : engine.scoring;
}

class Scorer {
 public:
  const int64_t queries, columns, tile, tiles;

  // Rows of scores lie `columns` apart.
  Scorer(Runtime& runtime, const Indexer& indexer, int64_t columns, int64_t max_queries)
      : queries(indexer.q.size[1]),
        columns(columns),
        tile(ceil_div(queries, ceil_div(queries, max_queries))),
        tiles(indexer.q.size[0] * ceil_div(queries, tile)),
        runtime_(runtime),
        in_(indexer),
        engine_(engine_for(runtime.kernels, indexer.q, indexer.k)),
        scoring_(scoring_for(runtime.kernels, indexer)),
        heads_(indexer.q.size[2]),
        group_heads_(heads_ / indexer.k.groups()),
        padded_(round_up(indexer.k.size, 2 * kMaxLanes)),
        // The odd cache line keeps a tile's rows out of each other's cache sets.
        row_words_(padded_ + kMaxLanes),
        can_scan_(!indexer.int8 && indexer.k.format == Format::plain && indexer.k.rows.dtype != Dtype::f16 &&
                  indexer.k.bytes() && indexer.k.bytes() % 16 == 0 && group_heads_ <= kMaxScanHeads),
        rows_(runtime.reserve<float>(runtime.threads, tile * heads_ * row_words_)),
        terms_(runtime.reserve<Term>(runtime.threads, tile * heads_)),
        factors_(runtime.reserve<Factors>(runtime.threads, tile)),
        totals_(runtime.reserve<float>(runtime.threads, tile * kScoreBlock)),
        spare_(runtime.reserve<float>(runtime.threads, 3 * round_up(heads_, kMaxLanes) + padded_)),
        blocks_(runtime.reserve<float>(runtime.threads, kScoreBlock + (kScoreBlock + kMaxLanes + 1) * padded_)) {}

  // A tile's queries, as rows of B*T. The last tile comes first: under a causal mask it is the longest.
  Range rows(int64_t index) const {
    const int64_t per_batch = ceil_div(queries, tile), reversed = tiles - 1 - index;
    const int64_t first = reversed / per_batch * queries;
    return Range{first, first + queries}.piece(reversed % per_batch, per_batch, tile);
  }

  // Scores one of `pieces` pieces of the places that `rows` have. Row i goes to out + i * columns.
  void score(int64_t worker, Range rows, int64_t piece, int64_t pieces, float* out) const {
    for (int64_t begin = rows.begin, end; begin < rows.end; begin = end) {
      for (end = begin + 1; end < rows.end && request(end) == request(begin);) ++end;
      score_request(worker, {begin, end}, piece, pieces, out + (begin - rows.begin) * columns);
    }
  }

  // Scores every such place into out [B*T, columns]. One task of each tile also calls finish(rows).
  template <class Finish>
  void score_all(Runtime& runtime, float* out, Finish finish) const {
    // Several tasks a thread even out the load. A piece must be long enough to repay preparing its queries.
    const int64_t wanted = runtime.threads > 1 ? ceil_div(8 * runtime.threads, tiles) : 1;
    const int64_t pieces = std::min(wanted, ceil_div(columns * in_.k.groups(), 16 * kScoreBlock));
    runtime.run(tiles * pieces, [&](int64_t worker, int64_t task) {
      const Range tile_rows = rows(task / pieces);
      score(worker, tile_rows, task % pieces, pieces, out + tile_rows.begin * columns);
      if (task % pieces == 0) finish(tile_rows);
    });
  }

 private:
  int64_t request(int64_t row) const { return in_.k.request(row / queries, row % queries); }

  void score_request(int64_t worker, Range rows, int64_t piece, int64_t pieces, float* out) const {
    Range scored[kMaxQueries], all = {columns, 0};
    for (int64_t i = 0; i < rows.size(); ++i)
      if (scored[i] = scored_places(in_, rows.begin + i); scored[i].size())
        all = {std::min(all.begin, scored[i].begin), std::max(all.end, scored[i].end)};
    const Range mine = all.piece(piece, pieces, kScoreBlock);
    if (!mine.size()) return;
    for (int64_t i = 0; i < rows.size(); ++i) prepare(worker, rows.begin + i, i);

    Steps steps(in_, rows, scored, mine);
    Step pair[2], *step = pair, *next = pair + 1;
    bool is_packed = false;
    int64_t unpolled = 0;  // heads that have met a block since the last look for an interruption
    for (steps.first(*step); step->places.size(); std::swap(step, next)) {
      if (unpolled += step->queries.size() * group_heads_; unpolled >= 4096) {
        if (runtime_.is_interrupted()) return;
        unpolled = 0;
      }
      steps.after(*step, *next);
      const bool repeats = has_same_keys(*step, *next);
      Ahead ahead = {next->keys, next->keys + (repeats ? 0 : next->places.size()), in_.k.bytes()};
      is_packed = take(worker, *step, is_packed, ahead) && repeats;
      if (step->group + 1 < in_.k.groups()) continue;
      for (int64_t i = step->queries.begin; i < step->queries.end; ++i) {
        const Range places = step->places.within(scored[i]);
        if (!places.size()) continue;
        const float* totals = totals_[worker] + i * kScoreBlock + (places.begin - step->places.begin);
        std::copy_n(totals, places.size(), out + i * columns + places.begin);
      }
    }
  }

  // Candidates often come in runs that neighbouring queries share.
  static bool has_same_keys(const Step& a, const Step& b) {
    return a.places.size() == b.places.size() && !std::memcmp(a.keys, b.keys, a.places.size() * sizeof(Key));
  }

  // Adds a step's scores to the totals. Returns whether the worker's block then holds its keys.
  bool take(int64_t worker, const Step& step, bool is_packed, Ahead& ahead) const {
    const int64_t count = step.places.size();
    const Heads heads = view(worker, step.group, step.queries);
    const Totals totals = {totals_[worker] + step.queries.begin * kScoreBlock, step.group == 0,
                           step.group + 1 == in_.k.groups()};
    const int64_t present = std::count_if(step.keys, step.keys + count, [](Key key) { return key.data; });
    if (!present) {
      std::fill_n(totals.scores, heads.queries * kScoreBlock, kUnseen);
      return false;
    }
    if (can_scan_ && heads.queries == 1 && present == kScoreBlock) {
      engine_.scan(heads, in_.k.rows.dtype, step.keys, ahead, totals);
      return false;
    }
    float* const words = blocks_[worker] + kScoreBlock;
    const Block block = {words, blocks_[worker], words + kScoreBlock * padded_, padded_};
    if (!is_packed) scoring_.pack(in_.k.coding(), step.keys, count, block);
    scoring_.score(heads, block, count, ahead, totals);
    return true;
  }

  // A worker keeps its tile's heads in the order [group][query][head of the group].
  Heads view(int64_t worker, int64_t group, Range members) const {
    const int64_t slot = (group * tile + members.begin) * group_heads_;
    return {rows_[worker] + slot * row_words_, terms_[worker] + slot, factors_[worker] + members.begin,
            members.size(), group_heads_, in_.q.size[3], row_words_};
  }

  void prepare(int64_t worker, int64_t row, int64_t member) const {
    const Tensor& q = in_.q;
    const int64_t batch = row / queries, t = row % queries;
    const auto per_head = [&](const Tensor& tensor) {
      return tensor.data ? Row{tensor.at(batch, t), heads_, tensor.step(2), tensor.dtype} : Row{};
    };
    const Row first_head = {q.at(batch, t), q.size[3], q.step(3), q.dtype};
    scoring_.prepare({first_head, q.step(2), per_head(in_.weights), per_head(in_.bias), tile * group_heads_},
                     spare_[worker], view(worker, 0, {member, member + 1}));
  }

  Runtime& runtime_;
  const Indexer& in_;
  const Engine& engine_;
  const Scoring& scoring_;
  const int64_t heads_, group_heads_, padded_, row_words_;
  const bool can_scan_;
  const Slots<float> rows_;
  const Slots<Term> terms_;
  const Slots<Factors> factors_;
  const Slots<float> totals_, spare_, blocks_;
};

}  // namespace

void index_scores(Runtime& runtime, const ScoresCall& call) {
  const Scorer scorer(runtime, call.indexer, call.out.size[2], tile_queries(call.indexer, call.out.size[2]));
  if (!runtime.fits()) return;

  float* out = (float*)call.out.data;
  scorer.score_all(runtime, out, [&](Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      float* scores = out + row * scorer.columns;
      const Range seen = scored_places(call.indexer, row);
      std::fill(scores, scores + seen.begin, kUnseen);
      std::fill(scores + seen.end, scores + scorer.columns, kUnseen);
    }
  });
}

void select(Runtime& runtime, const SelectCall& call) {
  const int64_t rows = call.indexer.q.size[0] * call.indexer.q.size[1];
  int64_t keys = 1;  // an engine's block table is usually far wider than its longest request
  for (int64_t row = 0; row < rows; ++row) keys = std::max(keys, scored_places(call.indexer, row).end);
  const int64_t max_tile = std::clamp<int64_t>(kTileScoreBytes / (keys * 4), 1, tile_queries(call.indexer, keys));
  const int64_t max_rows = runtime.threads * max_tile;  // whose scores may be held at once
  const bool split_keys = rows <= max_rows;
  const int64_t tile = split_keys ? max_tile : std::min(max_tile, ceil_div(rows, 4 * runtime.threads));

  const Scorer scorer(runtime, call.indexer, keys, tile);
  const auto scores = runtime.reserve<float>(split_keys ? 1 : runtime.threads, (split_keys ? rows : tile) * keys);
  const Selector selector(runtime, call.selection, keys, runtime.workers(rows));
  if (!runtime.fits()) return;

  const auto select_row = [&](int64_t worker, int64_t row, const float* row_scores) {
    const Range seen = scored_places(call.indexer, row);
    const Shortlist best = selector.find(worker, row_scores + seen.begin, seen.size());
    const Tensor& candidates = call.indexer.candidates;
    const int64_t batch = row / scorer.queries, query = row % scorer.queries;
    for (int64_t i = 0; candidates.data && i < best.count; ++i)
      best.positions[i] = candidates.integer(batch, query, best.positions[i]);
    selector.write(worker, best, seen.begin, row);
  };
  if (split_keys) {
    scorer.score_all(runtime, scores[0], [](Range) {});
    runtime.run(rows, [&](int64_t worker, int64_t row) { select_row(worker, row, scores[0] + row * keys); });
    return;
  }
  runtime.run(scorer.tiles, [&](int64_t worker, int64_t task) {
    const Range tile_rows = scorer.rows(task);
    scorer.score(worker, tile_rows, 0, 1, scores[worker]);
    for (int64_t i = 0; i < tile_rows.size(); ++i) select_row(worker, tile_rows.begin + i, scores[worker] + i * keys);
  });
}

}  // namespace ic
