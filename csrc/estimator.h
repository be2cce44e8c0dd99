// Estimates in integers the scores of one tile of queries, which are of one request. All the threads share the tile.
#pragma once

#include "scorer.h"

namespace ic {

// One query's estimates for some keys, and what bounds their errors.
struct Estimates {
  float* values;
  KeyNorms keys;
  ErrorSlopes slopes;

  float lower_bound(int64_t key) const {
    return values[key] - (slopes.residual * keys.residuals[key] + slopes.norm * keys.norms[key] + kUnderflow);
  }
};

class Estimator {
 public:
  // `out` holds `tile` rows of `columns` estimates.
  Estimator(Runtime& runtime, const Estimating& kernels, const Indexer& in, float* out, int64_t tile, int64_t columns)
      : runtime_(runtime),
        kernels_(kernels),
        in_(in),
        out_(out),
        columns_(columns),
        heads_(in.q.size[2]),
        row_words_(round_up(in.k.size, 4 * kMaxLanes) / kernels_.per_word),
        rows_(runtime.reserve<float>(1, tile * heads_ * row_words_)),
        terms_(runtime.reserve<Term>(1, tile * heads_)),
        factors_(runtime.reserve<Factors>(1, tile)),
        slopes_(runtime.reserve<ErrorSlopes>(1, tile)),
        norms_(runtime.reserve<float>(2, columns + kScoreBlock)),
        spare_(runtime.reserve<float>(runtime.workers(tile), prepare_floats())),
        totals_(runtime.reserve<float>(runtime.threads, tile * kScoreBlock)),
        blocks_(runtime, in.k.size) {}

  // Rounds the queries of a tile, which counts rows of B*T.
  void prepare(Range tile) const {
    runtime_.run(tile.size(), [&](int64_t worker, int64_t member) {
      const Query query = query_of(in_, tile.begin + member, 0);
      slopes_[0][member] = kernels_.prepare(query, spare_[worker], view({member, member + 1}));
    });
  }

  // Fills some columns of the prepared queries' rows. locate(columns, out) finds the keys of up to a block of them.
  template <class Locate>
  void estimate(int64_t queries, Range columns, Locate locate) const {
    // Short pieces keep the threads level, and long ones repay the wait for a first block that was not fetched ahead.
    const int64_t blocks = ceil_div(columns.size(), kScoreBlock);
    const int64_t pieces = std::min(blocks, std::max(4 * runtime_.threads, blocks / 32));
    runtime_.run(pieces, [&](int64_t worker, int64_t piece) {
      const Range mine = columns.piece(piece, pieces, kScoreBlock);
      const auto block_at = [&](int64_t first) { return mine.within({first, first + kScoreBlock}); };
      Key pair[2][kScoreBlock], *keys = pair[0], *next = pair[1];
      locate(block_at(mine.begin), keys);
      for (Range block = block_at(mine.begin); block.size(); block = block_at(block.end), std::swap(keys, next)) {
        locate(block_at(block.end), next);
        estimate_block(worker, queries, block, keys, {next, next + block_at(block.end).size(), in_.k.bytes()});
      }
    });
  }

  // Those of a member of the tile, from column `first` on.
  Estimates of(int64_t member, int64_t first) const {
    return {out_ + member * columns_ + first, norms_from(first), slopes_[0][member]};
  }

 private:
  void estimate_block(int64_t worker, int64_t queries, Range columns, const Key* keys, Ahead ahead) const {
    const Totals totals = {totals_[worker], true, true};
    kernels_.pack(in_.k.coding(), keys, columns.size(), blocks_[worker], norms_from(columns.begin));
    kernels_.score(view({0, queries}), blocks_[worker], columns.size(), ahead, totals);
    for (int64_t member = 0; member < queries; ++member)
      std::copy_n(totals.scores + member * kScoreBlock, columns.size(), out_ + member * columns_ + columns.begin);
  }

  KeyNorms norms_from(int64_t column) const { return {norms_[0] + column, norms_[1] + column}; }

  Heads view(Range members) const {
    const int64_t slot = members.begin * heads_;
    return {rows_[0] + slot * row_words_, terms_[0] + slot, factors_[0] + members.begin, members.size(), heads_,
            in_.k.size, row_words_};
  }

  int64_t prepare_floats() const {
    const int64_t heads = round_up(heads_, kMaxLanes);
    return 3 * heads * (round_up(in_.k.size, kMaxLanes) + heads);
  }

  Runtime& runtime_;
  const Estimating& kernels_;
  const Indexer& in_;
  float* const out_;
  const int64_t columns_, heads_, row_words_;
  const Slots<float> rows_;
  const Slots<Term> terms_;
  const Slots<Factors> factors_;
  const Slots<ErrorSlopes> slopes_;
  const Slots<float> norms_, spare_, totals_;
  const Blocks blocks_;
};

}  // namespace ic
