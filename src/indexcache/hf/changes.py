"""Noticing that somebody has changed a module, or watches it, so that a shortcut around it is no longer right."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_LIBRARIES = ("torch.nn.", "transformers.", "kernels.", "indexcache.")  # `kernels` wraps forwards for transformers
_INTEGERS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


class Replacement:
    """A forward of ours, `function(module, *leading, ...)`, that computes what the module's class says.

    It gives way once the class, or the class's forward, is replaced. torch.compile could not tell a subclass of
    `functools.partial` from anybody else's partial.
    """

    def __init__(self, function: Callable[..., Any], module: nn.Module, *leading: Any) -> None:
        self._function, self._module, self._leading = function, module, leading
        self._stands_for: object = type(module).forward

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        forward = type(self._module).forward
        if forward is self._stands_for:
            return self._function(self._module, *self._leading, *args, **kwargs)
        return forward(self._module, *args, **kwargs)

    @property
    def __func__(self) -> Callable[..., Any]:
        """As a method has. compressed-tensors builds its own forwards on this."""
        return type(self._module).forward

    def retire(self) -> None:
        """From now on it runs the class's forward."""
        self._stands_for = None


def has_hooks(module: nn.Module) -> bool:
    """On the module, on one of its parts, or on all modules."""
    if module._forward_hooks or module._forward_pre_hooks or any(_global_hooks()):
        return True
    return any(has_hooks(part) for part in vars(module)["_modules"].values() if part is not None)


def has_stock_forward(module: nn.Module) -> bool:
    """Whether nobody else has replaced its forward, on the module or on its class."""
    own = vars(module).get("forward")
    return (own is None or type(own) is Replacement) and is_stock_function(type(module).forward)


def is_stock_function(function: Any) -> bool:
    """`functools.wraps` copies a function's `__module__` to its wrapper, but not its globals."""
    if isinstance(function, nn.Module):  # as `kernels` makes of a function that it may replace
        function = type(function).forward
    written_in = getattr(function, "__globals__", {}).get("__name__", "")
    return written_in.startswith(_LIBRARIES) and function.__module__.startswith(_LIBRARIES)


def is_unwatched(module: nn.Module) -> bool:
    """Whether nothing would miss the module's call, if its work were done elsewhere."""
    return has_stock_forward(module) and not has_hooks(module)


class Snapshot:
    """The classes, forwards, hooks and attributes of a module and its parts, and where their tensors lie.

    A `thorough` one also covers the hooks on the module itself, and the attributes of objects such as a config.
    The tensors' values never count: see `checksums`.
    """

    def __init__(self, module: nn.Module, *, thorough: bool = False) -> None:
        self._parts = list(module.modules())
        self._classes = [type(part) for part in self._parts]
        self._forwards = {kind: kind.forward for kind in self._classes}
        self._global_hooks = _frozen(_global_hooks())
        self._attributes = [
            _frozen_attributes(part, with_hooks=thorough or part is not module, opens_objects=thorough)
            for part in self._parts
        ]

    def is_current(self) -> bool:
        """Whether all of that is still as it was. It is quick enough to ask for each layer of each token."""
        if self._classes != list(map(type, self._parts)) or self._global_hooks != _global_hooks():
            return False
        for kind, forward in self._forwards.items():
            if kind.forward is not forward:
                return False
        try:
            return self._attributes == list(map(vars, self._parts))
        except (RuntimeError, ValueError):  # an array has taken something's place, and compares element by element
            return False


def checksums(module: nn.Module) -> list[bytes]:
    """Of all its tensors that are in memory. A write through `.data` leaves no other sign."""
    return [_row_sums(tensor) for part in module.modules() for tensor in _tensors_in(vars(part))]


def _global_hooks() -> list[dict[int, Any]]:
    return [torch_modules._global_forward_hooks, torch_modules._global_forward_pre_hooks]


def _frozen_attributes(module: nn.Module, *, with_hooks: bool, opens_objects: bool) -> dict[str, object]:
    attributes = dict(vars(module))
    for name, value in vars(module).items():
        # torch's dozen other tables of hooks, and accelerate's `_hf_hook`, are compared only by identity.
        is_about_hooks = name.startswith("_") and "hook" in name
        if not is_about_hooks or (with_hooks and name in _HOOKS):
            attributes[name] = _frozen(value, opens_objects)
    return attributes


def _frozen(value: object, opens_objects: bool = False) -> object:
    """Something that equals `value` until that is changed. Python compares containers in C, and by identity first."""
    if isinstance(value, Tensor):
        return _SameTensor(value)
    if isinstance(value, dict):
        return {key: _frozen(item, opens_objects) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_frozen(item, opens_objects) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if opens_objects and hasattr(value, "__dict__") and not callable(value):
        return _SameObject(value)
    return value


class _SameTensor:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._layout = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype

    def __eq__(self, other: Any) -> bool:
        return other is self._tensor and self._layout == (other.data_ptr(), other.shape, other.stride(), other.dtype)


class _SameObject:
    def __init__(self, value: object) -> None:
        self._value = value
        self._attributes = _frozen(vars(value))

    def __eq__(self, other: object) -> bool:
        return other is self._value and self._attributes == vars(other)


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)
    elif hasattr(value, "__tensor_flatten__"):  # a quantised or sharded tensor, which is made of plain ones
        yield from _tensors_in([getattr(value, name) for name in value.__tensor_flatten__()[0]])
    elif isinstance(value, Tensor) and value.numel() and not value.is_meta:
        yield value


def _row_sums(tensor: Tensor) -> bytes:
    """Each row's bytes, summed as the widest integers that they are aligned for: one pass at the memory's speed."""
    plain = tensor.detach().as_subclass(Tensor)
    rows = torch.atleast_2d(plain).contiguous().flatten(0, -2).view(torch.uint8)
    word_bytes = math.gcd(8, rows.shape[1], rows.storage_offset())
    return rows.view(_INTEGERS[word_bytes]).sum(1).cpu().numpy().tobytes()
