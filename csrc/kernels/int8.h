// The exact int8 mode, as cache/int8.py defines it. Without int8 instructions the codes are multiplied
// as fp32, which is exact too: every partial sum is an integer below 2^24.
#pragma once

namespace ic::IC_ISA {

// Rounds `values`, which have room for a whole last vector, to multiples of the scale that it returns.
IC_INLINE float quantise(float* values, int64_t count, float levels, float min_amax) {
  constexpr float kRounder = 0x1.8p23f;
  for (int64_t i = count; i % kLanes; ++i) values[i] = 0;
  I magnitudes = (I)splat(min_amax);  // as integers they order as the floats do, and NaN is the greatest
  for (int64_t i = 0; i < count; i += kLanes) magnitudes = max(magnitudes, load<I>(values + i) & 0x7fffffff);
  int32_t bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits = magnitudes[lane] > bits ? magnitudes[lane] : bits;
  if (bits >= 0x7f800000) {
    for (int64_t i = 0; i < count; ++i) values[i] = 0;
    return __builtin_nanf("");
  }
  const float amax = load<float>(&bits), factor = levels / amax;
  for (int64_t i = 0; i < count; i += kLanes) store(values + i, load<F>(values + i) * factor + kRounder - kRounder);
  return amax / levels;
}

struct Integer {
#ifdef IC_INT8_DOT
  using Operand = Int8;
  static constexpr std::uint32_t kKeyFlip = kKeyBias * 0x01010101u;

  // The codes of a row as operands in `out`, by way of `wide`. Returns their scale.
  static IC_INLINE float encode(Row row, char* out, float* wide) {
    const float scale = widen_and_quantise(row, wide);
    for (int64_t i = 0; i < row.size; i += kLanes)
      store(out + i, narrow(__builtin_convertvector(load<F>(wide + i), I)));
    return scale;
  }

  static IC_INLINE const char* stored(const char* codes, int64_t, char*) { return codes; }

  static IC_INLINE int32_t start_of(const float* row, int64_t size) {
    int32_t sum = 0;
    for (int64_t i = 0; i < size; ++i) sum += ((const std::int8_t*)row)[i];
    return -kKeyBias * sum;
  }

  IC_INLINE F add(F sum, I dot, const float* weight) const {
    return (F)add_product(max(dot, I{}) >> shift, splat(load<int32_t>(weight)), (I)sum);
  }
#else
  using Operand = Fp32;
  static constexpr std::uint32_t kKeyFlip = 0;

  static IC_INLINE float encode(Row row, char* out, float*) { return widen_and_quantise(row, (float*)out); }

  static IC_INLINE const char* stored(const char* codes, int64_t size, char* out) {
    for (int64_t i = 0; i < size; i += kLanes)
      store(out + i * 4, __builtin_convertvector(widen(load_some<Bytes>(codes + i, size - i)), F));
    return out;
  }

  static IC_INLINE int32_t start_of(const float*, int64_t) { return 0; }

  IC_INLINE F add(F sum, F dot, const float* weight) const {
    return (F)((I)sum + (max(__builtin_convertvector(dot, I), I{}) >> shift) * load<int32_t>(weight));
  }
#endif

  static IC_INLINE float widen_and_quantise(Row row, float* out) {
    Fp32::stage(row, (char*)out);
    return quantise(out, row.size, 127, 0x1p-30f);
  }

  // The bits that a dot product of `size` codes has beyond 15.
  static IC_INLINE int dropped_bits(int64_t size) { return 63 - __builtin_clzll(size * 127 * 128 >> 14 | 1); }

  static void prepare(Row head, int64_t step, Row weights, float* scratch, Heads& out) {
    Fp32::stage(weights, (char*)out.weights);
    for (int64_t h = 0; h < out.count; ++h, head.data += step) {
      float* row = out.rows + h * out.padded;
      out.weights[h] *= encode(head, (char*)row, scratch);
      out.starts[h] = start_of(row, out.size);
    }
    const float levels = min(32767, 65535 / out.count);
    out.scale = quantise(out.weights, out.count, levels, 0x1p-60f) * float(1 << dropped_bits(out.size));
    for (int64_t h = 0; h < out.count; ++h) store(out.weights + h, int32_t(out.weights[h]));
  }

  static IC_INLINE Decoded decode(Coding coding, Key key, char* out, float* wide) {
    if (coding.format == Format::int8) return {stored(key.data, coding.size, out), load<float>(key.scales)};
    return {out, encode({key.data, coding.size, coding.stride, coding.dtype}, out, wide)};
  }

  const I shift;

  explicit Integer(const Heads& query) : shift(splat(dropped_bits(query.size))) {}
  IC_INLINE Operand::Sum start(const Heads& query, int64_t head) const {
    return (Operand::Sum)splat(query.starts[head]);
  }
  IC_INLINE F total(F sum) const { return __builtin_convertvector((I)sum, F); }
};

}  // namespace ic::IC_ISA
