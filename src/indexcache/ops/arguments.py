"""Checks of Python types and values, made before the dispatcher can object in its own words."""

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

INT32_MAX = 2**31 - 1
MAX_ELEMENTS = 2**40  # far beyond any memory, and far enough below 2^63 for the kernels' size arithmetic


def tensors(**named: Any) -> None:
    for name, value in named.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
        if value.layout != torch.strided or value.is_nested:
            raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
        if value.numel() > INT32_MAX:
            addressable(name, value.shape)


def addressable(name: str, shape: Sequence[int]) -> None:
    """An expanded view can have any shape, whatever memory there is."""
    if math.prod(shape) > MAX_ELEMENTS or any(size > INT32_MAX for size in shape):
        raise ValueError(f"{name} is too large: each size must fit in int32 and their product in 2^40: {list(shape)}")


def writable(name: str, tensor: Tensor) -> None:
    """No two elements may share memory."""
    if tensor.is_contiguous():
        return
    axes = [(size, stride) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    if all(_steps_over_the_others(number, axes) for number in range(len(axes))):
        return
    extent = 1 + sum((size - 1) * stride for size, stride in axes)
    if tensor.numel() <= extent:  # the axes interleave, which only a list of the offsets can settle
        offsets = torch.zeros((), dtype=torch.int64, device="cpu")
        for size, stride in axes:
            offsets = offsets[..., None] + stride * torch.arange(size, device="cpu")
        if len(offsets.unique()) == offsets.numel():
            return
    raise ValueError(f"{name} has elements that share memory: its strides are {list(tensor.stride())}")


def differentiable(**named: Any) -> None:
    """As `tensors`. A custom op would drop a forward-mode tangent without a word, so those are refused."""
    tensors(**named)
    if not in_forward_mode():
        return
    for name, value in named.items():
        if forward_ad.unpack_dual(value).tangent is not None:
            raise ValueError(f"{name} carries a forward-mode tangent, but the ops support only reverse mode")


def constants(when: str, **named: Tensor | None) -> None:
    for name, value in named.items():
        if value is not None and value.requires_grad:
            raise ValueError(f"{name} requires a gradient, but there is none {when}; detach it, or pass q in bf16")


def in_forward_mode() -> bool:
    """Whether any tensor may carry a tangent. Asking each one costs ten times as much."""
    return forward_ad._current_level >= 0


def integer(name: str, value: Any, *, least: int) -> Any:
    is_plain = isinstance(value, int | torch.SymInt)
    if isinstance(value, bool) or not (is_plain or hasattr(value, "__index__")):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if not is_plain:
        value = operator.index(value)
    if not least <= value <= INT32_MAX:
        raise ValueError(f"{name} must be at least {least} and fit in int32, not {value}")
    return value


def real(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, float | numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def choice(name: str, value: Any) -> str | None:
    if value is not None and not isinstance(value, str):
        raise TypeError(f"{name} must be a name or None, not {type(value).__name__}")
    return value


def bounds(starts: Any, ends: Any, like: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """`starts` and `ends`. Ones made on the CPU follow the inputs to their device."""
    return _bound("starts", starts, like), _bound("ends", ends, like)


def selection(top_k: Any, order: Any, offset: Any) -> tuple[int, bool, int]:
    """`top_k`, whether the best comes first, and `offset`."""
    if order not in ("position", "score"):
        raise ValueError(f'order must be "position" or "score", not {order!r}')
    return integer("top_k", top_k, least=1), order == "score", integer("offset", offset, least=0)


def out(value: Any, shape: tuple[int, ...], like: Tensor) -> None:
    tensors(out=value)
    if value.dtype != torch.int32:
        raise TypeError(f"out must be int32, not {value.dtype}")
    if value.shape != shape:
        raise ValueError(f"out must have shape {list(shape)}, not {list(value.shape)}")
    if value.device != like.device:
        raise ValueError(f"out is on device {value.device}, but the inputs are on {like.device}")
    writable("out", value)


def _steps_over_the_others(number: int, axes: list[tuple[int, int]]) -> bool:
    """Whether one step along an axis passes all that the axes of no greater stride reach."""
    step = axes[number][1]
    return step > sum((size - 1) * stride for size, stride in axes[:number] + axes[number + 1 :] if stride <= step)


def _bound(name: str, value: Any, like: Tensor) -> Tensor | None:
    if value is None:
        return None
    tensors(**{name: value})
    return value.to(like.device) if value.is_cpu and not like.is_cpu else value
