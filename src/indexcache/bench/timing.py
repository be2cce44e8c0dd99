"""Timing contenders in turn, so that a noisy machine slows them all alike."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

OURS = "indexcache"
STOCK = "stock transformers"
MM = "torch.mm"
_SHORT_CALL = 1e-3  # seconds; below this, the host's time would show

Contenders = dict[str, Callable[..., Any]]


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


Case = Callable[[], list[Result]]


@dataclass(frozen=True)
class Setting:
    device: torch.device
    dtype: torch.dtype
    quick: bool
    tokens: int | None = None

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device).to(self.dtype)

    def clock(self) -> float:
        if self.device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()

    def race(self, contenders: Mapping[str, Callable[..., Any]], inputs: Sequence[Any]) -> dict[str, float]:
        """Each contender's median seconds a call. The inputs rotate: a repeated one looks up to twice as fast."""
        rounds, turn = (1, 0.0) if self.quick else (7, 0.05)
        times: dict[str, list[float]] = {name: [] for name in contenders}
        calls = 0
        for _ in range(rounds + 1):
            for name, run in contenders.items():
                if sum(times[name][1:]) > 1.5 and len(times[name]) > 3:
                    continue  # three rounds are enough for a slow peer
                # A GPU's calls return at once, so a turn of the host's time could queue minutes of its work.
                limit = math.inf if self.device.type == "cpu" else turn / min(times[name], default=math.inf)
                count, started = 0, self.clock()
                while not count or (count < limit and time.perf_counter() - started < turn):
                    run(inputs[(calls + count) % len(inputs)])
                    count += 1
                times[name].append((self.clock() - started) / count)
                calls += count
        return {name: statistics.median(values[1:]) for name, values in times.items()}  # the first round warms up

    def race_kernels(self, contenders: Contenders, inputs: Sequence[Any]) -> dict[str, float]:
        """As `race`, for calls that change nothing. Short ones replay CUDA graphs, as an engine's decode steps do."""
        seconds = self.race(contenders, inputs)
        if self.device.type != "cuda" or min(seconds.values()) > _SHORT_CALL:
            return seconds
        graphs = {name: _capture(run, inputs) for name, run in contenders.items() if name != MM}
        replays = {name: _replayer(graph) for name, graph in graphs.items() if graph is not None}
        return {
            **{name if name in (MM, *replays) else f"{name}, eager": eager for name, eager in seconds.items()},
            **{name: total / len(inputs) for name, total in self.race(replays, [None]).items()},
        }

    def contest(
        self, result: Result, contenders: Contenders, inputs: Sequence[Any], error: Callable[[Any], float]
    ) -> list[Result]:
        """Fills in `result`. `error` judges an answer to the first input. A peer that fails is skipped."""
        for name, run in list(contenders.items()):
            try:
                if not math.isfinite(found := error(run(inputs[0]))):
                    raise ArithmeticError(f"the answer of {name} is not finite")
                result.errors[name] = found
            except Exception as failure:
                if name.startswith(OURS):
                    raise
                result.skipped[name] = f"{type(failure).__name__}: {failure}".splitlines()[0][:80]
                del contenders[name]
        if result.flops is None:
            result.seconds = self.race_kernels(contenders, inputs)
            return [result]
        size = 128 if self.quick else 2048 if self.device.type == "cpu" else 8192
        a, b = self.randn(size, size), self.randn(size, size)
        result.seconds = self.race_kernels({MM: lambda _: a @ b, **contenders}, inputs)
        result.mm_rate = 2 * size**3 / result.seconds.pop(MM)
        return [result]


def _capture(run: Callable[[Any], Any], inputs: Sequence[Any]) -> torch.cuda.CUDAGraph | None:
    """One call for each input. None for a call that waits for the device, which a graph cannot hold."""
    for x in inputs:
        run(x)  # whatever is compiled or cached at first use
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph):
            for x in inputs:
                run(x)
    except RuntimeError:
        return None
    return graph


def _replayer(graph: torch.cuda.CUDAGraph) -> Callable[[Any], None]:
    return lambda _: graph.replay()


def crossover(lengths: Sequence[float], gains: Sequence[float]) -> float | None:
    """The length at which a speed-up last rises through 1, interpolated on logarithmic scales."""
    crossing = None
    for (short, before), (long, after) in itertools.pairwise(zip(lengths, map(math.log, gains), strict=True)):
        if before <= 0 < after:
            crossing = short * (long / short) ** (before / (before - after))
    return crossing
