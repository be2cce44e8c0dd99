// Turns one row of scores into one row of indices.
#pragma once

#include "ops.h"

namespace ic {

class Selector {
 public:
  // Scratch for `lists` rows of up to `keys` scores at a time.
  Selector(Runtime& runtime, const Selection& selection, int64_t keys, int64_t lists)
      : kernels_(runtime.kernels),
        selection_(selection),
        k_(std::min(selection.out.size[2], keys)),
        capacity_(std::min(keys, std::max<int64_t>(4 * k_, 8192))),
        sort_keys_(runtime.reserve<int32_t>(lists, capacity_ + kFilterStep + 4 * kMaxLanes)),
        positions_(runtime.reserve<int32_t>(lists, capacity_ + kFilterStep + 4 * kMaxLanes)),
        spare_(runtime.reserve<int32_t>(lists, selection.best_first ? 2 * k_ : 0)) {}

  // The best of `count` scores, with positions counted from the first of them.
  Shortlist find(int64_t list, const float* scores, int64_t count) const {
    Shortlist found = {sort_keys_[list], positions_[list], 0};
    kernels_.top(scores, count, k_, capacity_, found);
    return found;
  }

  // Adds finalists that all lie later in the row, `distance` from the origin of `best`.
  void absorb(Shortlist& best, Shortlist later, int64_t distance) const {
    if (best.count + later.count > capacity_) kernels_.keep_best(best, k_);
    for (int64_t i = 0; i < later.count; ++i) {
      best.sort_keys[best.count + i] = later.sort_keys[i];
      best.positions[best.count + i] = later.positions[i] + distance;
    }
    best.count += later.count;
  }

  // Writes output row `row` (of B*T) from finalists whose positions count from column `origin`.
  void write(int64_t list, Shortlist best, int64_t origin, int64_t row) const {
    kernels_.keep_best(best, k_);
    if (selection_.best_first) sort(best, {spare_[list], spare_[list] + k_, best.count});
    const int64_t width = selection_.out.size[2];
    const int32_t shift = origin + selection_.offset;
    int32_t* out = (int32_t*)selection_.out.data + row * width;
    for (int64_t i = 0; i < best.count; ++i) out[i] = best.positions[i] + shift;
    std::fill(out + best.count, out + width, -1);
  }

 private:
  // A stable radix sort, best first, so that ties stay in position order. Four passes end where they began.
  static void sort(Shortlist from, Shortlist to) {
    for (int shift = 0; shift < 32; shift += 8, std::swap(from, to)) {
      const auto digit = [=](int32_t sort_key) { return (std::uint32_t(sort_key) ^ 0x7fffffff) >> shift & 0xff; };
      int32_t next[257] = {};
      for (int64_t i = 0; i < from.count; ++i) ++next[digit(from.sort_keys[i]) + 1];
      for (int d = 1; d < 256; ++d) next[d] += next[d - 1];
      for (int64_t i = 0; i < from.count; ++i) {
        const int32_t place = next[digit(from.sort_keys[i])]++;
        to.sort_keys[place] = from.sort_keys[i];
        to.positions[place] = from.positions[i];
      }
    }
  }

  const Kernels& kernels_;
  const Selection& selection_;
  const int64_t k_, capacity_;
  const Slots<int32_t> sort_keys_, positions_, spare_;
};

}  // namespace ic
