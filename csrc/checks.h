// Checks the C interface's arguments, and turns them into those of the ops.
#pragma once

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <initializer_list>

#include "include/indexcache.h"
#include "ops.h"

namespace ic {

using Message = char[200];

// A size of 0 stands for any.
using Shape = std::initializer_list<int64_t>;
using Types = std::initializer_list<indexcache_type>;

constexpr Types kFloats = {INDEXCACHE_F32, INDEXCACHE_BF16, INDEXCACHE_F16};
constexpr Types kCacheTypes = {INDEXCACHE_F32, INDEXCACHE_BF16, INDEXCACHE_F16, INDEXCACHE_Q8_0};

constexpr Dtype dtype_of(int32_t type) { return type == INDEXCACHE_Q8_0 ? Dtype::q8_0 : Dtype(type); }

inline bool is_given(const indexcache_tensor& tensor) { return tensor.data || tensor.shape[0]; }

// Keeps the first fault. After one, every tensor comes back absent.
class Checks {
 public:
  explicit Checks(Message& message) : message_(message) { message[0] = 0; }

  bool passed() const { return !message_[0]; }

  __attribute__((format(printf, 3, 4))) bool require(bool condition, const char* format, ...) {
    if (!condition && passed()) {
      va_list values;
      va_start(values, format);
      std::vsnprintf(message_, sizeof message_, format, values);
      va_end(values);
    }
    return passed();
  }

  Tensor input(const char* name, const indexcache_tensor* given, Types types, Shape shape) {
    if (!require(given && given->data, "%s is null", name)) return {};
    if (!require(std::count(types.begin(), types.end(), given->type), "%s cannot have type %d", name, given->type))
      return {};
    Tensor tensor = {(char*)given->data, dtype_of(given->type), {}, {}};
    const int axes = shape.size();
    const int64_t unit = byte_size(tensor.dtype), alignment = std::max<int64_t>(unit, 2);
    require(std::uintptr_t(given->data) % alignment == 0, "%s is not aligned to its elements", name);
    for (int axis = 0; axis < 4; ++axis) {
      const long long size = given->shape[axis];
      require((axis < axes) == (size != 0), "%s must have %d axes, none of them empty", name, axes);
      if (axis >= axes) continue;
      const long long wanted = shape.begin()[axis], stride = axis + 1 < axes ? given->strides[axis] : unit;
      require(size > 0 && size <= INT32_MAX, "axis %d of %s has size %lld", axis, name, size);
      require(!wanted || size == wanted, "axis %d of %s must have size %lld, not %lld", axis, name, wanted, size);
      require(axis + 1 == axes || (stride >= 0 && stride % alignment == 0),
              "axis %d of %s has a stride of %lld bytes, which is negative or splits an element", axis, name, stride);
      tensor.size[axis] = size, tensor.stride[axis] = stride / unit;
    }
    require(tensor.dtype != Dtype::q8_0 || tensor.size[3] % kQ8Block == 0,
            "%s is Q8_0, so its rows must be whole blocks of 32", name);
    return passed() ? tensor : Tensor{};
  }

  Tensor optional(const char* name, const indexcache_tensor& given, Types types, Shape shape) {
    return is_given(given) ? input(name, &given, types, shape) : Tensor{};
  }

  Tensor output(const char* name, const indexcache_tensor* given, Types types, Shape shape) {
    const Tensor tensor = input(name, given, types, shape);
    int64_t elements = 1;
    for (int axis = tensor.axes() - 1; axis >= 0; --axis) {
      require(tensor.size[axis] == 1 || tensor.stride[axis] == elements, "%s must be contiguous", name);
      require(!__builtin_mul_overflow(elements, tensor.size[axis], &elements), "%s is too large", name);
    }
    return tensor;
  }

  // `queries` is any tensor that starts [B,T].
  Visibility visibility(const indexcache_range* range, const Tensor& queries) {
    if (!range) return {};
    return {optional("starts", range->starts, {INDEXCACHE_I32}, {queries.size[0], queries.size[1]}),
            optional("ends", range->ends, {INDEXCACHE_I32}, {queries.size[0], queries.size[1]})};
  }

  Keys keys(const indexcache_cache* cache, const Tensor& q) {
    if (!require(cache, "the cache is null")) return {};
    const int64_t by_request = is_given(cache->requests) ? 0 : q.size[0];
    const int64_t pages = is_given(cache->block_table) ? 0 : by_request;
    const Keys keys = {input("keys", &cache->keys, kCacheTypes, {pages, 0, 0, q.size[3]}),
                       optional("block_table", cache->block_table, {INDEXCACHE_I32}, {by_request, 0}),
                       optional("requests", cache->requests, {INDEXCACHE_I32}, {q.size[0], q.size[1]}),
                       Format::plain,
                       q.size[3],
                       0};
    require(q.size[2] % keys.groups() == 0, "q has %lld heads, which %lld groups of keys cannot share equally",
            (long long)q.size[2], (long long)keys.groups());
    require(keys.count() <= INT32_MAX, "a request has more than 2^31 - 1 keys");
    return keys;
  }

 private:
  Message& message_;
};

}  // namespace ic
