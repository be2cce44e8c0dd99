// The order of a sequence's tokens in a cache, whose cells lie anywhere and whose positions no graph shows.
//
// llama.cpp adds a sequence's tokens in order. So each new cell is given a rank, one above the highest that its query
// sees, and removing or shifting cells leaves the ranks in order. Copying and restoring move cells unseen. So a rank
// belongs to a fingerprint of the cell's values in the last layer, which depend on the whole context and which a shift
// does not rotate.
#pragma once

#include <unordered_map>
#include <vector>

#include "sight.h"

namespace plug_in {

class CellOrder {
 public:
  // Starts a batch. `values` is the last layer's whole cache, and `written` the row of it that each token will fill.
  void start(const Tensor* values, std::vector<int64_t> written);

  // Sorts one stream's lists, whose cells count from `first_row`, and whose queries count from `first_token`.
  // Returns, for each query, whether its cells are then known to be in order and to end with its own.
  std::vector<bool> arrange(Sight& sight, int64_t first_row, int64_t first_token);

  // Ends the batch, once its rows are filled.
  void finish();

 private:
  static constexpr int32_t kUnknown = -1, kNew = 1 << 30;  // until it has a rank, a new cell has kNew + its token

  struct Cell {
    uint64_t fingerprint = 0;
    int32_t rank = kUnknown;
    int64_t batch = -1;  // the last in which the rank was confirmed
  };

  int32_t& rank_of(int64_t row);
  int32_t recall(uint64_t fingerprint) const;
  uint64_t fingerprint_of(int64_t row) const;

  const Tensor* values_ = nullptr;
  int64_t batch_ = 0;
  std::vector<int64_t> written_;
  std::vector<Cell> cells_;
  std::unordered_map<uint64_t, int32_t> recent_, earlier_;  // ranks by fingerprint; the earlier are forgotten in turn
};

}  // namespace plug_in
