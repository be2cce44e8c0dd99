"""A model's linear layers. The large ones go to the few-token kernel, which reads weights at the memory's speed."""

import functools

import torch
from torch import Tensor, nn

from indexcache.hf.overrides import Overrides
from indexcache.ops import linear as op


def replace_linears(root: nn.Module, backend: str | None, overrides: Overrides) -> None:
    """Replaces the forward of each plain `nn.Linear` under `root` that is large enough, and is nobody else's."""
    for module in root.modules():
        if not (type(module) is nn.Linear and "forward" not in vars(module)):
            continue
        if module.in_features * module.out_features >= op.MIN_WEIGHTS:
            overrides.attribute(module, "forward", functools.partial(_forward, module, backend))


def has_stock_forward(module: nn.Module) -> bool:
    """Whether the module computes what its class says. Our replacement does."""
    forward = vars(module).get("forward")
    return forward is None or getattr(forward, "func", None) is _forward


def in_dtype_of(module: nn.Module, x: Tensor) -> Tensor:
    """`x` as an input of the module. Some are kept in fp32 inside a 16-bit model, and a quantised one takes any."""
    dtype = getattr(getattr(module, "weight", None), "dtype", None)
    return x.to(dtype) if dtype in (torch.float32, torch.bfloat16, torch.float16) else x


def _forward(module: nn.Linear, backend: str | None, input: Tensor) -> Tensor:
    return op.linear(input, module.weight, module.bias, backend=backend)
