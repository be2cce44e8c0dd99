// The schedule of both backward passes. Many queries add to one row's gradient, and the order of those additions must
// not depend on the threads. So queries are taken in rounds of two phases:
//
//   1. A task is a reader: one group of one query. It finishes its heads' gradients, and leaves in its slot the
//      positions of its rows and the weights with which they take its heads.
//   2. A task owns some of the rows, and goes through the slots in order.
//
// Each row thus gets its terms in the order of the queries and of their lists, however rounds and rows are divided.
#pragma once

#include "listed_rows.h"

namespace ic {

// What a reader leaves for the second phase. Attention has two terms: its queries, and its outputs' gradients.
struct Slot {
  int64_t& count;
  int32_t* positions;
  char *weights[2], *heads[2];
};

// What a slot has room for.
struct SlotSize {
  int64_t listed, terms;
  int64_t weight_bytes, head_bytes;  // of each term

  // For the products, with heads of up to `columns`.
  static SlotSize of(const Method& method, int64_t listed, int64_t terms, int64_t columns) {
    return {listed, terms, method.grid_room(listed) * method.operand_bytes, method.heads * method.row_bytes(columns)};
  }
};

// Some of the rows that a task owns, of one slot.
struct Owned {
  static constexpr int64_t kMax = 1152;

  int64_t worker;
  Reader reader;
  const Slot& slot;
  const int32_t* places;  // in the slot's list
  int64_t count;

  // Points `out` at them in a gradient [B,S,G,padded columns].
  void find(const Tensor& gradient, float** out) const {
    char* first = gradient.at(reader.batch, 0, reader.group);
    const int64_t step = gradient.step(1);
    for (int64_t i = 0; i < count; ++i) out[i] = (float*)(first + slot.positions[places[i]] * step);
  }

  // Adds weighted heads to them.
  void add(const Method& method, const Tensor& gradient, float* scratch, Weighted first, Weighted second = {}) const {
    float* rows[kMax];
    find(gradient, rows);
    const int64_t most = 2 * method.stretch;  // so that the weights stay in cache from one strip to the next
    for (int64_t i = 0; i < count; i += most)
      method.products.add_to_rows({rows + i, places + i, std::min(most, count - i), method.pitch, first, second},
                                  scratch);
  }
};

class Rounds {
 public:
  // `readers` says how many there are along each axis.
  Rounds(Runtime& runtime, Reader readers, SlotSize size)
      : runtime_(runtime),
        queries_(readers.query),
        rows_(readers.batch * readers.query),
        groups_(readers.group),
        terms_(size.terms),
        round_(choose_round(size)),
        owners_(choose_owners()),
        counts_(runtime.reserve<int64_t>(round_ * groups_, 1)),
        positions_(runtime.reserve<int32_t>(round_ * groups_, size.listed)),
        weights_(runtime.reserve<char>(round_ * groups_ * terms_, size.weight_bytes)),
        heads_(runtime.reserve<char>(round_ * groups_ * terms_, size.head_bytes)) {}

  int64_t workers() const { return runtime_.workers(std::max(round_, owners_) * groups_); }

  // Calls read(worker, reader, slot) in the first phase, and update(owned) in the second.
  template <class Read, class Update>
  void run(Read read, Update update) const {
    for (int64_t first = 0; first < rows_; first += round_) {
      const int64_t readers = std::min(round_, rows_ - first) * groups_;
      runtime_.run(readers, [&](int64_t worker, int64_t task) {
        const int64_t rows = readers / groups_, number = task % rows * groups_ + task / rows;  // a group at a time
        read(worker, reader(first, number), slot(number));
      });
      runtime_.run(groups_ * owners_, [&](int64_t worker, int64_t task) {
        for (int64_t number = task / owners_; number < readers; number += groups_)
          update_owned(worker, task % owners_, reader(first, number), slot(number), update);
      });
    }
  }

 private:
  static constexpr int64_t kRoundBytes = 8 << 20;  // of slots, unless the threads need more readers than that holds
  static constexpr int kOwnerShift = 4;  // runs of 16 rows are dealt out in turn, which balances a causal mask

  // In queries.
  int64_t choose_round(SlotSize size) const {
    const int64_t fitting = kRoundBytes / groups_ / (4 * size.listed + terms_ * (size.weight_bytes + size.head_bytes));
    return std::min(rows_, round_up(std::max(fitting, ceil_div(2 * runtime_.threads, groups_)), runtime_.threads));
  }

  // Of each group's rows: a power of two, which gives the threads equal shares or several tasks each.
  int64_t choose_owners() const {
    int64_t owners = 1;
    while (owners * groups_ % runtime_.threads && owners * groups_ < 3 * runtime_.threads) owners *= 2;
    return owners;
  }

  Reader reader(int64_t first_row, int64_t number) const {
    const int64_t row = first_row + number / groups_;
    return {row / queries_, row % queries_, number % groups_};
  }

  Slot slot(int64_t number) const {
    const int64_t first = number * terms_, last = first + terms_ - 1;
    return {*counts_[number], positions_[number], {weights_[first], weights_[last]}, {heads_[first], heads_[last]}};
  }

  template <class Update>
  void update_owned(int64_t worker, int64_t owner, Reader reader, const Slot& slot, Update update) const {
    int32_t places[Owned::kMax];
    const int64_t listed = slot.count, mask = owners_ - 1;
    for (int64_t place = 0; place < listed;) {
      int64_t count = 0;
      for (; place < listed && count < Owned::kMax; ++place) {
        places[count] = place;
        count += (slot.positions[place] >> kOwnerShift & mask) == owner;
      }
      if (count) update(Owned{worker, reader, slot, places, count});
    }
  }

  Runtime& runtime_;
  const int64_t queries_, rows_, groups_, terms_, round_, owners_;
  const Slots<int64_t> counts_;
  const Slots<int32_t> positions_;
  const Slots<char> weights_, heads_;
};

}  // namespace ic
