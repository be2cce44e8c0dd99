// The kernels of the backward pass. As in kernels.h, there are no function bodies here.
#pragma once

#include "kernels.h"

namespace ic {

struct BackwardKernels {};

}  // namespace ic
