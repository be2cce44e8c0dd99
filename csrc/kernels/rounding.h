// Storing fp32 values in each floating type, rounded to nearest even.
#pragma once

namespace ic::IC_ISA {

IC_INLINE I magnitude_bits(F value) { return (I)value & 0x7fffffff; }

// Adding 0.5 leaves a subnormal's steps in the low bits. A normal number has its exponent's bias changed.
IC_INLINE Halves narrow_f16(F value) {
  const I bits = magnitude_bits(value);
  const I subnormal = (I)((F)bits + .5f) - 0x3f000000;
  const I normal = (I)(((U)bits - ((127 - 15) << 23) + 0xfff + ((U)bits >> 13 & 1)) >> 13);
  const I special = bits > 0x7f800000 ? splat(0x7e00) : splat(0x7c00);
  const I code = bits >= (I)splat(0x1p16f) ? special : bits < (I)splat(0x1p-14f) ? subnormal : normal;
  return __builtin_convertvector((U)code | ((U)value >> 16 & 0x8000), Halves);
}

// As it would be after a trip through fp32 or bf16.
IC_INLINE F rounded(F value, Dtype dtype) {
  if (dtype == Dtype::f32) return value;
  const U nearest = ((U)value + 0x7fff + ((U)value >> 16 & 1)) & 0xffff0000;
  return select(value == value, (F)nearest, value);
}

// Calls body(put), where put(row, column, value, count) stores the first `count` lanes, or all of them.
template <class Body>
IC_INLINE void with_writer(Dtype dtype, Body body) {
  const auto writer = [](auto narrow) {
    return [narrow](char* row, int64_t column, F value, int64_t count) {
      constexpr int64_t kBytes = sizeof(narrow(value)) / kLanes;
      store_some(row + column * kBytes, narrow(value), count * kBytes);
    };
  };
  if (dtype == Dtype::bf16) return body(writer([](F value) { return narrow_bf16(value); }));
  if (dtype == Dtype::f16) return body(writer([](F value) { return narrow_f16(value); }));
  body(writer([](F value) { return value; }));
}

inline void narrow_row(const float* values, int64_t count, Dtype dtype, char* out) {
  with_writer(dtype, [&](auto put) {
    for (int64_t i = 0; i < count; i += kLanes) put(out, i, load<F>(values + i), count - i);
  });
}

}  // namespace ic::IC_ISA
