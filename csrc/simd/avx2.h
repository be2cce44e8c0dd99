// AVX2 with FMA and F16C: eight lanes, sixteen registers.
#pragma once

#include <immintrin.h>

#define IC_VECTOR_BYTES 32
#include "simd/vector.h"

#define IC_INT16_DOT

namespace ic::IC_ISA {

constexpr int kTileVectors = 2;

// sum + a.low * b.low + a.high * b.high in each lane, for signed halves.
IC_INLINE I dot_shorts(I a, I b, I sum) {
#ifdef __AVXVNNI__
  return (I)_mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
#else
  // Given an intrinsic, GCC adds into the product's register and then copies that back.
  __asm__("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16((__m256i)a, (__m256i)b)));
  return sum;
#endif
}

IC_INLINE Halves narrow_to_shorts(I values) {
  return (Halves)_mm_packs_epi32(_mm256_castsi256_si128((__m256i)values), _mm256_extracti128_si256((__m256i)values, 1));
}

IC_INLINE F fma(F a, F b, F c) { return _mm256_fmadd_ps(a, b, c); }
IC_INLINE F max(F a, F b) { return _mm256_max_ps(a, b); }
IC_INLINE F square_root(F v) { return _mm256_sqrt_ps(v); }
IC_INLINE F add_pairs(F a, F b) { return (F)_mm256_permute4x64_pd((__m256d)_mm256_hadd_ps(a, b), 0xd8); }

IC_INLINE void transpose_quads(F* v) {
  const F a = _mm256_unpacklo_ps(v[0], v[1]), b = _mm256_unpacklo_ps(v[2], v[3]);
  const F c = _mm256_unpackhi_ps(v[0], v[1]), d = _mm256_unpackhi_ps(v[2], v[3]);
  v[0] = _mm256_shuffle_ps(a, b, 0x44), v[1] = _mm256_shuffle_ps(a, b, 0xee);
  v[2] = _mm256_shuffle_ps(c, d, 0x44), v[3] = _mm256_shuffle_ps(c, d, 0xee);
}

IC_INLINE void transpose(F (&v)[8]) {
  transpose_quads(v), transpose_quads(v + 4);
  IC_UNROLL for (int i = 0; i < 4; ++i) {
    const F low = v[i], high = v[i + 4];
    v[i] = _mm256_permute2f128_ps(low, high, 0x20), v[i + 4] = _mm256_permute2f128_ps(low, high, 0x31);
  }
}

template <class QuadAt>
IC_INLINE F join_quads(QuadAt quad) {
  return _mm256_insertf128_ps(_mm256_castps128_ps256(quad(0)), quad(1), 1);
}

IC_INLINE Quad add_quads(F v) { return _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1); }

IC_INLINE F add_quads_of_each(const F* v) {
  return _mm256_permute2f128_ps(v[0], v[1], 0x20) + _mm256_permute2f128_ps(v[0], v[1], 0x31);
}

IC_INLINE U widen(Halves halves) { return (U)_mm256_cvtepu16_epi32((__m128i)halves); }
IC_INLINE I widen(Bytes bytes) { return (I)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((long long)bytes)); }
IC_INLINE Shorts widen(BytePairs bytes) { return (Shorts)_mm256_cvtepi8_epi16((__m128i)bytes); }

IC_INLINE Bytes narrow(I values) {
  const __m128i shorts = (__m128i)narrow_to_shorts(values);
  return (Bytes)_mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts));
}

IC_INLINE F widen_f16(Halves halves) { return _mm256_cvtph_ps((__m128i)halves); }
IC_INLINE unsigned greater(I a, I b) { return _mm256_movemask_ps((__m256)(a > b)); }
IC_INLINE int count_bits(unsigned mask) { return __builtin_popcount(mask); }

// For each mask, the numbers of its set lanes.
struct CompressTable {
  std::uint8_t lanes[256][8] = {};
  constexpr CompressTable() {
    for (int mask = 0; mask < 256; ++mask)
      for (int lane = 0, kept = 0; lane < 8; ++lane)
        if (mask >> lane & 1) lanes[mask][kept++] = lane;
  }
};
constexpr CompressTable kCompress;

IC_INLINE void compress(int32_t* out, I values, unsigned mask) {
  const __m256i order = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)kCompress.lanes[mask]));
  store(out, _mm256_permutevar8x32_epi32((__m256i)values, order));
}

}  // namespace ic::IC_ISA
