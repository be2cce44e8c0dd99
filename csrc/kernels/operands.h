// The types in which rows are multiplied. All are handled in 32-bit words, so one tile loop serves them all.
#pragma once

namespace ic::IC_ISA {

// Everything is widened to fp32. A word is one element.
struct Fp32 {
  using Sum = F;
  static constexpr Dtype kDtype = Dtype::f32;
  static constexpr int kPerWord = 1;

  static IC_INLINE F multiply_add(F a, F b, F sum) { return fma(a, b, sum); }

  // Words along the key axis, from one vector for each key.
  static IC_INLINE F join(const F (&keys)[1]) { return keys[0]; }

  // Words along the key axis, from `columns` elements (a vector at most) of each row.
  static IC_INLINE F join_rows(const char* const* rows, int64_t /*count*/, int64_t first, int64_t columns) {
    return load_some<F>(rows[0] + first * 4, columns * 4);
  }

  static IC_INLINE void put(char* row, int64_t column, F values) { store(row + column * 4, values); }

  static IC_INLINE void put(char* row, int64_t column, TwoVectors values) {
    store(row + column * 4, values.first);
    store(row + (column + kLanes) * 4, values.second);
  }

  static void stage(Row row, char* out) {
    if (row.dtype == Dtype::bf16) return convert<Halves>(row, out, [](Halves h) { return widen_bf16(h); });
    if (row.dtype == Dtype::f16) return convert<Halves>(row, out, [](Halves h) { return widen_f16(h); });
    if (row.dtype == Dtype::q8_0) return widen_blocks(row, out);
    convert<F>(row, out, [](F value) { return value; });
  }

 private:
  // A scale times a code is exact in fp32. The last block may be wanted only in part.
  static IC_INLINE void widen_blocks(Row row, char* out) {
    for (int64_t first = 0; first < row.size; first += kQ8Block, row.data += kQ8BlockBytes) {
      const F scale = widen_f16(Halves{} + load<std::uint16_t>(row.data));
      IC_UNROLL for (int64_t i = 0; i < kQ8Block; i += kLanes) {
        const F values = __builtin_convertvector(widen(load<Bytes>(row.data + 2 + i)), F) * scale;
        if (first + i < row.size) store_some(out + (first + i) * 4, values, (row.size - first - i) * 4);
      }
    }
  }

  template <class Source, class Widen>
  static IC_INLINE void convert(Row row, char* out, Widen widen) {
    constexpr int64_t kBytes = sizeof(Source) / kLanes;
    int64_t i = 0;
    if (row.stride == kBytes)
      for (; i + kLanes <= row.size; i += kLanes) store(out + i * 4, widen(load<Source>(row.data + i * kBytes)));
    for (; i < row.size; i += kLanes) {
      const int64_t count = min(kLanes, row.size - i);
      char gathered[sizeof(Source)] = {};
      for (int64_t j = 0; j < count; ++j)
        __builtin_memcpy(gathered + j * kBytes, row.data + (i + j) * row.stride, kBytes);
      store_some(out + i * 4, widen(load<Source>(gathered)), count * 4);
    }
  }
};

#ifdef IC_BF16_DOT
// bf16 operands with fp32 sums. A word is two neighbouring elements.
struct Bf16 {
  using Sum = F;
  static constexpr Dtype kDtype = Dtype::bf16;
  static constexpr int kPerWord = 2;

  static IC_INLINE F multiply_add(F a, F b, F sum) { return dot_pairs(a, b, sum); }
  static IC_INLINE F join(const F (&keys)[2]) { return round_to_pairs(keys[0], keys[1]); }

  static IC_INLINE F join_rows(const char* const* rows, int64_t count, int64_t first, int64_t columns) {
    return make_pairs(load_some<Halves>(rows[0] + first * 2, columns * 2),
                      count > 1 ? load_some<Halves>(rows[1] + first * 2, columns * 2) : Halves{});
  }

  static IC_INLINE void put(char* row, int64_t column, F values) {
    store_some(row + column * 2, round_to_bf16(values, values), sizeof(Halves));
  }

  static IC_INLINE void put(char* row, int64_t column, TwoVectors values) {
    store(row + column * 2, round_to_bf16(values.first, values.second));
  }

  static void stage(Row row, char* out) {
    if (row.stride == 2)
      __builtin_memcpy(out, row.data, row.size * 2);
    else
      for (int64_t i = 0; i < row.size; ++i) store(out + i * 2, load<std::uint16_t>(row.data + i * row.stride));
    if (row.size % 2) store(out + row.size * 2, std::uint16_t{0});
  }
};
#endif

// Codes are integers that the set multiplies faster than fp32, with int32 sums.
#ifdef IC_INT8_DOT
// A word is four neighbouring int8 elements, and a key's have kBias added.
struct ByteCodes {
  using Sum = I;
  static constexpr int kPerWord = 4, kBias = kKeyBias;

  static IC_INLINE I multiply_add(F keys, F query, I sum) { return dot_quads((I)keys, (I)query, sum); }
  static IC_INLINE void put(char* row, int64_t column, I codes) { store(row + column, narrow(codes)); }
  static IC_INLINE const char* from_int8(const char* codes, int64_t /*size*/, char* /*out*/) { return codes; }

  // sum + small * weight, where both fit in 16 bits.
  template <bool kMayBeNegative>
  static IC_INLINE I add_small_product(I small, I weight, I sum) {
    return add_product(kMayBeNegative ? small & kSmallBits : small, weight, sum);
  }
};
#endif

#ifdef IC_INT16_DOT
// A word is two neighbouring int16 elements.
struct ShortCodes {
  using Sum = I;
  static constexpr int kPerWord = 2, kBias = 0;

  static IC_INLINE I multiply_add(F keys, F query, I sum) { return dot_shorts((I)keys, (I)query, sum); }
  static IC_INLINE void put(char* row, int64_t column, I codes) { store(row + column * 2, narrow_to_shorts(codes)); }

  static IC_INLINE const char* from_int8(const char* codes, int64_t size, char* out) {
    for (int64_t i = 0; i < size; i += 2 * kLanes) store(out + i * 2, widen(load_some<BytePairs>(codes + i, size - i)));
    return out;
  }

  template <bool kMayBeNegative>
  static IC_INLINE I add_small_product(I small, I weight, I sum) {
    return dot_shorts(kMayBeNegative ? small & 0xffff : small, weight, sum);
  }
};
#endif

#if defined(IC_INT8_DOT)
#define IC_NARROWEST_CODES ByteCodes
#elif defined(IC_INT16_DOT)
#define IC_NARROWEST_CODES ShortCodes
#endif

}  // namespace ic::IC_ISA
