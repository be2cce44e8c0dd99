"""Replacing the methods of single modules, and putting them back."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from indexcache.hf.changes import Replacement
from indexcache.hf.compat import with_former_cache_name

_FORWARD_SLOTS = ("forward", "_old_forward")


class _Change(NamedTuple):
    module: object
    name: str
    before: Any  # None if the instance had no such attribute
    after: Any


class Overrides:
    def __init__(self) -> None:
        self._changes: list[_Change] = []

    def forward(self, module: Any, function: Callable[..., Any], *leading: Any) -> None:
        """Makes `module(...)` call `function(module, *leading, ...)`, with every stock argument by name."""
        stock = inspect.signature(type(module).forward)
        parameters = list(stock.parameters.values())[1:]
        names = tuple(x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD)
        # A partial, unlike a closure, follows its module through copy.deepcopy.
        replacement = functools.partial(_call_by_name, function, names, (module, *leading))
        replacement.__dict__["__signature__"] = stock.replace(parameters=parameters)
        self.attribute(module, _forward_slot(module), replacement)

    def attribute(self, module: object, name: str, value: Any) -> None:
        self._changes.append(_Change(module, name, vars(module).get(name), value))
        vars(module)[name] = value

    def restore(self) -> None:
        """What another tool has put in the place of an override since then stays."""
        while self._changes:
            module, name, before, after = self._changes.pop()
            # accelerate may have added or removed its hook since, which moves the forward.
            slots = _FORWARD_SLOTS if name in _FORWARD_SLOTS else (name,)
            _retire(after, module, slots[0], before)
            for slot in slots:
                if vars(module).get(slot) is not after:
                    continue
                if before is not None:
                    vars(module)[slot] = before
                elif slot == "_old_forward":
                    vars(module)[slot] = inspect.getattr_static(type(module), "forward").__get__(module)
                else:
                    del vars(module)[slot]


def current_forward(module: object) -> Callable[..., Any]:
    """What `Overrides.forward` would replace."""
    return getattr(module, _forward_slot(module))


def _forward_slot(module: object) -> str:
    """accelerate's hook, which moves inputs and loads offloaded weights, must stay around the replacement."""
    return "_old_forward" if "_hf_hook" in vars(module) and "_old_forward" in vars(module) else "forward"


def _retire(override: Any, module: object, name: str, before: Callable[..., Any] | None) -> None:
    """Another tool may have wrapped the override, or kept it to put back. From now on it runs what it had replaced."""
    if isinstance(override, Replacement):
        override.retire()
    elif isinstance(override, functools.partial):
        override.__setstate__((_call_replaced, (module, name, before), None, vars(override)))  # type: ignore[attr-defined]


def _call_replaced(module: object, name: str, before: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    if before is not None:
        return before(*args, **kwargs)
    return getattr(type(module), name)(module, *args, **kwargs)


def _call_by_name(
    function: Callable[..., Any], names: tuple[str, ...], leading: tuple[Any, ...], /, *args: Any, **kwargs: Any
) -> Any:
    if len(args) > len(names):
        raise TypeError(f"forward takes at most {len(names)} positional arguments, not {len(args)}")
    named = {names[place]: value for place, value in enumerate(args)}
    if "past_key_values" in kwargs:
        function = with_former_cache_name(type(leading[0]).forward, function)
    return function(*leading, **named, **kwargs)
