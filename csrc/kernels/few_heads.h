// Attention of a few heads over one segment of latent rows. There is so little arithmetic for each row that fetching it
// takes as long. So the rows are taken in short steps, with a running softmax: a step's values are still in cache
// from its logits, and each of its tiles fetches a row or two of the next step.
#pragma once

namespace ic::IC_ISA {

// Heads that fill only one vector leave `attend` with a load for every multiply-add.
template <class Operand>
constexpr int64_t kFewHeads = kLanes == 16 && Operand::kDtype == Dtype::f32 ? 16 : 8;

// Hands out the rows of the next step, to be fetched into L2.
class RowsAhead {
 public:
  // The core waits for each new page's address, but it can look up several at once. So every row is touched here.
  RowsAhead(Ahead ahead, const char* in_cache)
      : next_(ahead.next),
        end_(next_ + min(ahead.end - next_, kFewHeadsStep)),
        bytes_(ahead.bytes),
        in_cache_(in_cache) {
    for (const Key* key = next_; key < end_; ++key) fetch_line<2>(key->data), fetch_line<2>(key->scales);
  }

  IC_INLINE const char* take() { return next_ < end_ ? next_++->data : in_cache_; }

  // The lines of a row from byte `first` on.
  IC_INLINE void fetch_rest(const char* row, int64_t first) const {
    for (int64_t at = first; at < bytes_ + 63; at += 64) fetch_line<2>(row + min(at, bytes_ - 1));
  }

  IC_INLINE void fetch_all() {
    while (next_ < end_) fetch_rest(take(), 0);
  }

 private:
  const Key *next_, *const end_;
  const int64_t bytes_;
  const char* const in_cache_;  // stands in when no row is left
};

// Calls body(Constant<heads>, first head) for each tile.
template <class Body>
IC_INLINE void for_few_heads(int64_t heads, Body body) {
  if (heads <= kMaxLoneTile) return with_constant<kMaxLoneTile>(heads, [&](auto tile) { body(tile, 0); });
  for_each_head_tile(heads, [&](auto tile, int64_t first, int64_t) { body(tile, first); });
}

template <class Rows>
void attend_in_steps(const FewHeads& task, bool in_place, float* scratch, Partial out) {
  using Operand = typename Rows::Operand;
  constexpr int64_t kStep = kFewHeadsStep;
  const int64_t heads = task.heads, words = task.coding.size / Operand::kPerWord;
  F dots[kMaxFewHeads][kStepQuads] = {};
  float weights[kMaxFewHeads][kStep], sums[kMaxFewHeads][kMaxLanes] = {};
  // Starting from a finite number keeps a head whose logits are all -inf from becoming NaN.
  for (int64_t head = 0; head < kMaxLanes; ++head) out.max[head] = -__FLT_MAX__, out.sum[head] = 0;
  __builtin_memset(out.values, 0, heads * out.stride * 4);

  for (int64_t first = 0; first < task.count; first += kStep) {
    const int64_t count = min(kStep, task.count - first);
    const char* rows[kStep];
    for (int64_t i = 0; i < count; ++i) {
      rows[i] = in_place ? task.keys[first + i].data : (char*)(scratch + i * words);
      if (!in_place) decode_attention_row<Operand>(task.coding, task.keys[first + i], (char*)rows[i]);
    }
    for (int64_t i = count; i < kStep; ++i) rows[i] = rows[count - 1];
    const Ahead rest = {task.keys + first + count, task.keys + task.count, task.ahead.bytes};
    RowsAhead ahead(rest.next < rest.end ? rest : task.ahead, task.keys[first].data);

    for (int64_t i = 0; i < count; i += 4)
      for_few_heads(heads, [&](auto tile, int64_t head) {
        const char* const later = ahead.take();
        dots_tile<Rows, tile.value>(task.q + head * words, words, rows + i, &dots[head][i / 4],
                                    [&](int64_t at, auto bytes) { fetch_bytes<2, bytes.value>(later + at); });
        ahead.fetch_rest(later, task.coding.size * Rows::kBytes);
      });
    weigh_heads<Operand>(*dots, heads, count, task.scale, {out.values, *sums, out.max, out.stride}, *weights);

    constexpr int64_t kPace = 16;  // bytes of each later row that are fetched for each row that is added
    const Visit visit = {rows, nullptr, count, task.coding.dtype, out.stride, heads};
    for_each_strip<4>(out.stride, [&](auto vectors, int64_t column) {
      for_few_heads(heads, [&](auto tile, int64_t head) {
        const char *const one = ahead.take(), *const other = ahead.take();
        float* const values = out.values + head * out.stride + column;
        weighted_tile<Rows, tile.value, vectors.value>(visit, column, weights[head], values, [&](int64_t i) {
          fetch_line<2>(one + i * kPace), fetch_line<2>(other + i * kPace);
        });
        ahead.fetch_rest(one, count * kPace), ahead.fetch_rest(other, count * kPace);
      });
    });
    ahead.fetch_all();
  }
  for (int64_t head = 0; head < heads; ++head)
    for (int i = 0; i < kLanes; ++i) out.sum[head] += sums[head][i];
}

template <class Operand>
void attend_few_heads(const FewHeads& task, float* scratch, Partial out) {
  const auto is_stored_as = [&](Dtype dtype) {
    return task.coding.format == Format::plain && task.coding.dtype == dtype && task.ahead.bytes;
  };
  if constexpr (Operand::kDtype == Dtype::f32)
    if (is_stored_as(Dtype::bf16)) return attend_in_steps<Widened<Dtype::bf16>>(task, true, scratch, out);
  attend_in_steps<AsStored<Operand>>(task, is_stored_as(Operand::kDtype), scratch, out);
}

}  // namespace ic::IC_ISA
