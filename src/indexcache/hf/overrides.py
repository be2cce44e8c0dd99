"""Replacing the methods of single modules, and putting them back."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from indexcache.hf.compat import with_former_cache_name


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
        while self._changes:
            module, name, before, after = self._changes.pop()
            if name in ("forward", "_old_forward"):
                # accelerate may have added or removed its hook since, which moves the forward.
                name = "_old_forward" if vars(module).get("_old_forward") is after else "forward"
                if name == "_old_forward" and before is None:
                    before = inspect.getattr_static(type(module), "forward").__get__(module)
            if before is None:
                vars(module).pop(name, None)
            else:
                vars(module)[name] = before


def current_forward(module: object) -> Callable[..., Any]:
    """What `Overrides.forward` would replace."""
    return getattr(module, _forward_slot(module))


def _forward_slot(module: object) -> str:
    """accelerate's hook, which moves inputs and loads offloaded weights, must stay around the replacement."""
    return "_old_forward" if "_hf_hook" in vars(module) and "_old_forward" in vars(module) else "forward"


def _call_by_name(
    function: Callable[..., Any], names: tuple[str, ...], leading: tuple[Any, ...], /, *args: Any, **kwargs: Any
) -> Any:
    if len(args) > len(names):
        raise TypeError(f"forward takes at most {len(names)} positional arguments, not {len(args)}")
    named = {names[place]: value for place, value in enumerate(args)}
    if "past_key_values" in kwargs:
        function = with_former_cache_name(type(leading[0]).forward, function)
    return function(*leading, **named, **kwargs)
