// Tensors as the Python side describes them, and their rows as the kernels want them.
#pragma once

#include <algorithm>

#include "kernels.h"
#include "runtime.h"

namespace ic {

constexpr int64_t byte_size(Dtype dtype) {
  constexpr int64_t kSizes[] = {4, 2, 2, 4, 8, 1, 1};
  return kSizes[int64_t(dtype)];
}

constexpr int64_t row_bytes(Dtype dtype, int64_t elements) {
  return dtype == Dtype::q8_0 ? elements / kQ8Block * kQ8BlockBytes : elements * byte_size(dtype);
}

// Mirrored by `describe` in backends/native.py. Strides count elements. An absent tensor has no data,
// and an absent axis has a size and a stride of 0.
struct Tensor {
  char* data;
  Dtype dtype;
  int64_t size[4];
  int64_t stride[4];

  int axes() const { return (size[0] > 0) + (size[1] > 0) + (size[2] > 0) + (size[3] > 0); }
  int64_t step(int axis) const { return stride[axis] * byte_size(dtype); }

  char* at(int64_t i, int64_t j = 0, int64_t k = 0) const {
    return data + (i * stride[0] + j * stride[1] + k * stride[2]) * byte_size(dtype);
  }

  int64_t integer(int64_t i, int64_t j, int64_t k = 0) const {
    return dtype == Dtype::i64 ? *(const int64_t*)at(i, j, k) : *(const int32_t*)at(i, j, k);
  }
};

struct Range {
  int64_t begin, end;

  int64_t size() const { return std::max<int64_t>(end - begin, 0); }
  Range within(Range other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }

  // One of `parts` pieces, each a multiple of `unit` long but for the last.
  Range piece(int64_t part, int64_t parts, int64_t unit) const {
    const int64_t length = round_up(ceil_div(size(), parts), unit);
    return within({begin + part * length, begin + (part + 1) * length});
  }
};

// The keys that each query may see. `starts` and `ends` are [B,T] or absent.
struct Visibility {
  Tensor starts, ends;

  Range of(int64_t batch, int64_t query, int64_t keys) const {
    const int64_t begin = starts.data ? std::clamp<int64_t>(starts.integer(batch, query), 0, keys) : 0;
    return {begin, ends.data ? std::clamp(ends.integer(batch, query), begin, keys) : keys};
  }
};

// The rows along a tensor's last axis, as whole words of an engine's operands: read in place where
// they already have that form, and otherwise copied to scratch.
struct Operands {
  const Engine& engine;
  const Tensor& tensor;
  int axis;      // the last one
  int64_t size;  // elements in a row
  int64_t words = ceil_div(size * byte_size(engine.operand), 4);
  bool in_place =
      tensor.dtype == engine.operand && tensor.stride[axis] == 1 && size * byte_size(engine.operand) % 4 == 0;
  int64_t stride = in_place ? tensor.step(axis - 1) : words * 4;  // bytes between the rows that `read` gives

  int64_t scratch_bytes(int64_t rows) const { return in_place ? 0 : rows * stride; }

  // `count` neighbouring rows from the one at `first`.
  const char* read(const char* first, int64_t count, char* scratch) const {
    if (in_place) return first;
    for (int64_t i = 0; i < count; ++i)
      engine.stage({first + i * tensor.step(axis - 1), tensor.size[axis], tensor.step(axis), tensor.dtype},
                   scratch + i * stride);
    return scratch;
  }
};

}  // namespace ic
