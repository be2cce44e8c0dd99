"""Recognising the stock modules whose arithmetic a kernel can stand in for, and noticing when one is changed."""

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as module_globals

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")


class Replacement(functools.partial):  # type: ignore[type-arg]
    """A forward of ours that computes what the module's class says."""


def has_stock_forward(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    return forward is None or type(forward) is Replacement


def has_hooks(module: nn.Module) -> bool:
    """Of its own, or for all modules."""
    return any(_hook_tables([module]))


def is_unwatched(module: nn.Module) -> bool:
    """Whether nothing would miss the module's call, if its work were done elsewhere."""
    return has_stock_forward(module) and not has_hooks(module)


def is_like_llama(module: nn.Module, part: str) -> bool:
    """Whether its forward has the very code of Llama's `part`, such as "RMSNorm". Most families copy those."""
    return _is_copy(type(module).forward, part)


class Unchanged:
    """True while a module's parts have no hooks, and the same forwards, `settings` and weights. It is quick to ask."""

    def __init__(self, root: nn.Module, settings: Sequence[str]) -> None:
        modules = list(root.modules())
        entries = [(vars(x), "forward") for x in modules]
        entries += [(vars(x), name) for x in modules for name in settings if name in vars(x)]
        tables = [vars(x)[name] for x in modules for name in ("_modules", "_parameters")]
        entries += [(table, name) for table in tables for name in table]
        self._tables, self._names = zip(*entries, strict=True)
        self._values = list(map(dict.get, self._tables, self._names))
        self._hooks = _hook_tables([x for x in modules if x is not root])
        self._weights = [value for value in self._values if isinstance(value, Tensor)]
        self._memory = [weight.detach() for weight in self._weights]  # so that no other weight gets these addresses
        self._addresses = list(map(Tensor.data_ptr, self._weights))

    def __bool__(self) -> bool:
        if any(self._hooks) or list(map(Tensor.data_ptr, self._weights)) != self._addresses:
            return False
        return all(map(operator.is_, map(dict.get, self._tables, self._names), self._values))


def _hook_tables(modules: list[nn.Module]) -> list[dict[int, Any]]:
    for_all_modules = [getattr(module_globals, f"_global{name}") for name in _HOOKS]
    return for_all_modules + [vars(module)[name] for module in modules for name in _HOOKS]


@functools.cache
def _is_copy(forward: Callable[..., object], part: str) -> bool:
    from transformers.models.llama import modeling_llama

    own, llamas = inspect.unwrap(forward), inspect.unwrap(getattr(modeling_llama, f"Llama{part}").forward)
    is_stock = all(str(getattr(x, "__module__", "")).startswith("transformers.models.") for x in (own, llamas))
    return is_stock and _instructions(own.__code__) == _instructions(llamas.__code__)


def _instructions(code: CodeType) -> object:
    return code.co_code, code.co_names, code.co_consts
