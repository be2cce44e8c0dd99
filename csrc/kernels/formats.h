// One stored key as a row of operands. cache/formats.py describes the formats.
// A row is written in steps of two vectors, so its room is rounded up to that.
#pragma once

namespace ic::IC_ISA {

template <class Operand>
IC_INLINE void put_e4m3(const char* codes, int64_t begin, int64_t end, float scale, char* out) {
  int64_t i = begin;
  for (; i + 2 * kLanes <= end; i += 2 * kLanes) Operand::put(out, i, widen_e4m3(load<BytePairs>(codes + i), scale));
  if (i < end) Operand::put(out, i, widen_e4m3(load_some<BytePairs>(codes + i, end - i), scale));
}

template <class Operand>
IC_INLINE void put_mxfp4(Key key, int64_t size, char* out) {
  for (int64_t i = 0; i < size; i += 2 * kLanes)
    Operand::put(out, i, widen_e2m1(load<Bytes>(key.data + i / 2), widen_ue8m0(key.scales[i / 32])));
}

// The e2m1 codes, and then an e4m3 scale for every 16 of them.
template <class Operand>
IC_INLINE void put_nvfp4_v41(const char* data, char* out) {
  constexpr int64_t kSize = 512;
  float scales[kSize / 16];
  for (int64_t i = 0; i < kSize / 16; i += 2 * kLanes)
    Fp32::put((char*)scales, i, widen_e4m3(load<BytePairs>(data + kSize / 2 + i), 1));
  for (int64_t i = 0; i < kSize; i += 2 * kLanes) {
    const TwoVectors codes = widen_e2m1(load<Bytes>(data + i / 2), 1);
    Operand::put(out, i, {codes.first * scales[i / 16], codes.second * scales[(i + kLanes) / 16]});
  }
}

template <class Operand>
void decode_attention_row(Coding coding, Key key, char* out) {
  if (coding.format == Format::plain) return Operand::stage({key.data, coding.size, coding.stride, coding.dtype}, out);
  if (coding.format == Format::nvfp4_v41) return put_nvfp4_v41<Operand>(key.data, out);
  if (coding.format == Format::fp8_v41) {
    for (int64_t i = 0; i < coding.size; i += 32)
      put_e4m3<Operand>(key.data, i, i + 32, widen_ue8m0(key.data[coding.size + i / 32]), out);
    return;
  }

  const bool is_v4 = coding.format == Format::fp8_v4;
  const int64_t codes = coding.size - 64, group = is_v4 ? 64 : 128;
  for (int64_t i = 0, number = 0; i < codes; i += group, ++number) {
    const float scale = is_v4 ? widen_ue8m0(key.scales[number]) : load<float>(key.data + codes + 4 * number);
    put_e4m3<Operand>(key.data, i, i + group, scale, out);
  }
  Operand::stage({key.data + codes + (is_v4 ? 0 : 16), 64, 2, Dtype::bf16}, out + codes * 4 / Operand::kPerWord);
}

}  // namespace ic::IC_ISA
