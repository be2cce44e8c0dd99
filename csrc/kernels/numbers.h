// The narrow floating types, to and from fp32.
#pragma once

namespace ic::IC_ISA {

constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in a float's low bits

struct TwoVectors {
  F first, second;
};

IC_INLINE F widen_bf16(Halves halves) { return (F)(widen(halves) << 16); }

// Rounds to nearest even, and keeps NaN.
IC_INLINE Halves narrow_bf16(F value) {
  const U rounded = (U)value + 0x7fff + (((U)value >> 16) & 1);
  return __builtin_convertvector((U)select(value == value, (F)rounded, splat(__builtin_nanf(""))) >> 16, Halves);
}

IC_INLINE TwoVectors scaled_f16(Shorts bits, F factor) {
  const Halves low = load<Halves>(&bits), high = load<Halves>((const char*)&bits + sizeof(Halves));
  return {widen_f16(low) * factor, widen_f16(high) * factor};
}

// Moved into an fp16, an e4m3 reads as 1/256 of its value, subnormals included. Only its NaN carries
// into the exponent's top bit when 1 is added, and setting that bit makes it fp16's NaN.
IC_INLINE TwoVectors widen_e4m3(BytePairs codes, float scale) {
  const Shorts bits = widen(codes) << 7;
  return scaled_f16(bits ^ ((bits + 0x80) & 0x4000), splat(256 * scale));
}

// Two codes to a byte, the even one low. Moved into an fp16, an e2m1 reads as 2^-14 of its value.
IC_INLINE TwoVectors widen_e2m1(Bytes codes, float scale) {
  const U bytes = (U)widen(codes) & 0xff;
  const Shorts nibbles = (Shorts)(bytes | bytes << 12);
  const TwoVectors values = scaled_f16((nibbles & 7) << 9 | (nibbles & 8) << 12, splat(0x1p14f));
  return {values.first * scale, values.second * scale};
}

IC_INLINE float widen_ue8m0(std::uint8_t code) {
  const std::uint32_t bits = code == 0 ? 1 << 22 : code == 255 ? 0x7fc00000 : code << 23;
  return load<float>(&bits);
}

}  // namespace ic::IC_ISA
