"""The C++ kernels for the rest of a model's layer: packs each op's arguments as csrc/layer_ops.h declares them."""

from torch import Tensor

from indexcache.backends import native


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """`weight` is [out,in] for `x` [...,in], or [H,out,in] for `x` [...,H,in]. ops/linear.py says what it takes."""
    native.call("linear", native.describe(x, weight, bias, out))
