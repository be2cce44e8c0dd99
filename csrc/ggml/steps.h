// The work that replaces a sparse layer's nodes. No step writes dense scores or a dense mask: the picks and the lists
// of cells pass from one to the next through the buffers here.
#pragma once

#include <indexcache.h>

#include <memory>
#include <utility>
#include <vector>

#include "cell_order.h"
#include "layers.h"
#include "settings.h"
#include "sight.h"
#include "team.h"

namespace plug_in {

// A row of integers for each query, padded with -1.
struct Lists {
  std::vector<int32_t> values;
  int64_t rows = 0, width = 0;

  void resize(int64_t new_rows, int64_t new_width) { values.resize((rows = new_rows) * (width = new_width)); }
  int32_t* operator[](int64_t row) { return values.data() + row * width; }
};

class Steps {
 public:
  explicit Steps(Settings& settings);

  // Why a step has failed since the last call, or nothing.
  std::string take_fault() { return std::exchange(fault_, {}); }

  // In place of LIGHTNING_INDEXER: picks each query's best `k` columns. It reads no source if none sees more than that.
  void select(Team& team, const Layer& layer, const std::vector<Sight>& streams, int64_t k);

  // In place of TOP_K, for readers that the plug-in does not serve.
  void write_picks(Team& team, const Layer& layer);

  // In place of TOP_K_MASK: lists the cells that it would leave visible.
  void list_cells(Team& team, const Layer& layer);

  // In place of FLASH_ATTN_EXT. `window` is what each query sees of the layer's window, if it has one.
  void attend(Team& team, const Layer& layer, const std::vector<Sight>* window);

  // A dense layer does these inside its attention node. The first layer puts each query's cells in order, given the
  // rows of the cache that the batch writes. A Full one lists the best `k`. The last remembers the new cells.
  void order_cells(const Layer& first, const Layer& last, std::vector<int64_t> written);
  void select_pooled(Team& team, const Layer& layer, int64_t k);
  void remember_cells() { order_.finish(); }

 private:
  void select_run(Team& team, const Layer& layer, int64_t stream, int64_t first, int64_t count, int64_t k);
  void attend_with_window(Team& team, const Layer& layer, const std::vector<Sight>& window, indexcache_attention call);
  indexcache_context* on(Team& team);
  void check(indexcache_status status);

  Settings& settings_;
  const std::unique_ptr<indexcache_context, decltype(&indexcache_destroy)> kernels_;
  std::string fault_;
  Lists picks_, cells_;
  std::vector<float> window_out_, window_lse_, picked_lse_;

  // Only for a dense model.
  CellOrder order_;
  std::vector<Sight> streams_;
  std::vector<std::vector<bool>> is_ordered_;  // by stream and query
  std::vector<float> scores_;
};

}  // namespace plug_in
