// Gathers the kernels of the backward pass.
#pragma once

#include "backward_kernels.h"
#include "kernels/backward_products.h"
#include "kernels/backward_steps.h"
#include "kernels/backward_tables.h"

namespace ic::IC_ISA {
namespace backward {

template <class Operand>
constexpr Products kManyHeads = {Operand::kDtype, Operand::kDtype, kMaxLanes, Operand::kPerWord, Operand::stage,
                                 ManyHeads<Operand>::prepare, ManyHeads<Operand>::dots, keep<Operand>,
                                 add_to_heads<Operand>, add_to_rows<Operand>};

template <class Rows, Dtype RowDtype, class Lanes = FewHeads<Rows, RowDtype == Dtype::bf16 ? 2 : 4>>
constexpr Products kFewHeads = {Dtype::f32, RowDtype, 4, kMaxLanes, Fp32::stage, Lanes::prepare, Lanes::dots,
                                keep<Fp32>, add_to_heads<Rows>, add_to_rows<Fp32>};

#ifdef IC_BF16_DOT
constexpr const Products* kBf16 = &kManyHeads<Bf16>;
#else
constexpr const Products* kBf16 = nullptr;
#endif

constexpr Tables kByTables = {relu_bits, look_up_for_heads, look_up_for_rows};
constexpr BackwardKernels kAll = {&kFewHeads<Fp32, Dtype::f32>, &kFewHeads<Widening, Dtype::bf16>, &kManyHeads<Fp32>,
                                  kBf16, kByTables, dot, softmax_step, relu_step, add_softmaxes};

}  // namespace backward

constexpr BackwardKernels kBackwardKernels = backward::kAll;

}  // namespace ic::IC_ISA
