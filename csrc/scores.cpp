// Schedules scoring, alone and fused with top-k. A task is a group of queries, which share each block of keys
// once it is decoded and packed. With few queries, tasks also split the keys.
#include <limits>

#include "ops.h"
#include "selector.h"

namespace ic {
namespace {

constexpr int64_t kMaxGroup = 16;               // queries in a task; together they stay in L2
constexpr int64_t kGroupScoreBytes = 16 << 20;  // the scores that one worker of `select` holds

// The keys that row `row` of B*T sees.
Range visible(const Indexer& in, int64_t row) {
  const int64_t batch = row / in.q.size[1], query = row % in.q.size[1];
  return in.k.request(batch, query) < 0 ? Range{} : in.visible.of(batch, query, in.k.count());
}

class Scorer {
 public:
  const int64_t queries, columns, group, groups;

  // Rows of scores lie `columns` apart.
  Scorer(Runtime& runtime, const Indexer& indexer, int64_t columns, int64_t max_queries)
      : queries(indexer.q.size[1]),
        columns(columns),
        group(ceil_div(queries, ceil_div(queries, max_queries))),
        groups(indexer.q.size[0] * ceil_div(queries, group)),
        in_(indexer),
        scoring_(indexer.int8 ? runtime.kernels.int8 : engine_for(runtime.kernels, indexer.q, indexer.k).scoring),
        heads_(indexer.q.size[2]),
        padded_heads_(round_up(heads_, kMaxLanes)),
        padded_(round_up(indexer.k.size, 2 * kMaxLanes)),
        // The odd cache line keeps a tile's rows out of each other's cache sets.
        row_words_(padded_ + kMaxLanes),
        queries_(runtime.reserve<float>(runtime.threads * group, heads_ * row_words_ + 2 * padded_heads_)),
        blocks_(runtime.reserve<float>(runtime.threads, kScoreBlock + (kScoreBlock + kMaxLanes + 1) * padded_)) {}

  // A group's queries, as rows of B*T. The last group comes first: under a causal mask it is the longest.
  Range rows(int64_t index) const {
    const int64_t per_batch = ceil_div(queries, group), reversed = groups - 1 - index;
    const int64_t first = reversed / per_batch * queries;
    return Range{first, first + queries}.piece(reversed % per_batch, per_batch, group);
  }

  // Scores one of `pieces` pieces of the keys that `rows` see. Row i goes to out + i * columns.
  void score(int64_t worker, Range rows, int64_t piece, int64_t pieces, float* out) const {
    for (int64_t begin = rows.begin, end; begin < rows.end; begin = end) {
      for (end = begin + 1; end < rows.end && request(end) == request(begin);) ++end;
      score_request(worker, {begin, end}, piece, pieces, out + (begin - rows.begin) * columns);
    }
  }

  // Scores every visible key into out [B*T, columns]. One task of each group also calls finish(rows).
  template <class Finish>
  void score_all(Runtime& runtime, float* out, Finish finish) const {
    // Several tasks a thread even out the load. A piece must be long enough to repay preparing its queries.
    const int64_t wanted = runtime.threads > 1 ? ceil_div(8 * runtime.threads, groups) : 1;
    const int64_t pieces = std::min(wanted, ceil_div(columns, 16 * kScoreBlock));
    runtime.run(groups * pieces, [&](int64_t worker, int64_t task) {
      const Range group_rows = rows(task / pieces);
      score(worker, group_rows, task % pieces, pieces, out + group_rows.begin * columns);
      if (task % pieces == 0) finish(group_rows);
    });
  }

 private:
  int64_t request(int64_t row) const { return in_.k.request(row / queries, row % queries); }

  void score_request(int64_t worker, Range rows, int64_t piece, int64_t pieces, float* out) const {
    Range ranges[kMaxGroup], seen = {columns, 0};
    for (int64_t i = 0; i < rows.size(); ++i)
      if (ranges[i] = visible(in_, rows.begin + i); ranges[i].size())
        seen = {std::min(seen.begin, ranges[i].begin), std::max(seen.end, ranges[i].end)};
    const Range mine = seen.piece(piece, pieces, kScoreBlock);
    if (!mine.size()) return;

    float* const words = blocks_[worker] + kScoreBlock;
    const Block block = {words, blocks_[worker], words + kScoreBlock * padded_, padded_};
    Heads heads[kMaxGroup];
    for (int64_t i = 0; i < rows.size(); ++i) heads[i] = prepare(rows.begin + i, queries_[worker * group + i], block);

    const auto block_at = [&](int64_t begin) { return mine.within({begin, begin + kScoreBlock}); };
    const int64_t owner = request(rows.begin);
    Key lists[2][kScoreBlock], *keys = lists[0], *next = lists[1];
    in_.k.locate(owner, block_at(mine.begin), keys);
    for (int64_t begin = mine.begin; begin < mine.end; begin += kScoreBlock, std::swap(keys, next)) {
      const Range now = block_at(begin), later = block_at(now.begin + kScoreBlock);
      in_.k.locate(owner, later, next);
      Ahead ahead = {next, next + later.size(), in_.k.bytes()};
      scoring_.pack(in_.k.coding(), keys, now.size(), block);
      for (int64_t i = 0; i < rows.size(); ++i)
        if (const Range range = now.within(ranges[i]); range.size())
          scoring_.score(heads[i], block, range.begin - begin, range.end - begin, ahead,
                         out + i * columns + range.begin);
    }
  }

  Heads prepare(int64_t row, float* room, const Block& block) const {
    const Tensor &q = in_.q, &weights = in_.weights;
    const int64_t batch = row / queries, t = row % queries;
    Heads heads = {room + 2 * padded_heads_, room, (int32_t*)room + padded_heads_, heads_, q.size[3], row_words_, 0};
    scoring_.prepare({q.at(batch, t), q.size[3], q.step(3), q.dtype}, q.step(2),
                     {weights.at(batch, t), heads_, weights.step(2), weights.dtype}, block.scratch, heads);
    return heads;
  }

  const Indexer& in_;
  const Scoring& scoring_;
  const int64_t heads_, padded_heads_, padded_, row_words_;
  const Slots<float> queries_, blocks_;
};

}  // namespace

void index_scores(Runtime& runtime, const ScoresCall& call) {
  const Scorer scorer(runtime, call.indexer, call.indexer.k.count(), kMaxGroup);
  if (!runtime.fits()) return;

  float* out = (float*)call.out.data;
  scorer.score_all(runtime, out, [&](Range rows) {
    constexpr float kUnseen = -std::numeric_limits<float>::infinity();
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      float* scores = out + row * scorer.columns;
      const Range seen = visible(call.indexer, row);
      std::fill(scores, scores + seen.begin, kUnseen);
      std::fill(scores + seen.end, scores + scorer.columns, kUnseen);
    }
  });
}

void select(Runtime& runtime, const SelectCall& call) {
  const int64_t rows = call.indexer.q.size[0] * call.indexer.q.size[1];
  int64_t keys = 1;  // an engine's block table is usually far wider than its longest request
  for (int64_t row = 0; row < rows; ++row) keys = std::max(keys, visible(call.indexer, row).end);
  const int64_t max_group = std::clamp<int64_t>(kGroupScoreBytes / (keys * 4), 1, kMaxGroup);
  const int64_t max_rows = runtime.threads * max_group;  // whose scores may be held at once
  const bool split_keys = rows <= max_rows;
  const int64_t group = split_keys ? max_group : std::min(max_group, ceil_div(rows, 4 * runtime.threads));

  const Scorer scorer(runtime, call.indexer, keys, group);
  const auto scores = runtime.reserve<float>(split_keys ? 1 : runtime.threads, (split_keys ? rows : group) * keys);
  const Selector selector(runtime, call.selection, keys, runtime.workers(rows));
  if (!runtime.fits()) return;

  const auto select_row = [&](int64_t worker, int64_t row, const float* row_scores) {
    const Range seen = visible(call.indexer, row);
    selector.write(worker, selector.find(worker, row_scores + seen.begin, seen.size()), seen.begin, row);
  };
  if (split_keys) {
    scorer.score_all(runtime, scores[0], [](Range) {});
    runtime.run(rows, [&](int64_t worker, int64_t row) { select_row(worker, row, scores[0] + row * keys); });
    return;
  }
  runtime.run(scorer.groups, [&](int64_t worker, int64_t task) {
    const Range group_rows = scorer.rows(task);
    scorer.score(worker, group_rows, 0, 1, scores[worker]);
    for (int64_t i = 0; i < group_rows.size(); ++i) select_row(worker, group_rows.begin + i, scores[worker] + i * keys);
  });
}

}  // namespace ic
