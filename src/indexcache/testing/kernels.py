"""Running the contract suite on functions that stand in for the ops."""

import inspect
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from indexcache import ops
from indexcache.contract import CASES, Target

Function = Callable[..., Any]


def check_kernels(
    *,
    index_scores: Function | None = None,
    topk: Function | None = None,
    select: Function | None = None,
    sparse_attention: Function | None = None,
    device: torch.device | str = "cpu",
    trials: int = 20,
) -> dict[str, int]:
    """Runs the cases that indexcache's own back ends pass, on functions with the signatures of its ops.

    A function declines a call by lacking one of its keywords, or by raising `NotImplementedError`. One whose result has
    no gradient declines the cases that need it. A case of random inputs is tried up to `trials` times.

    Returns, for each case that reached a function, how many trials passed: 0 if all were declined. Raises an
    `AssertionError` that lists each failed case with its last call, or that says that a function was never checked.
    """
    given = {ops.index_scores: index_scores, ops.topk: topk, ops.select: select, ops.sparse_attention: sparse_attention}
    functions: dict[Any, Function] = {op: function for op, function in given.items() if function is not None}
    _check_arguments(functions, trials)

    passed: dict[str, int] = {}
    failures: dict[str, _Trial] = {}
    checked: set[Function] = set()
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        for name, case in CASES.items():
            seed, count = 0, 1
            while seed < min(count, trials):
                trial = _Trial(seed)
                try:
                    case(_StandIns("reference", torch.device(device), functions=functions, trial=trial))
                except Exception as error:
                    trial.error = error
                if not trial.calls:
                    break  # the case is about other ops
                passed[name] = passed.get(name, 0) + (trial.error is None)
                if trial.error is None:
                    checked.update(trial.ops)
                elif not isinstance(trial.error, _DeclinedError):
                    failures[name] = trial
                    break
                seed, count = seed + 1, trial.count

    if failures:
        raise AssertionError(_report(failures)) from next(iter(failures.values())).error
    if unchecked := [op.__name__ for op in functions if op not in checked]:
        raise AssertionError(f"{unchecked[0]} declined a call in every case, so nothing about it was checked")
    return passed


class _DeclinedError(Exception):
    pass


@dataclass
class _Trial:
    """One run of one case."""

    seed: int
    count: int = 1  # the trials that the case has
    ops: set[Function] = field(default_factory=set)  # those that a stand-in was asked for
    calls: list[str] = field(default_factory=list)
    error: Exception | None = None


@dataclass(frozen=True, kw_only=True)
class _StandIns(Target):
    """A case sees one trial at a time, so that a declined call ends no other."""

    functions: dict[Any, Function]
    trial: _Trial

    def __call__(self, op: Function, *args: Any, **kwargs: Any) -> Any:
        def stand_in(*args: Any, backend: str, **kwargs: Any) -> Any:
            call = inspect.signature(op).bind(*args, **kwargs)
            options = {name: value for name, value in call.kwargs.items() if value is not None and value is not False}
            return self._serve(op, call.args, options)

        if op in self.functions:
            return super().__call__(stand_in, *args, **kwargs)
        if op is ops.select and ops.index_scores in self.functions:
            return self._select_by_scores(*args, **kwargs)
        return super().__call__(op, *args, **kwargs)

    def trials(self, count: int) -> Iterator[random.Random]:
        self.trial.count = max(self.trial.count, count)
        torch.manual_seed(self.trial.seed)
        yield random.Random(self.trial.seed)

    def _serve(self, op: Function, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        function = self.functions[op]
        shown = [*map(_show, args), *(f"{name}={_show(value)}" for name, value in options.items())]
        self.trial.ops.add(op)
        self.trial.calls.append(f"{op.__name__}({', '.join(shown)})")
        if not _accepts(function, options):
            raise _DeclinedError
        try:
            result = function(*args, **options)
        except NotImplementedError as error:
            raise _DeclinedError from error
        first = result if isinstance(result, Tensor) else result[0]
        wants_gradient = any(isinstance(x, Tensor) and x.requires_grad for x in (*args, *options.values()))
        if wants_gradient and first.is_floating_point() and not first.requires_grad:
            raise _DeclinedError
        return result

    def _select_by_scores(self, q: Tensor, k: Any, weights: Tensor, top_k: int, **options: Any) -> Tensor:
        """Cases expect a selection to be exactly the top k of the scores, whose last bits are the stand-in's own."""
        order, offset = options.pop("order", "position"), options.pop("offset", 0)
        columns = ops.topk(self(ops.index_scores, q, k, weights, **options), top_k, order=order)
        candidates = options.get("candidates")
        chosen = columns
        if candidates is not None and candidates.numel():
            chosen = candidates.gather(-1, columns.clamp_min(0).long()).int()
        return (chosen + offset).where(columns >= 0, -1)


def _check_arguments(functions: dict[Any, Function], trials: int) -> None:
    if not functions:
        raise ValueError("give at least one of index_scores, topk, select and sparse_attention")
    for op, function in functions.items():
        if not callable(function):
            raise TypeError(f"{op.__name__} must be a function, not {type(function).__name__}")
    if ops.select in functions and ops.index_scores not in functions:
        raise ValueError("select is judged by its own index_scores; without those, use assert_same_selection")
    ops.arguments.integer("trials", trials, least=1)


def _accepts(function: Function, options: dict[str, Any]) -> bool:
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # a compiled extension's function need not have a signature
        return True
    return options.keys() <= parameters.keys() or any(x.kind == x.VAR_KEYWORD for x in parameters.values())


def _show(value: Any) -> str:
    if isinstance(value, Tensor):
        strides = "" if value.is_contiguous() else f" with strides {list(value.stride())}"
        return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}{strides}"
    return "PagedCache" if isinstance(value, ops.PagedCache) else repr(value)


def _report(failures: dict[str, _Trial]) -> str:
    lines = [f"{len(failures)} of the contract's cases failed"]
    for name, trial in failures.items():
        cause = " ".join(str(trial.error).split())[:300]
        lines += [f"{name}, trial {trial.seed}: {type(trial.error).__name__}: {cause}", f"    after {trial.calls[-1]}"]
    return "\n".join(lines)
