// Gathers the kernels for the rest of a model's layer.
#pragma once

#include "layer_kernels.h"

// Each header builds on those above it.
#include "kernels/linear.h"

namespace ic::IC_ISA {

constexpr LayerKernels kLayerKernels = {project, combine};

}  // namespace ic::IC_ISA
