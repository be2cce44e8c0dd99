// AVX-512 F, BW, DQ and VL: sixteen lanes, thirty-two registers.
#pragma once

// GCC 12 warns about the placeholder operands inside its own intrinsics.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#define IC_VECTOR_BYTES 64
#include "simd/vector.h"

namespace ic::IC_ISA {

constexpr int kTileVectors = 4;

IC_INLINE F fma(F a, F b, F c) { return _mm512_fmadd_ps(a, b, c); }
IC_INLINE F max(F a, F b) { return _mm512_max_ps(a, b); }
IC_INLINE F square_root(F v) { return _mm512_sqrt_ps(v); }

IC_INLINE F add_pairs(F a, F b) {
  const I even = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
  return _mm512_permutex2var_ps(a, (__m512i)even, b) + _mm512_permutex2var_ps(a, (__m512i)(even + 1), b);
}

IC_INLINE void transpose_quads(F* v) {
  const F a = _mm512_unpacklo_ps(v[0], v[1]), b = _mm512_unpacklo_ps(v[2], v[3]);
  const F c = _mm512_unpackhi_ps(v[0], v[1]), d = _mm512_unpackhi_ps(v[2], v[3]);
  v[0] = _mm512_shuffle_ps(a, b, 0x44), v[1] = _mm512_shuffle_ps(a, b, 0xee);
  v[2] = _mm512_shuffle_ps(c, d, 0x44), v[3] = _mm512_shuffle_ps(c, d, 0xee);
}

template <class QuadAt>
IC_INLINE F join_quads(QuadAt quad) {
  const F half = _mm512_insertf32x4(_mm512_castps128_ps512(quad(0)), quad(1), 1);
  return _mm512_insertf32x4(_mm512_insertf32x4(half, quad(2), 2), quad(3), 3);
}

IC_INLINE Quad add_quads(F v) {
  const __m256 half = _mm512_castps512_ps256(v) + _mm512_extractf32x8_ps(v, 1);
  return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
}

IC_INLINE F add_quads_of_each(const F* v) {
  const auto fold = [](F a, F b) -> F { return _mm512_shuffle_f32x4(a, b, 0x88) + _mm512_shuffle_f32x4(a, b, 0xdd); };
  return fold(fold(v[0], v[1]), fold(v[2], v[3]));
}

// Each 4 x 4 square is transposed within its 128 bits, where shuffles are cheapest, and then the squares are.
IC_INLINE void transpose(F (&v)[16]) {
  IC_UNROLL for (int i = 0; i < 16; i += 4) transpose_quads(v + i);
  IC_UNROLL for (int i = 0; i < 4; ++i) {
    const F a = _mm512_shuffle_f32x4(v[i], v[i + 4], 0x44), b = _mm512_shuffle_f32x4(v[i + 8], v[i + 12], 0x44);
    const F c = _mm512_shuffle_f32x4(v[i], v[i + 4], 0xee), d = _mm512_shuffle_f32x4(v[i + 8], v[i + 12], 0xee);
    v[i] = _mm512_shuffle_f32x4(a, b, 0x88), v[i + 4] = _mm512_shuffle_f32x4(a, b, 0xdd);
    v[i + 8] = _mm512_shuffle_f32x4(c, d, 0x88), v[i + 12] = _mm512_shuffle_f32x4(c, d, 0xdd);
  }
}

IC_INLINE U widen(Halves halves) { return (U)_mm512_cvtepu16_epi32((__m256i)halves); }
IC_INLINE I widen(Bytes bytes) { return (I)_mm512_cvtepi8_epi32((__m128i)bytes); }
IC_INLINE Shorts widen(BytePairs bytes) { return (Shorts)_mm512_cvtepi8_epi16((__m256i)bytes); }
IC_INLINE Bytes narrow(I values) { return (Bytes)_mm512_cvtepi32_epi8((__m512i)values); }
IC_INLINE F widen_f16(Halves halves) { return _mm512_cvtph_ps((__m256i)halves); }
IC_INLINE unsigned greater(I a, I b) { return _mm512_cmpgt_epi32_mask((__m512i)a, (__m512i)b); }
IC_INLINE int count_bits(unsigned mask) { return __builtin_popcount(mask); }

// Compressing in a register and storing it whole avoids the memory form, which is microcoded on Zen 4.
IC_INLINE void compress(int32_t* out, I values, unsigned mask) {
  store(out, _mm512_mask_compress_epi32((__m512i)values, mask, (__m512i)values));
}

}  // namespace ic::IC_ISA
