// Multiply-adds on registers alone: the ceiling against which the benchmark reads the kernels.
#pragma once

namespace ic::IC_ISA {

template <class Operand>
int64_t multiply_adds(int64_t rounds) {
  constexpr int kSums = kTileVectors == 4 ? 16 : 12;
  static volatile float unknown = 0;  // keeps the compiler from working out the result
  const F a = splat(float(unknown)), b = splat(float(unknown));
  typename Operand::Sum sums[kSums], total = {};
  IC_UNROLL for (int i = 0; i < kSums; ++i) sums[i] = (decltype(total))splat(float(unknown));
  for (int64_t round = 0; round < rounds; ++round)
    IC_UNROLL for (int i = 0; i < kSums; ++i) sums[i] = Operand::multiply_add(a, b, sums[i]);
  IC_UNROLL for (int i = 0; i < kSums; ++i) total += sums[i];
  int64_t count = rounds * kSums * kLanes * Operand::kPerWord;
  for (int lane = 0; lane < kLanes; ++lane) count += total[lane] != 0;
  return count;
}

inline int64_t peak_flops(int64_t operand_bytes, int64_t rounds) {
#ifdef IC_INT8_DOT
  if (operand_bytes == 1) return multiply_adds<ByteCodes>(rounds);
#endif
#ifdef IC_BF16_DOT
  if (operand_bytes == 2) return multiply_adds<Bf16>(rounds);
#endif
  return operand_bytes == 4 ? multiply_adds<Fp32>(rounds) : 0;
}

}  // namespace ic::IC_ISA
