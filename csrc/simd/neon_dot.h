// NEON with the dot-product extension. A lane holds four int8 operands.
#pragma once

#include "simd/neon.h"

#define IC_INT8_DOT

namespace ic::IC_ISA {

constexpr int kKeyBias = 0;
constexpr int32_t kSmallBits = -1;  // those of a negative `small` that add_product takes

IC_INLINE I dot_quads(I keys, I query, I sum) {
  return (I)vdotq_s32((int32x4_t)sum, (int8x16_t)keys, (int8x16_t)query);
}

IC_INLINE I add_product(I small, I weight, I sum) { return sum + small * weight; }

}  // namespace ic::IC_ISA
