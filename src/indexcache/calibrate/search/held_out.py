"""What a searched pattern does on text that the search did not see."""

import math
import statistics
import time
from typing import Any

import torch
from torch import Tensor

from indexcache.attention.hooks import Hook
from indexcache.attention.indexing import Indexing
from indexcache.attention.sharing import ForwardPass
from indexcache.calibrate.data import spread
from indexcache.calibrate.model import CalibrationModel
from indexcache.calibrate.ranks import Ranks
from indexcache.calibrate.search.evaluator import PatternEvaluator
from indexcache.hf.stages import run_stage
from indexcache.progress import bar
from indexcache.search_result import SearchResult

_POINTS = 4  # numbers of indexers at which the loss is measured, besides all of them
_OVERLAP_QUERIES = 64


@torch.no_grad()
def assess(model: CalibrationModel, result: SearchResult, batches: list[Tensor]) -> dict[str, Any]:
    batches, start = model.checked_batches(batches), result.identity["start"]
    path = [str(pattern) for pattern, _ in result.path if str(pattern).count("F") >= result.keep]
    searched = [start, *spread(path[:0:-1], _POINTS)[::-1]]
    curves = {"searched": searched, "uniform": [uniform(start, pattern.count("F")) for pattern in searched]}
    with model.eval_mode():
        patterns = list(dict.fromkeys(curves["searched"] + curves["uniform"]))
        losses = {pattern: sample_losses(model, pattern, batches) for pattern in bar(patterns, "Held out", "pattern")}
        report = {
            "samples": len(batches),
            "tokens": batches[0].shape[1],
            "seconds": _seconds(model, {"all": start, "searched": path[-1]}, batches[0]),
            "overlap": _overlap(model, start, batches[0]),
        }
    points = {name: [_point(pattern, losses[pattern], losses[start]) for pattern in curves[name]] for name in curves}
    return {**report, **points}


def uniform(start: str, count: int) -> str:
    """`count` of the Full layers of `start`: every Nth if that gives so many, and otherwise evenly spaced."""
    places = [place for place, letter in enumerate(start) if letter == "F"]
    every = places[:: math.ceil(len(places) / count)]
    chosen = every if len(every) == count else spread(places, count)
    return "".join("F" if place in chosen else "S" for place in range(len(start)))


def sample_losses(model: CalibrationModel, pattern: str, batches: list[Tensor]) -> list[float]:
    sums = PatternEvaluator(model, batches, Ranks.current(), memory=0).summed_losses(pattern, pattern)
    return [total / tokens[:, 1:].numel() for total, tokens in zip(sums, batches, strict=True)]


def _point(pattern: str, losses: list[float], baseline: list[float]) -> dict[str, Any]:
    """Samples differ far more than patterns do, so the error is that of the difference on each sample."""
    added = [loss - base for loss, base in zip(losses, baseline, strict=True)]
    error = statistics.stdev(added) / math.sqrt(len(added)) if len(added) > 1 else None
    return {"pattern": pattern, "loss": statistics.fmean(losses), "standard_error": error}


def _seconds(model: CalibrationModel, patterns: dict[str, str], tokens: Tensor) -> dict[str, float]:
    """Of the decoder's forward pass, taken in turn."""
    times: dict[str, list[float]] = {name: [] for name in patterns}
    for name in [*patterns] * 3:
        decoder = model.set_pattern(patterns[name]).decoder
        started = time.perf_counter()
        decoder(input_ids=tokens, use_cache=False)[0][0, 0].tolist()  # waits for the device
        times[name].append(time.perf_counter() - started)
    return {name: statistics.median(values) for name, values in times.items()}


def _overlap(model: CalibrationModel, start: str, tokens: Tensor) -> dict[str, Any]:
    """The share of one layer's keys that another selects too, for queries in the second half of a sample."""
    length = tokens.shape[1]
    marker = _KeyMarker(spread(range(length // 2, length), _OVERLAP_QUERIES))
    run_stage(model.set_pattern(start), range(model.depth), tokens, None, ForwardPass(marker))
    marks = list(marker.marks.values())
    shares = [[round(int((own & other).sum()) / int(own.sum()), 3) for other in marks] for own in marks]
    return {"layers": list(marker.marks), "shares": shares}


class _KeyMarker(Hook):
    """Notes, for each Full layer, which keys some queries of the first row select."""

    def __init__(self, queries: list[int]) -> None:
        self._queries = queries
        self.marks: dict[int, Tensor] = {}  # bool [queries, keys]

    def select(self, indexing: Indexing) -> Tensor:
        selected = indexing.run()
        marks = torch.zeros(len(self._queries), int(indexing.ends.max()) + 1, dtype=torch.bool)
        marks.scatter_(1, selected[0, self._queries].cpu().long() + 1, True)  # column 0 takes the -1s
        self.marks[indexing.plan.layer] = marks[:, 1:]
        return selected
