// Schedules the full scan. A task is a tile of queries, which share each block of keys once it is decoded and packed.
// With few queries, tasks also split the keys.
#pragma once

#include <cstring>
#include <limits>

#include "ops.h"
#include "steps.h"

namespace ic {

constexpr float kUnseen = -std::numeric_limits<float>::infinity();

// Sixteen queries of many heads repay packing a block. With few heads it takes more, as long as their heads stay in
// L2 and their scores in L3.
inline int64_t tile_queries(const Indexer& in, int64_t columns) {
  const int64_t head_bytes = in.q.size[2] * in.q.size[3] * 4;
  return std::clamp<int64_t>(std::min((256 << 10) / head_bytes, (4 << 20) / (columns * 4)), 16, kMaxQueries);
}

inline const Scoring& scoring_for(const Kernels& kernels, const Indexer& in) {
  if (in.int8) return in.bias.data ? kernels.biased_int8 : kernels.int8;
  const Engine& engine = engine_for(kernels, in.q, in.k);
  return in.bias.data && in.k.format == Format::fp8 ? engine.biased_fp8_scoring : engine.scoring;
}

// Row `row` of B*T, for heads that are kept `group_slots` apart from one group to the next.
inline Query query_of(const Indexer& in, int64_t row, int64_t group_slots) {
  const Tensor& q = in.q;
  const int64_t batch = row / q.size[1], t = row % q.size[1];
  const auto per_head = [&](const Tensor& tensor) {
    return tensor.data ? Row{tensor.at(batch, t), q.size[2], tensor.step(2), tensor.dtype} : Row{};
  };
  return {{q.at(batch, t), q.size[3], q.step(3), q.dtype}, q.step(2), per_head(in.weights), per_head(in.bias),
          group_slots};
}

// A block of packed keys for each thread.
class Blocks {
 public:
  Blocks(Runtime& runtime, int64_t head_dim)
      : padded_(round_up(head_dim, 2 * kMaxLanes)),
        slots_(runtime.reserve<float>(runtime.threads, kScoreBlock + (kScoreBlock + kMaxLanes + 1) * padded_)) {}

  Block operator[](int64_t worker) const {
    float* const words = slots_[worker] + kScoreBlock;
    return {words, slots_[worker], words + kScoreBlock * padded_, padded_};
  }

 private:
  const int64_t padded_;
  const Slots<float> slots_;
};

class Scorer {
 public:
  const int64_t queries, columns, tile;

  // Rows of scores lie `columns` apart.
  Scorer(Runtime& runtime, const Indexer& indexer, int64_t columns, int64_t max_queries)
      : queries(indexer.q.size[1]),
        columns(columns),
        tile(ceil_div(queries, ceil_div(queries, max_queries))),
        runtime_(runtime),
        in_(indexer),
        engine_(engine_for(runtime.kernels, indexer.q, indexer.k)),
        scoring_(scoring_for(runtime.kernels, indexer)),
        heads_(indexer.q.size[2]),
        group_heads_(heads_ / indexer.k.groups()),
        padded_(round_up(indexer.k.size, 2 * kMaxLanes)),
        // The odd cache line keeps a tile's rows out of each other's cache sets.
        row_words_(padded_ + kMaxLanes),
        can_scan_(!indexer.int8 && indexer.k.are_scannable() && group_heads_ <= kMaxScanHeads),
        can_score_alone_(!indexer.int8 && !indexer.bias.data && group_heads_ == heads_ && heads_ >= 2 * kMaxLanes),
        rows_(runtime.reserve<float>(runtime.threads, tile * heads_ * row_words_)),
        terms_(runtime.reserve<Term>(runtime.threads, tile * heads_)),
        factors_(runtime.reserve<Factors>(runtime.threads, tile)),
        totals_(runtime.reserve<float>(runtime.threads, tile * kScoreBlock)),
        spare_(runtime.reserve<float>(runtime.threads, 3 * round_up(heads_, kMaxLanes) + padded_)),
        panels_(runtime.reserve<float>(runtime.threads, can_score_alone_ ? round_up(heads_, kMaxLanes) * padded_ : 0)),
        blocks_(runtime, indexer.k.size) {}

  // Rows count through B*T, and no tile has rows of two batch entries.
  int64_t tiles(Range rows) const { return tile_of(rows.end - 1) + 1 - tile_of(rows.begin); }

  // One of those tiles. The last comes first: under a causal mask it is the longest.
  Range tile_rows(Range rows, int64_t index) const {
    const int64_t per_batch = ceil_div(queries, tile), number = tile_of(rows.end - 1) - index;
    const int64_t first = number / per_batch * queries;
    return Range{first, first + queries}.piece(number % per_batch, per_batch, tile).within(rows);
  }

  // Scores one of `pieces` pieces of the places that `rows` have. Row i goes to out + i * columns.
  void score(int64_t worker, Range rows, int64_t piece, int64_t pieces, float* out) const {
    for (int64_t begin = rows.begin, end; begin < rows.end; begin = end) {
      for (end = begin + 1; end < rows.end && request(end) == request(begin);) ++end;
      score_request(worker, {begin, end}, piece, pieces, out + (begin - rows.begin) * columns);
    }
  }

  // Scores every such place into out [rows, columns]. One task of each tile also calls finish(its rows).
  template <class Finish>
  void score_all(Range rows, float* out, Finish finish) const {
    // Several tasks a thread even out the load. A piece must be long enough to repay preparing its queries.
    const int64_t wanted = runtime_.threads > 1 ? ceil_div(8 * runtime_.threads, tiles(rows)) : 1;
    const int64_t pieces = std::min(wanted, ceil_div(columns * in_.k.groups(), 16 * kScoreBlock));
    runtime_.run(tiles(rows) * pieces, [&](int64_t worker, int64_t task) {
      const Range mine = tile_rows(rows, task / pieces);
      score(worker, mine, task % pieces, pieces, out + (mine.begin - rows.begin) * columns);
      if (task % pieces == 0) finish(mine);
    });
  }

  // Readies a worker to `rescore` one row.
  void load(int64_t worker, int64_t row) const { prepare(worker, {row, row + 1}); }

  // Sets scores[p] for each listed p to the row's score for the ungrouped key at origin + p.
  void rescore(int64_t worker, int64_t row, int64_t origin, const int32_t* listed, int64_t count, float* scores) const {
    const int64_t owner = request(row);
    const auto fill = [&](Step& step, int64_t first) {
      step.queries = {0, 1}, step.places = {first, std::min(first + kScoreBlock, count)}, step.group = 0;
      for (int64_t i = 0; i < step.places.size(); ++i) step.keys[i] = in_.k.find(owner, origin + listed[first + i], 0);
      step.count_present();
    };
    Step pair[2], *step = pair, *next = pair + 1;
    for (fill(*step, 0); step->places.size() && !runtime_.is_interrupted(); std::swap(step, next)) {
      fill(*next, step->places.end);
      Ahead ahead = {next->keys, next->keys + next->places.size(), in_.k.bytes()};
      take(worker, *step, is_alone({row, row + 1}), false, ahead);
      for (int64_t i = 0; i < step->places.size(); ++i) scores[listed[step->places.begin + i]] = totals_[worker][i];
    }
  }

  int64_t request(int64_t row) const { return in_.k.request(row / queries, row % queries); }

 private:
  int64_t tile_of(int64_t row) const { return row / queries * ceil_div(queries, tile) + row % queries / tile; }

  void score_request(int64_t worker, Range rows, int64_t piece, int64_t pieces, float* out) const {
    Range scored[kMaxQueries], all = {columns, 0};
    for (int64_t i = 0; i < rows.size(); ++i)
      if (scored[i] = scored_places(in_, rows.begin + i); scored[i].size())
        all = {std::min(all.begin, scored[i].begin), std::max(all.end, scored[i].end)};
    const Range mine = all.piece(piece, pieces, kScoreBlock);
    if (!mine.size()) return;
    prepare(worker, rows);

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
      const bool repeats = in_.candidates.data && has_same_keys(*step, *next);
      Ahead ahead = {next->keys, next->keys + (repeats ? 0 : next->places.size()), in_.k.bytes()};
      is_packed = take(worker, *step, is_alone(rows), is_packed, ahead) && repeats;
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
  bool take(int64_t worker, const Step& step, bool alone, bool is_packed, Ahead& ahead) const {
    const int64_t count = step.places.size();
    const Heads heads = view(worker, step.group, step.queries);
    const Totals totals = {totals_[worker] + step.queries.begin * kScoreBlock, step.group == 0,
                           step.group + 1 == in_.k.groups()};
    if (!step.present) {
      std::fill_n(totals.scores, heads.queries * kScoreBlock, kUnseen);
      return false;
    }
    if (can_scan_ && heads.queries == 1 && step.present == kScoreBlock) {
      engine_.scan(heads, in_.k.rows.dtype, step.keys, ahead, totals);
      return false;
    }
    const Block block = blocks_[worker];
    if (alone) {
      engine_.score_one_query(heads, panels(worker), in_.k.coding(), step.keys, count, step.present == kScoreBlock,
                              block, ahead, totals);
      return false;
    }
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

  bool is_alone(Range rows) const { return can_score_alone_ && rows.size() == 1; }

  HeadPanels panels(int64_t worker) const {
    return {(char*)panels_[worker], heads_, ceil_div(in_.q.size[3] * byte_size(engine_.operand), 4)};
  }

  void prepare(int64_t worker, Range rows) const {
    for (int64_t i = 0; i < rows.size(); ++i)
      scoring_.prepare(query_of(in_, rows.begin + i, tile * group_heads_), spare_[worker], view(worker, 0, {i, i + 1}));
    if (is_alone(rows)) engine_.pack((const char*)rows_[worker], row_words_ * 4, panels(worker));
  }

  Runtime& runtime_;
  const Indexer& in_;
  const Engine& engine_;
  const Scoring& scoring_;
  const int64_t heads_, group_heads_, padded_, row_words_;
  const bool can_scan_, can_score_alone_;
  const Slots<float> rows_;
  const Slots<Term> terms_;
  const Slots<Factors> factors_;
  const Slots<float> totals_, spare_, panels_;
  const Blocks blocks_;
};

}  // namespace ic
