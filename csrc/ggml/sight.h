// What each query sees, read from a mask. Several sequences may share a cache, and freed cells are used again, so a
// query's cells lie anywhere. The kernels take them as a block table with one key to a page.
#pragma once

#include <vector>

#include "abi.h"

namespace plug_in {

// One stream's queries. Each sees the start of a list of cells, which those of one sequence have in common.
struct Sight {
  std::vector<int32_t> table;  // [lists, width], padded with -1
  std::vector<int32_t> lists, ends;  // of each query
  int64_t width;

  const int32_t* cells(int64_t query) const { return table.data() + lists[query] * width; }
};

// One for each stream of `mask` [cells, T, 1, streams]. There are none if it holds anything but 0 and -inf.
std::vector<Sight> read_mask(const Tensor* mask);

}  // namespace plug_in
