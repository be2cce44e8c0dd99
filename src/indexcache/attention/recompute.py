"""Gradient checkpointing of a part of a layer, whose tensors come inside named tuples and `Tokens`."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import checkpoint

from indexcache.attention.chunks import Tokens

_TENSOR = object()  # stands in for one


def recomputed(function: Callable[..., Tensor], *arguments: object) -> Tensor:
    """`function(*arguments)`, which keeps only its arguments and runs again in the backward pass.

    The tensors are handed to torch one by one, so that a checkpoint of the whole layer can discard those too.
    """
    tensors: list[Tensor] = []

    def take_out(leaf: object) -> object:
        if not isinstance(leaf, Tensor):
            return leaf
        tensors.append(leaf)
        return _TENSOR

    outline = _mapped(take_out, arguments)

    def run(*given: Tensor) -> Tensor:
        remaining = iter(given)
        return function(*_mapped(lambda leaf: next(remaining) if leaf is _TENSOR else leaf, outline))

    return checkpoint(run, *tensors, use_reentrant=False)


def _mapped(change: Callable[[object], object], value: Any) -> Any:
    if isinstance(value, Tokens):
        return Tokens(*(_mapped(change, getattr(value, field.name)) for field in dataclasses.fields(value)))
    if not isinstance(value, tuple):
        return change(value)
    items = [_mapped(change, item) for item in value]
    return tuple(items) if type(value) is tuple else type(value)(*items)
