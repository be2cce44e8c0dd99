"""Telling whether a module that we know nothing about has changed."""

from collections import OrderedDict
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from indexcache.hf.stock import has_stock_forward

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_FORWARDS = ("forward", "_old_forward")
_INTEGERS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


def has_hooks(module: nn.Module) -> bool:
    return any(vars(part)[name] for part in module.modules() for name in _HOOKS)


def has_hidden_state(module: nn.Module) -> bool:
    """Whether it holds a function, such as a hook or a replaced forward, which may depend on anything."""
    for part in module.modules():
        # accelerate moves the forward aside, and puts one of its own there that only fetches the weights.
        if "_hf_hook" in vars(part) and "_old_forward" in vars(part):
            if getattr(vars(part)["_old_forward"], "__func__", None) is not type(part).forward:
                return True
        elif not has_stock_forward(part):
            return True
        if any(callable(x) and not isinstance(x, type) for name, x in vars(part).items() if name not in _FORWARDS):
            return True
    return has_hooks(module)


def without_hooks(module: nn.Module) -> nn.Module:
    """A copy that shares the module's tensors. The module itself stays as it is, for other threads."""
    twin = object.__new__(type(module))
    children = {name: None if x is None else without_hooks(x) for name, x in vars(module)["_modules"].items()}
    vars(twin).update(vars(module), _modules=children, **{name: OrderedDict() for name in _HOOKS})
    return twin


def trains_outside_weights(module: nn.Module, output: Tensor) -> bool:
    """Whether the gradient of `output` would reach a tensor that is not one of the module's parameters."""
    own = {id(weight) for weight in module.parameters()}
    pending, seen = [output.grad_fn], set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable") and id(node.variable) not in own:
            return True
        pending += [earlier for earlier, _ in node.next_functions]
    return False


def settings(module: nn.Module, inputs: Tensor) -> object:
    """A value that differs whenever the module's structure or attributes do, or the way in which it is called."""
    device = inputs.device.type
    autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    call = inputs.dtype, inputs.device, torch.is_inference_mode_enabled(), autocast and torch.get_autocast_dtype(device)
    return call, [(type(part), _describe(vars(part))) for part in module.modules()]


def checksums(module: nn.Module) -> list[bytes]:
    """Of all its tensors that are in memory. A write through `.data` leaves no other sign."""
    return [_row_sums(tensor) for part in module.modules() for tensor in _tensors_in(vars(part))]


def _describe(value: object, opens_objects: bool = True) -> object:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        return value.dtype, value.shape, value.device
    if isinstance(value, dict):
        return [(key, _describe(item, opens_objects and key != "_hf_hook")) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [_describe(item, opens_objects) for item in value]
    if opens_objects and hasattr(value, "__dict__") and not callable(value):
        return id(value), _describe(vars(value), opens_objects=False)
    return id(value)


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)
    elif hasattr(value, "__tensor_flatten__"):  # a quantised or sharded tensor, which is made of plain ones
        yield from _tensors_in([getattr(value, name) for name in value.__tensor_flatten__()[0]])
    elif isinstance(value, Tensor) and value.numel() and not value.is_meta:
        yield value


def _row_sums(tensor: Tensor) -> bytes:
    """Each row's bytes, summed as integers: one pass at the memory's speed."""
    rows = torch.atleast_2d(tensor.detach().as_subclass(Tensor)).contiguous().flatten(0, -2).view(torch.uint8)
    word = next(size for size in _INTEGERS if rows.shape[1] % size == rows.storage_offset() % size == 0)
    return rows.view(_INTEGERS[word]).sum(1).cpu().numpy().tobytes()
