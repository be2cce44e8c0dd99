"""What every part shares: its records, and timing contenders in turn, so that a noisy machine slows them all alike."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from indexcache.bench.memory import peak_memory

OURS = "indexcache"
STOCK = "stock transformers"
MM = "torch.mm"
_SHORT_CALL = 1e-3  # seconds; below this, the host's time would show

Contenders = dict[str, Callable[..., Any]]
Name = TypeVar("Name")


@dataclass
class Result:
    work: str
    shape: str
    seconds: dict[str, float] = field(default_factory=dict)  # by contender
    flops: float | None = None
    moved_bytes: float | None = None
    mm_rate: float | None = None  # FLOP/s of a large matrix product in the same race
    peak_bytes: dict[str, int] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)  # a relative error, or the share of indices missed
    skipped: dict[str, str] = field(default_factory=dict)  # contenders that did not run, and why
    figures: dict[str, float] = field(default_factory=dict)


@dataclass
class Case:
    """One op at one shape. `bench`, `check` and `tune` all take the same record."""

    result: Result  # named, and still to be filled
    inputs: Sequence[Any]
    contenders: Contenders  # each takes one of the inputs
    error: Callable[[Any], float]  # of an answer to the first input

    def ours(self) -> Contenders:
        return {name: run for name, run in self.contenders.items() if name.startswith(OURS)}


class Turns(NamedTuple):
    rounds: int
    warm_ups: int = 0  # earlier rounds, which are not counted
    in_a_row: int = 1  # turns that a contender takes in each round
    seconds: float = 0.0  # a turn repeats its call for this long
    enough: float = math.inf  # a slow contender stops after three rounds if they took this many seconds


@dataclass(frozen=True)
class Setting:
    device: torch.device
    dtype: torch.dtype
    quick: bool = False
    tokens: int | None = None
    backend: str | None = None

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device).to(self.dtype)

    def clock(self) -> float:
        if self.device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()

    def times(
        self, contenders: Mapping[Name, Callable[..., Any]], inputs: Sequence[Any], turns: Turns
    ) -> dict[Name, list[float]]:
        """The seconds a call in each of a contender's turns. Inputs rotate: a repeated one looks twice as fast."""
        times: dict[Name, list[float]] = {name: [] for name in contenders}
        rotating, uncounted = itertools.cycle(inputs), turns.warm_ups * turns.in_a_row
        for _, name, _ in itertools.product(range(turns.warm_ups + turns.rounds), contenders, range(turns.in_a_row)):
            counted, run = times[name][uncounted:], contenders[name]
            if len(counted) >= 3 and sum(counted) > turns.enough:
                continue
            # A GPU's calls return at once, so a turn of the host's time could queue minutes of its work.
            limit = math.inf if self.device.type == "cpu" else turns.seconds / min(times[name], default=math.inf)
            count, started = 0, self.clock()
            while not count or (count < limit and time.perf_counter() - started < turns.seconds):
                run(next(rotating))
                count += 1
            times[name].append((self.clock() - started) / count)
        return {name: values[uncounted:] for name, values in times.items()}

    def race(
        self, contenders: Mapping[Name, Callable[..., Any]], inputs: Sequence[Any] = (None,), turns: Turns | None = None
    ) -> dict[Name, float]:
        """Each contender's median seconds a call. The default turns suit calls that can be repeated at will."""
        default = Turns(1, warm_ups=1) if self.quick else Turns(7, warm_ups=1, seconds=0.05, enough=1.5)
        return {name: statistics.median(x) for name, x in self.times(contenders, inputs, turns or default).items()}

    def race_kernels(self, contenders: Contenders, inputs: Sequence[Any]) -> dict[str, float]:
        """As `race`, for calls that change nothing. Short ones replay CUDA graphs, as an engine's decode steps do."""
        seconds = self.race(contenders, inputs)
        if self.device.type != "cuda" or min(seconds.values()) > _SHORT_CALL:
            return seconds
        replays = {name: replay for name, run in contenders.items() if name != MM and (replay := _graph(run, inputs))}
        return {
            **{name if name in (MM, *replays) else f"{name}, eager": eager for name, eager in seconds.items()},
            **{name: total / len(inputs) for name, total in self.race(replays, [None]).items()},
        }

    def measure(self, case: Case) -> Result:
        """Judges each contender's answer, and races them. A peer that fails is skipped."""
        result, contenders = case.result, {}
        for name, run in case.contenders.items():
            try:
                if not math.isfinite(found := case.error(run(case.inputs[0]))):
                    raise ArithmeticError(f"the answer of {name} is not finite")
                result.errors[name], contenders[name] = found, run
            except Exception as failure:
                if name.startswith(OURS):
                    raise
                result.skipped[name] = f"{type(failure).__name__}: {failure}".splitlines()[0][:80]
        if result.flops is None:
            result.seconds = self.race_kernels(contenders, case.inputs)
        else:
            product, flops = self.matmul(2048 if self.device.type == "cpu" else 8192)
            result.seconds = self.race_kernels({MM: product, **contenders}, case.inputs)
            result.mm_rate = flops / result.seconds.pop(MM)
        return result

    def once(self, result: Result, name: str, run: Callable[..., Any], *arguments: Any) -> Any:
        """Makes a call that is too long to repeat, notes its time and peak memory, and returns its answer."""
        with peak_memory(self.device) as peak:
            started = self.clock()
            answer = run(*arguments)
            result.seconds[name] = self.clock() - started
        result.peak_bytes[name] = peak.bytes
        return answer

    def warm_up_part(self, prompt: Tensor) -> Tensor:
        """The tokens to run ahead of a timed prompt [B,T,...]. A GPU needs all, since it compiles for their shape."""
        return prompt[:, :16] if self.device.type == "cpu" else prompt

    def matmul(self, size: int = 2048) -> tuple[Callable[[Any], Tensor], int]:
        """The contender that rates are compared with, and its FLOPs."""
        size = 128 if self.quick else size
        a, b = self.randn(size, size), self.randn(size, size)
        return lambda _: a @ b, 2 * size**3


def relative_error(exact: Tensor, answer: Tensor) -> float:
    """Over the rows that `exact` has."""
    return float((answer[: len(exact)].float() - exact.float()).norm() / exact.float().norm())


def _graph(run: Callable[[Any], Any], inputs: Sequence[Any]) -> Callable[[Any], None] | None:
    """Replays one call for each input. None for a call that waits for the device, which a CUDA graph cannot hold."""
    for x in inputs:
        run(x)  # whatever is compiled or cached at first use
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph):
            for x in inputs:
                run(x)
    except RuntimeError:
        return None
    return lambda _: graph.replay()
