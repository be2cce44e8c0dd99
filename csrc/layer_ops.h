// The ops for the rest of a model's layer, in the order in which backends/cpu_layer.py packs their arguments.
#pragma once

#include "keys.h"
#include "layer_kernels.h"

namespace ic {

struct LinearCall {
  Tensor x;       // [...,K] or [...,H,K], with at most kMaxVectors tokens
  Tensor weight;  // fp32 or bf16 [N,K] or [H,N,K], contiguous along K or N
  Tensor bias;    // [N], or absent, as it must be for a weight that is not contiguous along K
  Tensor out;     // fp32 or bf16 [...,N] or [...,H,N]
};

void linear(Runtime& runtime, const LinearCall& call);

}  // namespace ic
