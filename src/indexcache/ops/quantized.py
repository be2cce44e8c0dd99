"""Linear layers whose weights stay quantised in memory."""

import torch
from torch import Tensor
from torch.nn import functional

from indexcache.cache.weights import QuantizedWeight


def dequantize(weight: QuantizedWeight, dtype: torch.dtype, *, backend: str | None = None) -> Tensor:
    """The [out,in] matrix, with the bits of `weight.decode().to(dtype)`."""
    return weight.decode().to(dtype)


def quantized_linear(
    x: Tensor, weight: QuantizedWeight, bias: Tensor | None = None, *, backend: str | None = None
) -> Tensor:
    """[...,out] from `x` [...,in], in the dtype of `x`."""
    return functional.linear(x, dequantize(weight, x.dtype, backend=backend), bias)
