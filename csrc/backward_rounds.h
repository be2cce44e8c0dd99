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

class Rounds {
 public:
  // For `q` [B,T,H,D]. A slot lists up to `listed` rows, and has `terms` sets of heads of up to `columns`.
  Rounds(Runtime& runtime, const Method& method, const Tensor& q, int64_t listed, int64_t terms, int64_t columns)
      : runtime_(runtime),
        method_(method),
        queries_(q.size[1]),
        rows_(q.size[0] * q.size[1]),
        groups_(q.size[2] / method.heads),
        terms_(terms),
        head_stride_(method.row_bytes(columns)),
        round_(choose_round(listed)),
        owners_(choose_owners()),
        workers_(runtime.workers(std::max(round_, owners_) * groups_)),
        counts_(runtime.reserve<int64_t>(round_ * groups_, 1)),
        positions_(runtime.reserve<int32_t>(round_ * groups_, listed)),
        weights_(runtime.reserve<char>(round_ * groups_ * terms, method.grid_room(listed) * method.operand_bytes)),
        heads_(runtime.reserve<char>(round_ * groups_ * terms, method.heads * head_stride_)),
        scratch_(runtime.reserve<float>(workers_, std::max(kStretchWords, 2 * method.heads) * kValueTile)) {}

  int64_t workers() const { return workers_; }
  float* scratch(int64_t worker) const { return scratch_[worker]; }  // as the products want it

  HeadRows heads(const Slot& slot, int term, int64_t columns, char* panels = nullptr) const {
    return {slot.heads[term], panels, method_.heads, columns, head_stride_};
  }

  // Rounds the weights of `count` rows, from the slot's `first` on, into it.
  void keep(const float* weights, int64_t first, int64_t count, const Slot& slot, int term) const {
    char* out = slot.weights[term] + first * method_.pitch * method_.operand_bytes;
    method_.products.keep(weights, method_.grid(count), out);
  }

  // Some rows that a task owns: their places in a slot's list.
  struct Owned {
    int64_t worker;
    Reader reader;
    const Slot& slot;
    const int32_t* places;
    int64_t count;
  };

  // Adds weighted heads to those rows of `gradient`, fp32 [B,S,G,padded columns].
  void add(const Owned& owned, const Tensor& gradient, Weighted first, Weighted second = {}) const {
    float* rows[kOwnedAtOnce];
    char* origin = gradient.at(owned.reader.batch, 0, owned.reader.group);
    const int64_t step = gradient.step(1);
    for (int64_t i = 0; i < owned.count; ++i) rows[i] = (float*)(origin + owned.slot.positions[owned.places[i]] * step);
    method_.products.add_to_rows({rows, owned.places, owned.count, method_.pitch, first, second},
                                 scratch_[owned.worker]);
  }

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
  static constexpr int64_t kOwnedAtOnce = 384;
  static constexpr int kOwnerShift = 4;  // runs of 16 rows are dealt out in turn, which balances a causal mask

  // In queries.
  int64_t choose_round(int64_t listed) const {
    const int64_t term_bytes = listed * method_.pitch * method_.operand_bytes + method_.heads * head_stride_;
    const int64_t fitting = kRoundBytes / groups_ / (4 * listed + terms_ * term_bytes);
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
    int32_t places[kOwnedAtOnce];
    const int64_t listed = slot.count, mask = owners_ - 1;
    for (int64_t place = 0; place < listed;) {
      int64_t count = 0;
      for (; place < listed && count < kOwnedAtOnce; ++place) {
        places[count] = place;
        count += (slot.positions[place] >> kOwnerShift & mask) == owner;
      }
      if (count) update(Owned{worker, reader, slot, places, count});
    }
  }

  Runtime& runtime_;
  const Method& method_;
  const int64_t queries_, rows_, groups_, terms_, head_stride_, round_, owners_, workers_;
  const Slots<int64_t> counts_;
  const Slots<int32_t> positions_;
  const Slots<char> weights_, heads_;
  const Slots<float> scratch_;
};

}  // namespace ic
