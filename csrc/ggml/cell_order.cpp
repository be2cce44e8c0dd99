#include "cell_order.h"

#include <algorithm>
#include <string_view>

namespace plug_in {

void CellOrder::start(const Tensor* values, std::vector<int64_t> written) {
  values_ = values, written_ = std::move(written), ++batch_;
  cells_.resize(rows_of(values));
  const auto is_outside = [&](int64_t row) { return row < 0 || row >= rows_of(values); };
  if (std::any_of(written_.begin(), written_.end(), is_outside)) written_.clear();
  for (size_t token = 0; token < written_.size(); ++token) cells_[written_[token]] = {0, kNew + int32_t(token), batch_};
}

std::vector<bool> CellOrder::arrange(Sight& sight, int64_t first_row, int64_t first_token) {
  struct Progress {
    int64_t end = 0;
    bool is_in_order = true;
  };
  std::vector<Progress> lists(sight.table.size() / sight.width);
  std::vector<bool> is_known(sight.ends.size());
  const auto rank = [&](int32_t cell) -> int32_t& { return rank_of(first_row + cell); };
  const auto is_earlier = [&](int32_t a, int32_t b) { return rank(a) < rank(b); };
  // Equal tokens at the start of a sequence have equal values, and so one rank once they have moved.
  const auto are_twins = [&](const int32_t* pair) {
    return cells_[first_row + pair[0]].fingerprint == cells_[first_row + pair[1]].fingerprint;
  };

  // A query's cells are those of the last query on its list, and then some more.
  for (size_t query = 0; query < sight.ends.size(); ++query) {
    Progress& list = lists[sight.lists[query]];
    int32_t* const cells = sight.table.data() + sight.lists[query] * sight.width;
    const int64_t end = sight.ends[query];
    if (!std::is_sorted(cells + list.end, cells + end, is_earlier))
      std::stable_sort(cells + list.end, cells + end, is_earlier);
    for (; list.end < end; ++list.end) {
      const int32_t before = list.end ? rank(cells[list.end - 1]) : kUnknown;
      int32_t& own = rank(cells[list.end]);
      if (own >= kNew) own = list.is_in_order ? before + 1 : kUnknown;
      list.is_in_order &= own > before || (own != kUnknown && own == before && are_twins(cells + list.end - 1));
    }
    const size_t token = first_token + query;
    const bool ends_with_own = end && token < written_.size() && first_row + cells[end - 1] == written_[token];
    is_known[query] = list.is_in_order && ends_with_own;
  }
  return is_known;
}

void CellOrder::finish() {
  // Enough for the sequences that a server keeps outside the cache, at about 40 bytes a token.
  if (recent_.size() > std::max<size_t>(1 << 20, 4 * cells_.size())) earlier_ = std::move(recent_), recent_.clear();
  for (const int64_t row : written_) {
    Cell& cell = cells_[row];
    cell.fingerprint = fingerprint_of(row);
    if (cell.rank >= kNew) cell.rank = kUnknown;
    if (cell.rank == kUnknown) continue;
    int32_t& remembered = recent_.try_emplace(cell.fingerprint, cell.rank).first->second;
    remembered = std::min(remembered, cell.rank);
  }
}

int32_t& CellOrder::rank_of(int64_t row) {
  Cell& cell = cells_[row];
  if (cell.batch != batch_) {
    __builtin_prefetch(values_->data + (row + 16) * values_->nb[1]);
    const uint64_t fingerprint = fingerprint_of(row);
    cell = {fingerprint, fingerprint == cell.fingerprint ? cell.rank : recall(fingerprint), batch_};
  }
  return cell.rank;
}

int32_t CellOrder::recall(uint64_t fingerprint) const {
  for (const auto* ranks : {&recent_, &earlier_})
    if (const auto found = ranks->find(fingerprint); found != ranks->end()) return found->second;
  return kUnknown;
}

uint64_t CellOrder::fingerprint_of(int64_t row) const {
  return std::hash<std::string_view>()({values_->data + row * values_->nb[1], std::min<size_t>(values_->nb[1], 64)});
}

}  // namespace plug_in
