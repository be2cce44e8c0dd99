// Feeding the products of backward_kernels.h: a query's heads, and a stretch of the rows that it lists.
// Keys and values are plain tensors [B,S,G,D], and lists are [B,T,G,K].
#pragma once

#include <numeric>

#include "backward_kernels.h"
#include "tensor.h"

namespace ic {

// One group of one query's heads.
struct Reader {
  int64_t batch, query, group;
};

// How a call's products are done. It never depends on the batch or the threads.
struct Method {
  const Products& products;
  const int64_t heads;  // of a group
  const int64_t pitch = round_up(heads, products.pitch_unit);
  const int64_t period = std::lcm(pitch, kMaxLanes);
  const int64_t operand_bytes = byte_size(products.operand);
  const int64_t stretch = kStretchWords * 4 / operand_bytes;

  // `heads_are_bf16` is of all the tensors that give heads. The first `v_dim` columns of the values are used.
  static Method choose(const Kernels& kernels, int64_t heads, bool heads_are_bf16, const Tensor& keys,
                       const Tensor& values, int64_t v_dim) {
    const BackwardKernels& all = *kernels.backward;
    const bool rows_are_bf16 = keys.dtype == Dtype::bf16 && values.dtype == Dtype::bf16;
    const bool rows_are_whole_vectors =
        keys.stride[3] == 1 && values.stride[3] == 1 && keys.size[3] % kMaxLanes == 0 && v_dim % kMaxLanes == 0;
    if (heads_are_bf16 && rows_are_bf16 && all.bf16 && heads >= 8) return {*all.bf16, heads};
    if (heads > 12) return {*all.fp32, heads};
    return {rows_are_bf16 && rows_are_whole_vectors ? *all.few_heads_and_bf16_rows : *all.few_heads, heads};
  }

  // Without values.
  static Method choose(const Kernels& kernels, int64_t heads, const Tensor& q, const Tensor& keys) {
    return choose(kernels, heads, q.dtype == Dtype::bf16, keys, keys, keys.size[3]);
  }

  Grid grid(int64_t rows) const { return {rows, heads, pitch, period}; }
  int64_t grid_room(int64_t rows) const { return rows * pitch + period + 2 * kMaxLanes; }
  int64_t row_bytes(int64_t columns) const { return round_up(columns, kStrip) * operand_bytes; }
  int64_t panel_bytes(int64_t columns) const { return pitch * row_bytes(columns); }
  int64_t scratch_floats() const { return std::max(kStretchWords, 2 * heads) * kValueTile; }  // for the products

  // Rounds a grid to operands, as the rows from `first` on of `out`.
  void keep(const float* weights, Grid grid, int64_t first, char* out) const {
    products.keep(weights, grid, out + first * pitch * operand_bytes);
  }

  // Copies a row as operands, padded with zero to `bytes`.
  void stage(Row row, int64_t bytes, char* out) const {
    products.stage(row, out);
    std::fill(out + row.size * operand_bytes, out + bytes, 0);
  }

  // Fills `out` with a reader's heads of `tensor` [B,T,H,D].
  void load(const Tensor& tensor, Reader reader, const HeadRows& out) const {
    for (int64_t head = 0; head < heads; ++head) {
      const char* data = tensor.at(reader.batch, reader.query, reader.group * heads + head);
      stage({data, out.columns, tensor.step(3), tensor.dtype}, out.stride, out.rows + head * out.stride);
    }
    products.prepare(out);
  }

  // Turns a number for each head into a grid's constants.
  void repeat(float* constants) const {
    std::fill(constants + heads, constants + pitch, 0.f);
    for (int64_t i = pitch; i < period; ++i) constants[i] = constants[i - pitch];
  }
};

// The first `columns` of the keys or the values: read in place where they are operands, and otherwise copied.
class ListedRows {
 public:
  // Rows may be read to a multiple of `column_unit`, and as far as the products read them.
  ListedRows(Runtime& runtime, int64_t workers, const Method& method, const Tensor& tensor, int64_t columns,
             int64_t column_unit = 1)
      : method_(method),
        tensor_(tensor),
        columns_(columns),
        in_place_(tensor.dtype == method.products.rows && tensor.stride[3] == 1 &&
                  columns % std::max(column_unit, method.products.column_unit) == 0),
        staged_(runtime.reserve<char>(workers, in_place_ ? 0 : method.stretch * method.row_bytes(columns))) {}

  // Points `out` at the rows at `positions`, a stretch at most.
  void find(int64_t worker, Reader reader, const int32_t* positions, int64_t count, const char** out) const {
    const char* first = tensor_.at(reader.batch, 0, reader.group);
    const int64_t step = tensor_.step(1), bytes = method_.row_bytes(columns_);
    for (int64_t i = 0; i < count; ++i) out[i] = first + positions[i] * step;
    if (in_place_) return;
    const int64_t run_bytes = tensor_.stride[3] == 1 ? columns_ * tensor_.step(3) : 0;
    for (int64_t i = 0; i < count; ++i) {
      const char* later = out[std::min(i + 8, count - 1)];
      for (int64_t at = 0; at < run_bytes; at += 64) __builtin_prefetch(later + at);
      char* copy = staged_[worker] + i * bytes;
      method_.stage({out[i], columns_, tensor_.step(3), tensor_.dtype}, bytes, copy);
      out[i] = copy;
    }
  }

 private:
  const Method& method_;
  const Tensor& tensor_;
  const int64_t columns_;
  const bool in_place_;
  const Slots<char> staged_;
};

// Calls visit(place, position) for each entry of a reader's list that names one of `keys` rows.
template <class Visit>
void for_each_listed(const Tensor& indices, Reader reader, int64_t keys, Visit visit) {
  const char* index = indices.at(reader.batch, reader.query, reader.group);
  const int64_t step = indices.step(3), listed = indices.size[3];
  const bool is_wide = indices.dtype == Dtype::i64;
  for (int64_t place = 0; place < listed; ++place, index += step) {
    const int64_t position = is_wide ? *(const int64_t*)index : *(const int32_t*)index;
    if (position >= 0 && position < keys) visit(place, int32_t(position));
  }
}

}  // namespace ic
