// What the compiler's generic vectors do well enough at four lanes, for the portable and the NEON sets.
#pragma once

#define IC_VECTOR_BYTES 16
#include "simd/vector.h"

namespace ic::IC_ISA {

IC_INLINE F max(F a, F b) { return select(a > b, a, b); }
IC_INLINE F add_pairs(F a, F b) { return F{a[0], a[2], b[0], b[2]} + F{a[1], a[3], b[1], b[3]}; }

IC_INLINE void transpose(F (&v)[4]) {
  const auto low = [](F a, F b) { return F{a[0], b[0], a[1], b[1]}; };
  const auto high = [](F a, F b) { return F{a[2], b[2], a[3], b[3]}; };
  const F a = low(v[0], v[2]), b = high(v[0], v[2]), c = low(v[1], v[3]), d = high(v[1], v[3]);
  v[0] = low(a, c), v[1] = high(a, c), v[2] = low(b, d), v[3] = high(b, d);
}

IC_INLINE void transpose_quads(F (&v)[4]) { transpose(v); }
IC_INLINE Quad add_quads(F v) { return v; }
IC_INLINE F add_quads_of_each(const F* v) { return *v; }

template <class QuadAt>
IC_INLINE F join_quads(QuadAt quad) {
  return quad(0);
}

IC_INLINE U widen(Halves halves) { return __builtin_convertvector(halves, U); }
IC_INLINE I widen(Bytes bytes) { return __builtin_convertvector(bytes, I); }
IC_INLINE Shorts widen(BytePairs bytes) { return __builtin_convertvector(bytes, Shorts); }
IC_INLINE Bytes narrow(I values) { return __builtin_convertvector(values, Bytes); }
IC_INLINE int count_bits(unsigned mask) { return (0x4332322132212110ull >> (4 * mask)) & 7; }

IC_INLINE void compress(int32_t* out, I values, unsigned mask) {
  for (int lane = 0; lane < kLanes; ++lane) {
    *out = values[lane];
    out += (mask >> lane) & 1;
  }
}

}  // namespace ic::IC_ISA
