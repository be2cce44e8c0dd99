#include "sight.h"

#include <algorithm>

namespace plug_in {
namespace {

// Under a sliding window no query extends an earlier one's list, so the search must be bounded.
constexpr int64_t kListsTried = 64;

struct List {
  std::vector<int32_t> cells;
  const uint16_t* row;  // of the last query that sees all of them
};

// Adds the cells that `row` sees beyond the list's. It fails if the row hides one of those, or is not a plain mask.
bool extend(List& list, const uint16_t* row, int64_t columns) {
  constexpr int64_t kRun = 128;  // a sequence's neighbouring rows differ in one cell, so most runs are equal
  const size_t size = list.cells.size();
  for (int64_t first = 0; first < columns; first += kRun) {
    const int64_t last = std::min(first + kRun, columns);
    if (std::equal(row + first, row + last, list.row + first)) continue;
    for (int64_t cell = first; cell < last; ++cell) {
      if (row[cell] == list.row[cell]) continue;
      if (row[cell] != 0) return list.cells.resize(size), false;
      list.cells.push_back(cell);
    }
  }
  list.row = row;
  return true;
}

}  // namespace

std::vector<Sight> read_mask(const Tensor* mask) {
  const int64_t columns = mask->ne[0], queries = mask->ne[1];
  const std::vector<uint16_t> blind(columns, kHidden);
  std::vector<Sight> streams(mask->ne[3]);
  for (int64_t stream = 0; stream < mask->ne[3]; ++stream) {
    Sight& sight = streams[stream];
    std::vector<List> lists;
    for (int64_t query = 0; query < queries; ++query) {
      const uint16_t* const row = row_of<uint16_t>(mask, stream * queries + query);
      int64_t list = lists.size() - 1;
      const int64_t oldest = std::max<int64_t>(list - kListsTried, 0);
      while (list >= oldest && !extend(lists[list], row, columns)) --list;
      if (list < oldest) {
        list = lists.size();
        if (!extend(lists.emplace_back(List{{}, blind.data()}), row, columns)) return {};
      }
      sight.lists.push_back(list);
      sight.ends.push_back(lists[list].cells.size());
    }

    sight.width = std::max(1, *std::max_element(sight.ends.begin(), sight.ends.end()));
    sight.table.assign(lists.size() * sight.width, -1);
    for (size_t i = 0; i < lists.size(); ++i)
      std::copy(lists[i].cells.begin(), lists[i].cells.end(), sight.table.begin() + i * sight.width);
  }
  return streams;
}

}  // namespace plug_in
