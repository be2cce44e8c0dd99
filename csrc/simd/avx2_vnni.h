// AVX2 with VNNI. A lane holds four int8 operands.
#pragma once

#include "simd/avx2.h"

#define IC_INT8_DOT

namespace ic::IC_ISA {

constexpr int kKeyBias = 128;  // the instruction takes its first operand unsigned

IC_INLINE I dot_quads(I keys, I query, I sum) {
  return (I)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)keys, (__m256i)query);
}

// sum + small * weight, where both fit in 16 bits. A negative `small` must be cut to kSmallBits.
constexpr int32_t kSmallBits = 0xffff;
IC_INLINE I add_product(I small, I weight, I sum) { return dot_shorts(small, weight, sum); }

}  // namespace ic::IC_ISA
