// Norms and RoPE on a row of fp32. A bf16 row is rounded wherever transformers' separate ops would round it.
#pragma once

namespace ic::IC_ISA {

template <class Term>
IC_INLINE float row_mean(const float* values, int64_t size, Term term) {
  F sums[2] = {};
  for (int64_t i = 0; i < size; i += 2 * kLanes)
    IC_UNROLL for (int v = 0; v < 2; ++v) {
      const I is_inside = lane_numbers() < int32_t(size - i - v * kLanes);
      sums[v] += select(is_inside, term(load<F>(values + i + v * kLanes)), F{});
    }
  return sum_of_lanes(sums[0] + sums[1]) / size;
}

inline void normalize(float* values, Norm norm, Dtype dtype) {
  const float mean = norm.bias ? row_mean(values, norm.size, [](F value) { return value; }) : 0;
  const float variance = row_mean(values, norm.size, [&](F value) { return (value - mean) * (value - mean); });
  const float factor = 1 / __builtin_sqrtf(variance + norm.eps);
  for (int64_t i = 0; i < norm.size; i += kLanes) {
    const F unit = (load<F>(values + i) - mean) * factor, weight = load<F>(norm.weight + i);
    const F result = norm.bias ? unit * weight + load<F>(norm.bias + i) : rounded(unit, dtype) * weight;
    store_some(values + i, rounded(result, dtype), (norm.size - i) * 4);
  }
}

inline void rotate(float* values, Rotation rotation, Dtype dtype, float* spare) {
  const int64_t pairs = rotation.pairs;
  float* row = values + rotation.start;
  if (rotation.interleaved) {
    for (int64_t i = 0; i < pairs; ++i) spare[i] = row[2 * i], spare[pairs + i] = row[2 * i + 1];
    __builtin_memcpy(row, spare, 2 * pairs * 4);
  }
  for (int64_t i = 0; i < pairs; i += kLanes) {
    const int64_t bytes = (pairs - i) * 4;
    const F first = load_some<F>(row + i, bytes), second = load_some<F>(row + pairs + i, bytes);
    const F cos = load<F>(rotation.cos + i), sin = load<F>(rotation.sin + i);
    store_some(row + i, rounded(first * cos, dtype) - rounded(second * sin, dtype), bytes);
    store_some(row + pairs + i, rounded(second * cos, dtype) + rounded(first * sin, dtype), bytes);
  }
}

}  // namespace ic::IC_ISA
