// Gathers the kernels for the rest of a model's layer.
#pragma once

#include "layer_kernels.h"

// Each header builds on those above it.
#include "simd/nibbles.h"
#include "kernels/rounding.h"
#include "kernels/weights.h"
#include "kernels/linear.h"
#include "kernels/encode.h"
#include "kernels/norm_rope.h"

namespace ic::IC_ISA {

constexpr LayerKernels kLayerKernels = {project, combine, widen_rows, narrow_row, encode_row, hadamard_row,
                                        normalize, rotate};

}  // namespace ic::IC_ISA
