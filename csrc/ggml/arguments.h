// ggml's tensors, and what a mask shows, as the arguments of the C interface.
#pragma once

#include <indexcache.h>

#include <algorithm>

#include "sight.h"

namespace plug_in {

// `axes` are ggml's numbers for all but the last, outermost first.
inline indexcache_tensor describe(const Tensor* tensor, std::initializer_list<int> axes) {
  const indexcache_type type = tensor->type == kF32    ? INDEXCACHE_F32
                               : tensor->type == kF16  ? INDEXCACHE_F16
                               : tensor->type == kBf16 ? INDEXCACHE_BF16
                                                       : INDEXCACHE_Q8_0;
  indexcache_tensor described = {tensor->data, type, {}, {}};
  int place = 0;
  for (const int axis : axes) described.shape[place] = tensor->ne[axis], described.strides[place++] = tensor->nb[axis];
  described.shape[place] = tensor->ne[0];
  return described;
}

// One entry of the first axis.
inline indexcache_tensor entry(indexcache_tensor tensor, int64_t index) {
  tensor.data = (char*)tensor.data + index * tensor.strides[0];
  tensor.shape[0] = 1;
  return tensor;
}

inline indexcache_tensor per_query(const std::vector<int32_t>& values) {
  return indexcache_contiguous((void*)values.data(), INDEXCACHE_I32, 1, values.size(), 0, 0);
}

// One stream's keys [1, cells, G, D], as pages of one cell that the queries see through a block table.
inline indexcache_cache paged(indexcache_tensor keys, const Sight& sight) {
  std::swap(keys.shape[0], keys.shape[1]);
  keys.strides[0] = keys.strides[1];
  const int64_t lists = sight.table.size() / sight.width;
  return {keys, indexcache_contiguous((void*)sight.table.data(), INDEXCACHE_I32, lists, sight.width, 0, 0),
          per_query(sight.lists)};
}

inline void copy_seen(const Sight& sight, int64_t query, int32_t* out, int64_t width) {
  std::fill(std::copy_n(sight.cells(query), sight.ends[query], out), out + width, -1);
}

}  // namespace plug_in
