// Tensors as the launcher describes them. The files of this folder are compiled as one, with this one first.
#include <metal_stdlib>
using namespace metal;

constant constexpr int kThreads = 128;
constant constexpr int kLanes = 32;
constant constexpr int kGroups = kThreads / kLanes;
constant constexpr uint kInfinityBits = 0x7f800000u;
constant constexpr float kLowest = -3.402823466e38f;  // a finite maximum keeps an empty sum from becoming NaN

// DTYPES in backends/native.py.
constant constexpr long kAbsent = -1, kF32 = 0, kBf16 = 1, kF16 = 2, kI64 = 4;

// Strides count elements.
struct Layout {
  long dtype;
  long size[4];
  long stride[4];
};

inline long place(constant Layout& layout, long i, long j, long k) {
  return i * layout.stride[0] + j * layout.stride[1] + k * layout.stride[2];
}

// Finiteness is tested on the bits, which no fast-math setting can assume away.
inline uint magnitude_bits(float x) { return as_type<uint>(x) & 0x7fffffffu; }
inline float minus_infinity() { return as_type<float>(0xff800000u); }
inline float not_a_number() { return as_type<float>(0x7fc00000u); }

inline float read_float(device const uchar* data, long dtype, long at) {
  if (dtype == kF32) return ((device const float*)data)[at];
  const ushort bits = ((device const ushort*)data)[at];
  return dtype == kBf16 ? as_type<float>(uint(bits) << 16) : float(as_type<half>(bits));
}

inline void write_float(device uchar* data, long dtype, long at, float value) {
  const uint bits = as_type<uint>(value);
  if (dtype == kF32)
    ((device float*)data)[at] = value;
  else if (dtype == kF16)
    ((device half*)data)[at] = half(value);
  else if (magnitude_bits(value) > kInfinityBits)
    ((device ushort*)data)[at] = ushort(0x7fc0);
  else
    ((device ushort*)data)[at] = ushort((bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16);
}

inline long read_integer(device const uchar* data, long dtype, long at) {
  return dtype == kI64 ? ((device const long*)data)[at] : long(((device const int*)data)[at]);
}

// An entry of a matrix, or `absent` if there is no matrix.
inline long read_entry(device const uchar* data, constant Layout& layout, long i, long j, long absent) {
  return layout.dtype == kAbsent ? absent : read_integer(data, layout.dtype, place(layout, i, j, 0));
}

// An entry of `starts` or `ends`, clamped to the keys.
inline int read_bound(device const uchar* data, constant Layout& layout, long batch, long query, long absent,
                      long keys) {
  const long bound = read_entry(data, layout, batch, query, absent);
  return int(bound < 0 ? 0 : bound > keys ? keys : bound);
}
