// AArch64 NEON: four lanes, thirty-two registers.
#pragma once

#include <arm_neon.h>

#include "simd/four_lanes.h"

namespace ic::IC_ISA {

constexpr int kTileVectors = 4;

IC_INLINE F fma(F a, F b, F c) { return (F)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
IC_INLINE F square_root(F v) { return (F)vsqrtq_f32((float32x4_t)v); }
IC_INLINE F widen_f16(Halves halves) { return (F)vcvt_f32_f16((float16x4_t)halves); }
IC_INLINE unsigned greater(I a, I b) { return vaddvq_s32((int32x4_t)((a > b) & I{1, 2, 4, 8})); }

}  // namespace ic::IC_ISA
