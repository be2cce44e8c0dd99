// The exact int8 mode, as cache/int8.py defines it. Without integer dot products the codes are multiplied
// as fp32, which is exact too: every partial sum is an integer below 2^24.
#pragma once

namespace ic::IC_ISA {

// Rounds `values`, which have room for a whole last vector, to multiples of the scale that it returns.
IC_INLINE float quantise(float* values, int64_t count, float levels, float min_amax) {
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

template <class Codes>
constexpr std::uint32_t kCodeFlip = Codes::kBias * 0x01010101u;  // inverting these bits of a word adds the bias

// Stores a row that `quantise` has rounded as operands.
template <class Codes>
IC_INLINE void put_codes(const float* codes, int64_t size, char* out) {
  for (int64_t i = 0; i < size; i += kLanes) Codes::put(out, i, __builtin_convertvector(load<F>(codes + i), I));
}

// What a dot product with a query's row of operands starts from, to undo the keys' bias.
template <class Codes>
IC_INLINE int32_t start_for(const float* row, int64_t size) {
  int32_t sum = 0;
  for (int64_t i = 0; Codes::kBias && i < size; ++i) sum += ((const std::int8_t*)row)[i];
  return -Codes::kBias * sum;
}

template <bool kHasBias>
struct Integer {
#ifdef IC_NARROWEST_CODES
  using Codes = IC_NARROWEST_CODES;
  using Operand = Codes;
  static constexpr std::uint32_t kKeyFlip = kCodeFlip<Codes>;

  // The codes of a row as operands in `out`, by way of `wide`. Returns their scale.
  static IC_INLINE float encode(Row row, char* out, float* wide) {
    const float scale = widen_and_quantise(row, wide);
    put_codes<Codes>(wide, row.size, out);
    return scale;
  }

  static IC_INLINE const char* stored(const char* codes, int64_t size, char* out) {
    return Codes::from_int8(codes, size, out);
  }

  static IC_INLINE int32_t start_of(const float* row, int64_t size) { return start_for<Codes>(row, size); }
  static IC_INLINE I as_integers(I dot) { return dot; }

  // Only a bias makes a term negative.
  static IC_INLINE I add_term(I sum, I term, I weight) { return Codes::add_small_product<kHasBias>(term, weight, sum); }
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

  static IC_INLINE I as_integers(F dot) { return __builtin_convertvector(dot, I); }
  static IC_INLINE I add_term(I sum, I term, I weight) { return sum + term * weight; }
#endif

  static IC_INLINE float widen_and_quantise(Row row, float* out) {
    Fp32::stage(row, (char*)out);
    return quantise(out, row.size, 127, 0x1p-30f);
  }

  // The bits that a dot product of `size` codes has beyond 15.
  static IC_INLINE int dropped_bits(int64_t size) { return 63 - __builtin_clzll(size * 127 * 128 >> 14 | 1); }

  static void prepare(const Query& query, float* scratch, const Heads& out) {
    const int64_t count = query.weights.size, padded = round_up(count, kMaxLanes);
    float *weights = scratch, *bias = weights + padded;
    float *lifts = bias + padded, *wide = lifts + padded;  // a lift is weight * relu(bias)
    Fp32::stage(query.weights, (char*)weights);
    if (kHasBias) Fp32::stage(query.bias, (char*)bias);
    Row head = query.first_head;
    for (int64_t h = 0; h < count; ++h, head.data += query.head_step) {
      const int64_t slot = slot_of(out, query, h);
      float* row = out.rows + slot * out.padded;
      const float scale = encode(head, (char*)row, wide);
      out.terms[slot] = {0, kHasBias ? bias_steps(bias[h], scale) : 0, 0, start_of(row, out.head_dim)};
      if (kHasBias) lifts[h] = __builtin_isfinite(bias[h]) ? weights[h] * (bias[h] > 0 ? bias[h] : 0) : bias[h];
      weights[h] *= scale;
    }
    const float levels = min(32767, 65535 / count);
    *out.factors = {quantise(weights, count, levels, 0x1p-60f) * float(1 << dropped_bits(out.head_dim)), -0.f};
    for (int64_t h = 0; h < count; ++h) out.terms[slot_of(out, query, h)].weight_code = int32_t(weights[h]);
    if (!kHasBias) return;
    const float unit = quantise(lifts, count, 32767, 0x1p-60f);
    float codes = 0;
    for (int64_t h = 0; h < count; ++h) codes += lifts[h];
    out.factors->offset = codes * unit;
  }

  static IC_INLINE float bias_steps(float bias, float scale) {
    const float steps = bias / scale;
    return steps > 0x1p100f ? 0x1p100f : steps < -0x1p100f ? -0x1p100f : steps == steps ? steps : 0;
  }

  static IC_INLINE Decoded decode(Coding coding, Key key, char* out, float* wide) {
    if (coding.format == Format::int8) return {stored(key.data, coding.size, out), load<float>(key.scales)};
    return {out, encode({key.data, coding.size, coding.stride, coding.dtype}, out, wide)};
  }

  const I shift;
  const F max_dot;
  F per_step[kTileVectors];  // each key's dot-product units in one step of a bias

  Integer(const Heads& heads, const float* key_scales)
      : shift(splat(dropped_bits(heads.head_dim))), max_dot(splat(float(heads.head_dim * 127 * 128))), per_step() {
    for (int v = 0; kHasBias && v < kTileVectors; ++v)
      per_step[v] = 1 / max(load<F>(key_scales + v * kLanes), splat(0x1p-37f));
  }

  IC_INLINE typename Operand::Sum start(const Term& term) const { return (typename Operand::Sum)splat(term.start); }

  IC_INLINE F add(F sum, typename Operand::Sum dot, const Term& term, int vector) const {
    const I bias = kHasBias ? bias_codes(term.bias * per_step[vector]) : I{};
    const I active = max(as_integers(dot) + bias, I{}) - max(bias, I{});
    return (F)add_term((I)sum, active >> shift, splat(term.weight_code));
  }

  // Clamped, and rounded to nearest even. Adding 2^23 does that below 2^23, and every larger float is an integer.
  IC_INLINE I bias_codes(F bias) const {
    const F size = (F)((U)bias & 0x7fffffff), clamped = select(size < max_dot, size, max_dot);
    const F rounded = select(clamped < 0x1p23f, clamped + 0x1p23f - 0x1p23f, clamped);
    return __builtin_convertvector((F)((U)rounded | ((U)bias & 0x80000000)), I);
  }

  IC_INLINE F total(F sum, F key_scales, float query_scale) const {
    return __builtin_convertvector((I)sum, F) * query_scale * key_scales;
  }
};

}  // namespace ic::IC_ISA
