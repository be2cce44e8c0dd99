// Four-bit codes, one to a lane. They lie two to a byte, the first in the low half.
#pragma once

namespace ic::IC_ISA {

IC_INLINE I lane_numbers() {
  constexpr int32_t kNumbers[kMaxLanes] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<I>(kNumbers);
}

// Each lane's code is in its low four bits, under others that mean nothing.
IC_INLINE U load_nibbles(const char* codes) {
  I words = splat(load_some<int32_t>(codes, kLanes / 2));
  if constexpr (kLanes > 8) words = lane_numbers() < 8 ? words : splat(load<int32_t>(codes + 4));
  return (U)words >> (U)(lane_numbers() % 8 * 4);
}

#if IC_VECTOR_BYTES == 64
IC_INLINE F int4_values(U codes) {
  return _mm512_permutexvar_ps((__m512i)codes, __builtin_convertvector(lane_numbers() - 8, F));
}

IC_INLINE F e2m1_values(U codes) {
  return _mm512_permutexvar_ps((__m512i)codes, F{0, .5, 1, 1.5, 2, 3, 4, 6, -0., -.5, -1, -1.5, -2, -3, -4, -6});
}
#else
IC_INLINE F int4_values(U codes) { return __builtin_convertvector((I)(codes & 15) - 8, F); }

IC_INLINE F e2m1_values(U codes) {
#if IC_VECTOR_BYTES == 32
  const F magnitude = _mm256_permutevar8x32_ps(F{0, .5, 1, 1.5, 2, 3, 4, 6}, (__m256i)codes);
#else
  const I low = (I)(codes & 7);
  const F magnitude = select(low < 2, __builtin_convertvector(low, F) * .5f, (F)((low + 252) << 22));
#endif
  return (F)((U)magnitude | (codes << 28 & 0x80000000));
}
#endif

}  // namespace ic::IC_ISA
