// Vector types and the operations that need no intrinsics. Each simd/<isa>.h includes this and adds:
//
//   kTileVectors          vectors across one register tile
//   fma(a, b, c)          a * b + c
//   max(a, b)             the greater; b if either is NaN
//   add_pairs(a, b)       sums of neighbouring lanes: a's in the low half, b's in the high half
//   transpose(vectors)    of kLanes vectors, in place
//   transpose_quads(v)    of four vectors, within each quad: four neighbouring lanes
//   join_quads(quad)      a vector of quad(0), quad(1) and so on
//   add_quads(v)          the sum of a vector's quads
//   add_quads_of_each(v)  the same for kLanes / 4 vectors, as the quads of one
//   widen(x), narrow(x)   between Halves and U (one way), Bytes and I, and BytePairs and Shorts (one way)
//   widen_f16(halves)     fp16 to fp32
//   greater(a, b)         one bit for each lane where a > b
//   count_bits(mask)      lanes set in such a mask
//   compress(out, v, m)   the lanes of v that m names, in order; may write a whole vector
//
// A set with dot-product instructions defines IC_BF16_DOT, IC_INT8_DOT or IC_INT16_DOT, and what kernels/operands.h
// then calls. One with integer dot products also needs a fused `fma`, and square_root(v).
#pragma once

#include "kernels.h"

#define IC_INLINE inline __attribute__((always_inline))
#define IC_UNROLL _Pragma("GCC unroll 16")

namespace ic::IC_ISA {

constexpr int kLanes = IC_VECTOR_BYTES / 4;

typedef float F __attribute__((vector_size(IC_VECTOR_BYTES)));
typedef float Quad __attribute__((vector_size(16)));
typedef int32_t I __attribute__((vector_size(IC_VECTOR_BYTES)));
typedef std::uint32_t U __attribute__((vector_size(IC_VECTOR_BYTES)));
typedef std::uint16_t Shorts __attribute__((vector_size(IC_VECTOR_BYTES)));
typedef std::uint16_t Halves __attribute__((vector_size(IC_VECTOR_BYTES / 2)));
typedef std::int8_t BytePairs __attribute__((vector_size(IC_VECTOR_BYTES / 2)));
typedef std::int8_t Bytes __attribute__((vector_size(IC_VECTOR_BYTES / 4)));

template <class T>
IC_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

// Reads at most `bytes` bytes, and leaves the rest zero.
template <class T>
IC_INLINE T load_some(const void* from, int64_t bytes) {
  if (bytes >= int64_t{sizeof(T)}) return load<T>(from);
  T value{};
  __builtin_memcpy(&value, from, bytes);
  return value;
}

template <class T>
IC_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// Writes at most `bytes` bytes.
template <class T>
IC_INLINE void store_some(void* to, T value, int64_t bytes) {
  if (bytes >= int64_t{sizeof(T)}) return store(to, value);
  __builtin_memcpy(to, &value, bytes);
}

// Keeps the compiler from loading a value again for each instruction that uses it.
IC_INLINE F in_register(F value) {
#ifdef __AVX__
  __asm__("" : "+v"(value));
#endif
  return value;
}

// Keeps it from spending a register on each offset from a pointer, or on what it has loaded through one.
template <class T>
IC_INLINE const T* in_register(const T* pointer) {
  __asm__ volatile("" : "+r"(pointer));
  return pointer;
}

// Fetches a line into cache level 1 or 2. Without the `volatile`, GCC drops a call that does nothing else.
template <int kLevel>
IC_INLINE void fetch_line(const char* address) {
  __builtin_prefetch(address, 0, 4 - kLevel);
  __asm__ volatile("");
}

template <int kLevel, int kBytes>
IC_INLINE void fetch_bytes(const char* first) {
  first = in_register(first);
  IC_UNROLL for (int at = 0; at < kBytes; at += 64) fetch_line<kLevel>(first + at);
}

IC_INLINE I splat(int32_t value) { return I{} + value; }
IC_INLINE F splat(float value) { return value - F{}; }
IC_INLINE F select(I mask, F yes, F no) { return (F)((mask & (I)yes) | (~mask & (I)no)); }
IC_INLINE I max(I a, I b) { return a > b ? a : b; }

// The greatest lane of a vector that has no NaN.
IC_INLINE float greatest(F vector) {
  Quad best = load<Quad>(&vector);
  IC_UNROLL for (int i = 1; i < kLanes / 4; ++i) {
    const Quad next = load<Quad>((const Quad*)&vector + i);
    best = next > best ? next : best;
  }
  const float low = best[0] > best[1] ? best[0] : best[1], high = best[2] > best[3] ? best[2] : best[3];
  return low > high ? low : high;
}

IC_INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
IC_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
IC_INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

}  // namespace ic::IC_ISA
