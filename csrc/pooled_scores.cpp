// Schedules pooled-softmax scores. A tile of queries takes three steps for each group of keys: its heads' dot products
// are stored as rows, each row becomes a softmax's numerators, and those are added to the scores in the order of the
// heads. With many tiles each thread takes whole ones. With few, all threads share each step.
#include "entry.h"
#include "scorer.h"

namespace ic {

namespace {

constexpr int64_t kDotBytes = 8 << 20;  // the dot products that a tile holds, unless one query's group needs more
constexpr int64_t kTileHeads = 96;      // of one group: enough to repay packing its keys

// Neighbouring queries of one batch entry and one request.
struct Tile {
  int64_t batch, request;
  Range queries;
  Range seen[kMaxQueries], keys;  // what each sees, and what any does
};

class Pooler {
 public:
  Pooler(Runtime& runtime, const PooledCall& call)
      : runtime_(runtime),
        call_(call),
        engine_(engine_for(runtime.kernels, call.q, call.k)),
        queries_(call.q.size[1]),
        groups_(call.k.groups()),
        group_heads_(call.q.size[2] / groups_),
        // Kernels write whole blocks. The odd cache line keeps the rows out of each other's cache sets.
        stride_(round_up(longest_row(), kScoreBlock) + kScoreBlock + kMaxLanes),
        row_words_(round_up(call.k.size, 2 * kMaxLanes) + kMaxLanes),
        group_bytes_(group_heads_ * stride_ * 4),
        tile_(std::clamp<int64_t>(std::min(kDotBytes / group_bytes_, kTileHeads / group_heads_), 1,
                                  std::min(queries_, kMaxQueries))),
        tiles_(call.q.size[0] * ceil_div(queries_, tile_)),
        is_shared_(tiles_ < 4 * runtime.threads && runtime.threads > 1),
        held_groups_(is_shared_ ? std::clamp<int64_t>(kDotBytes / (tile_ * group_bytes_), 1, groups_) : 1),
        can_scan_(call.k.are_scannable() && group_heads_ <= kMaxScanHeads),
        rows_(runtime.reserve<float>(owners(), tile_ * call.q.size[2] * row_words_)),
        dots_(runtime.reserve<float>(owners(), held_groups_ * tile_ * group_heads_ * stride_)),
        weights_(runtime.reserve<float>(owners(), is_shared_ ? 0 : stride_)),
        sums_(runtime.reserve<float>(owners(), held_groups_ * tile_ * group_heads_)),
        blocks_(runtime, call.k.size) {}

  void run() const {
    if (!is_shared_) return runtime_.run(tiles_, [&](int64_t worker, int64_t number) { score(worker, number); });
    for (int64_t number = 0; number < tiles_ && !runtime_.is_interrupted(); ++number) score(0, number);
  }

 private:
  int64_t owners() const { return is_shared_ ? 1 : runtime_.workers(tiles_); }

  Range seen_by(int64_t batch, int64_t query) const {
    return call_.k.request(batch, query) < 0 ? Range{} : call_.visible.of(batch, query, call_.k.count());
  }

  int64_t longest_row() const {
    int64_t keys = 0;
    for (int64_t row = 0; row < call_.q.size[0] * queries_; ++row)
      keys = std::max(keys, seen_by(row / queries_, row % queries_).end);
    return keys;
  }

  // The last tile comes first: under a causal mask it is the longest. It is cut where the request changes.
  void score(int64_t owner, int64_t number) const {
    const int64_t per_batch = ceil_div(queries_, tile_), batch = number / per_batch;
    const Range all = Range{0, queries_}.piece(per_batch - 1 - number % per_batch, per_batch, tile_);
    for (int64_t query = all.begin; query < all.end;) {
      Tile tile = {batch, call_.k.request(batch, query), {query, query}, {}, {call_.k.count(), 0}};
      for (; query < all.end && call_.k.request(batch, query) == tile.request; tile.queries.end = ++query) {
        const Range seen = tile.seen[query - tile.queries.begin] = seen_by(batch, query);
        if (seen.size()) tile.keys = {std::min(tile.keys.begin, seen.begin), std::max(tile.keys.end, seen.end)};
      }
      stage_heads(owner, tile);
      for (int64_t group = 0; group < groups_ && !runtime_.is_interrupted(); group += held_groups_)
        add_groups(owner, tile, {group, std::min(group + held_groups_, groups_)});
    }
  }

  // Rows of heads and of dot products are both in the order [group][query][head of the group].
  int64_t slot(int64_t group, int64_t member) const { return (group * tile_ + member) * group_heads_; }

  void stage_heads(int64_t owner, const Tile& tile) const {
    const Tensor& q = call_.q;
    for (int64_t member = 0; member < tile.queries.size(); ++member)
      for (int64_t head = 0; head < q.size[2]; ++head)
        engine_.stage({q.at(tile.batch, tile.queries.begin + member, head), q.size[3], q.step(3), q.dtype},
                      (char*)(rows_[owner] + (slot(head / group_heads_, member) + head % group_heads_) * row_words_));
  }

  void add_groups(int64_t owner, const Tile& tile, Range groups) const {
    const int64_t members = tile.queries.size(), heads = groups.size() * group_heads_;
    const auto row_of = [&](int64_t member, int64_t head) {
      return slot(head / group_heads_, member) + head % group_heads_;
    };
    const int64_t wanted = is_shared_ ? ceil_div(4 * runtime_.threads, groups.size()) : 1;
    const int64_t pieces = std::min(wanted, ceil_div(tile.keys.size(), 16 * kScoreBlock));

    for_each(owner, groups.size() * pieces, [&](int64_t worker, int64_t task) {
      const Range keys = tile.keys.piece(task % pieces, pieces, kScoreBlock);
      float* const dots = dots_[owner] + slot(task / pieces, 0) * stride_;
      multiply(tile, groups.begin + task / pieces, keys, rows_[owner], blocks_[worker], dots);
    });
    const auto dots_of = [&](int64_t member, int64_t head) {
      return dots_[owner] + row_of(member, head) * stride_ + tile.seen[member].begin;
    };
    const auto exponentiate = [&](int64_t member, int64_t head, float* weights) {
      float* const dots = dots_of(member, head);
      sums_[owner][row_of(member, head)] =
          runtime_.kernels.exponentiate(dots, tile.seen[member].size(), float(call_.scale), dots + stride_, weights);
    };
    if (is_shared_)
      runtime_.run(members * heads, [&](int64_t, int64_t task) {
        exponentiate(task / heads, task % heads, dots_of(task / heads, task % heads));
      });
    for_each(owner, members, [&](int64_t, int64_t member) {
      const Range seen = tile.seen[member];
      float* const scores = (float*)call_.out.at(tile.batch, tile.queries.begin + member);
      if (groups.begin == 0) {
        std::fill(scores, scores + seen.begin, kUnseen);
        std::fill(scores + seen.begin, scores + seen.end, 0.f);
        std::fill(scores + seen.end, scores + call_.out.size[2], kUnseen);
      }
      for (int64_t head = 0; head < heads && seen.size(); ++head) {
        // A thread that has the whole tile adds each row's weights while they are in cache.
        float* const weights = is_shared_ ? dots_of(member, head) : weights_[owner];
        if (!is_shared_) exponentiate(member, head, weights);
        runtime_.kernels.add_weights(weights, seen.size(), 1 / sums_[owner][row_of(member, head)], scores + seen.begin);
      }
    });
  }

  // One group's dot products with a run of keys, a block at a time, for the queries that see some of the block.
  void multiply(const Tile& tile, int64_t group, Range keys, float* rows, const Block& block, float* dots) const {
    Key pair[2][kScoreBlock], *current = pair[0], *next = pair[1];
    const auto block_at = [&](int64_t first) { return keys.within({first, first + kScoreBlock}); };
    int64_t present = call_.k.locate(tile.request, block_at(keys.begin), current, group), next_present;
    for (Range places = block_at(keys.begin); places.size();
         places = block_at(places.end), present = next_present, std::swap(current, next)) {
      next_present = call_.k.locate(tile.request, block_at(places.end), next, group);
      Range members = {0, tile.queries.size()};
      while (members.size() && !places.within(tile.seen[members.begin]).size()) ++members.begin;
      while (members.size() && !places.within(tile.seen[members.end - 1]).size()) --members.end;
      if (!members.size()) continue;

      const Heads heads = {rows + slot(group, members.begin) * row_words_, nullptr, nullptr, members.size(),
                           group_heads_, call_.k.size, row_words_};
      const Dots out = {dots + slot(0, members.begin) * stride_ + places.begin, stride_};
      Ahead ahead = {next, next + block_at(places.end).size(), call_.k.bytes()};
      if (can_scan_ && members.size() == 1 && present == kScoreBlock) {
        engine_.scan_dots(heads, call_.k.rows.dtype, current, ahead, out);
      } else {
        engine_.scoring.pack(call_.k.coding(), current, places.size(), block);
        engine_.block_dots(heads, block, places.size(), ahead, out);
      }
    }
  }

  // Runs body(worker, task) for the tasks of one step.
  template <class Body>
  void for_each(int64_t owner, int64_t tasks, Body body) const {
    if (is_shared_) return runtime_.run(tasks, body);
    for (int64_t task = 0; task < tasks; ++task) body(owner, task);
  }

  Runtime& runtime_;
  const PooledCall& call_;
  const Engine& engine_;
  const int64_t queries_, groups_, group_heads_;
  const int64_t stride_, row_words_;  // between rows of dot products, and between heads
  const int64_t group_bytes_;         // of one query's dot products with one group
  const int64_t tile_, tiles_;
  const bool is_shared_;
  const int64_t held_groups_;  // whose dot products are held at once
  const bool can_scan_;
  const Slots<float> rows_, dots_, weights_, sums_;
  const Blocks blocks_;
};

}  // namespace

void pooled_scores(Runtime& runtime, const PooledCall& call) {
  const Pooler pooler(runtime, call);
  if (runtime.fits()) pooler.run();
}

}  // namespace ic

IC_OP(pooled_scores)
