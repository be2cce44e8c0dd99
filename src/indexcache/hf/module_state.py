"""Telling whether a module that we know nothing about has changed."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_INTEGERS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


def has_hooks(module: nn.Module) -> bool:
    return any(vars(part)[name] for part in module.modules() for name in _HOOKS)


def without_hooks(module: nn.Module) -> nn.Module:
    """A copy that shares the module's tensors. The module itself stays as it is, for other threads."""
    twin = object.__new__(type(module))
    children = {
        name: child if child is None else without_hooks(child) for name, child in vars(module)["_modules"].items()
    }
    vars(twin).update(vars(module), _modules=children, **{name: OrderedDict() for name in _HOOKS})
    return twin


def snapshot(module: nn.Module, inputs: Tensor) -> object:
    """A value that differs whenever the module, or the way in which it is called, does.

    Tensors enter by their contents, since a write through `.data` leaves no other sign.
    """
    device = inputs.device.type
    autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    call = inputs.dtype, inputs.device, torch.is_inference_mode_enabled(), autocast and torch.get_autocast_dtype(device)
    return call, [(type(part), _describe(vars(part))) for part in module.modules()]


def _describe(value: object) -> object:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        return value.dtype, value.shape, _checksums(value.detach())
    if isinstance(value, dict):
        return [(key, _describe(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [_describe(item) for item in value]
    return id(value)


def _checksums(tensor: Tensor) -> object:
    """Each row's bytes, summed as integers: one pass at the memory's speed."""
    if hasattr(tensor, "__tensor_flatten__"):  # a quantised or sharded tensor, which is made of plain ones
        return [_describe(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0]]
    if tensor.is_meta or not tensor.numel():
        return None
    rows = torch.atleast_2d(tensor.as_subclass(Tensor)).contiguous().flatten(0, -2).view(torch.uint8)
    word = next(size for size in _INTEGERS if rows.shape[1] % size == rows.storage_offset() % size == 0)
    return rows.view(_INTEGERS[word]).sum(1).cpu().numpy().tobytes()
