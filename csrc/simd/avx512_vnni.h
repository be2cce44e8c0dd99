// AVX-512 with VNNI. A lane holds four int8 operands.
#pragma once

#include "simd/avx512.h"

#define IC_INT8_DOT
#define IC_INT16_DOT

namespace ic::IC_ISA {

constexpr int kKeyBias = 128;  // the instruction takes its first operand unsigned

IC_INLINE I dot_quads(I keys, I query, I sum) {
  return (I)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)keys, (__m512i)query);
}

// sum + a.low * b.low + a.high * b.high in each lane, for signed halves.
IC_INLINE I dot_shorts(I a, I b, I sum) { return (I)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b); }
IC_INLINE Halves narrow_to_shorts(I values) { return (Halves)_mm512_cvtepi32_epi16((__m512i)values); }

// sum + small * weight, where both fit in 16 bits. A negative `small` must be cut to kSmallBits.
constexpr int32_t kSmallBits = 0xffff;
IC_INLINE I add_product(I small, I weight, I sum) { return dot_shorts(small, weight, sum); }

}  // namespace ic::IC_ISA
