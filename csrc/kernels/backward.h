// Gathers the kernels of the backward pass.
#pragma once

#include "backward_kernels.h"

namespace ic::IC_ISA {

constexpr BackwardKernels kBackwardKernels = {};

}  // namespace ic::IC_ISA
