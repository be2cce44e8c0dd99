// Quantising a row for a cache, and the Hadamard transform that may go before it.
// The bits are those of cache/formats.py and backends/reference.py, whose steps these follow.
#pragma once

namespace ic::IC_ISA {

// NaN if any value is: as integers, a NaN's bits exceed all others.
inline float largest_magnitude(const float* values, int64_t count) {
  I largest = {};
  for (int64_t i = 0; i < count; i += kLanes) largest = max(largest, magnitude_bits(load<F>(values + i)));
  int32_t bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits = largest[lane] > bits ? largest[lane] : bits;
  return load<float>(&bits);
}

IC_INLINE float at_least(float value, float floor) { return value < floor ? floor : value; }

// To nearest even, for magnitudes below 2^22.
IC_INLINE I round_to_integers(F value) { return (I)(value + 0x1.8p23f) - (I)splat(0x1.8p23f); }

// The least power of two that is no smaller.
IC_INLINE std::uint8_t encode_ue8m0(float scale) {
  return __builtin_isfinite(scale) ? (load<std::uint32_t>(&scale) + 0x7fffff) >> 23 : 255;
}

// The codes are signed: every bit above the mantissa and the exponent is the sign.
template <int ExponentBits, int MantissaBits>
IC_INLINE I encode_minifloat(F value, float largest) {
  constexpr int32_t kMinExponent = 129 - (1 << (ExponentBits - 1));
  value = select(value == value, value, F{});
  const F magnitude = select((F)magnitude_bits(value) < largest, (F)magnitude_bits(value), splat(largest));
  const I exponent = max((I)magnitude >> 23, splat(kMinExponent));
  const I steps = round_to_integers(magnitude * (F)((254 + MantissaBits - exponent) << 23));
  const I sign = ((I)value >> 31) & -(1 << (ExponentBits + MantissaBits));
  return sign + steps + ((exponent - kMinExponent) << MantissaBits);
}

// Returns the group's scale.
inline float encode_e4m3(const float* values, int64_t count, bool ue8m0, char* codes) {
  float scale = at_least(largest_magnitude(values, count), 1e-4f) / 448;
  if (ue8m0 || !__builtin_isfinite(scale)) scale = widen_ue8m0(encode_ue8m0(scale));
  for (int64_t i = 0; i < count; i += kLanes)
    store_some(codes + i, narrow(encode_minifloat<4, 3>(load<F>(values + i) / scale, 448)), count - i);
  return scale;
}

inline float encode_int8(const float* values, int64_t count, char* codes) {
  const float largest = at_least(largest_magnitude(values, count), 0x1p-30f);
  const bool is_finite = __builtin_isfinite(largest);
  for (int64_t i = 0; i < count; i += kLanes) {
    const I steps = is_finite ? round_to_integers(load<F>(values + i) * (127 / largest)) : I{};
    store_some(codes + i, narrow(steps), count - i);
  }
  return is_finite ? largest / 127 : __builtin_nanf("");
}

// One group of 32.
inline std::uint8_t encode_mxfp4(const float* values, char* codes) {
  const std::uint8_t scale = encode_ue8m0(at_least(largest_magnitude(values, 32) / 6, 0x1p-126f));
  std::uint8_t nibbles[32];
  for (int i = 0; i < 32; i += kLanes)
    store(nibbles + i, narrow(encode_minifloat<2, 1>(load<F>(values + i) / widen_ue8m0(scale), 6) & 15));
  for (int i = 0; i < 16; ++i) codes[i] = nibbles[2 * i] | nibbles[2 * i + 1] << 4;
  return scale;
}

inline void encode_row(Format format, bool ue8m0, const float* values, int64_t size, char* data, char* scales) {
  constexpr int64_t kRope = 64;  // the last columns of an attention row, which stay in bf16
  const int64_t latent = size - kRope;
  switch (format) {
    case Format::fp8: return store(scales, encode_e4m3(values, size, ue8m0, data));
    case Format::int8: return store(scales, encode_int8(values, size, data));
    case Format::mxfp4:
      for (int64_t i = 0; i < size; i += 32) scales[i / 32] = encode_mxfp4(values + i, data + i / 2);
      return;
    case Format::fp8_mla:
      for (int64_t i = 0; i < latent; i += 128)
        store(data + latent + i / 32, encode_e4m3(values + i, 128, true, data + i));
      return narrow_row(values + latent, kRope, Dtype::bf16, data + latent + 16);
    case Format::fp8_v4:
      for (int64_t i = 0; i < latent; i += 64)
        scales[i / 64] = encode_ue8m0(encode_e4m3(values + i, 64, true, data + i));
      scales[latent / 64] = 0;
      return narrow_row(values + latent, kRope, Dtype::bf16, data + latent);
    default: return;  // gates.py keeps the other formats from here
  }
}

// The butterflies whose two ends lie in one vector.
template <int Half = 1>
IC_INLINE F butterflies_within(F value, int64_t size) {
  if constexpr (Half < kLanes) {
    if (Half >= size) return value;
    F other = value;
    IC_UNROLL for (int lane = 0; lane < kLanes; ++lane) other[lane] = value[lane ^ Half];
    return butterflies_within<2 * Half>(select((lane_numbers() & Half) == 0, value + other, other - value), size);
  }
  return value;
}

inline void hadamard_row(float* values, int64_t size, float factor) {
  for (int64_t i = 0; i < size; i += kLanes) store(values + i, butterflies_within(load<F>(values + i), size));
  for (int64_t half = kLanes; half < size; half *= 2)
    for (int64_t begin = 0; begin < size; begin += 2 * half)
      for (float* at = values + begin; at < values + begin + half; at += kLanes) {
        const F a = load<F>(at), b = load<F>(at + half);
        store(at, a + b), store(at + half, a - b);
      }
  for (int64_t i = 0; i < size; i += kLanes) store(values + i, load<F>(values + i) * factor);
}

}  // namespace ic::IC_ISA
