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
from indexcache.calibrate import intervals
from indexcache.calibrate.comparison import compare_retrieval, default_lengths
from indexcache.calibrate.data import spread
from indexcache.calibrate.model import CalibrationModel
from indexcache.calibrate.ranks import Ranks
from indexcache.hf.stages import run_stage
from indexcache.progress import bar
from indexcache.protocols import Decoder, Tokenizer
from indexcache.search_result import SearchResult

_POINTS = 4  # numbers of indexers at which the loss is measured, besides all of them
_OVERLAP_QUERIES = 64


@torch.no_grad()
def assess(
    model: CalibrationModel, result: SearchResult, batches: list[Tensor], tokenizer: Tokenizer, questions: int
) -> dict[str, Any]:
    """`questions` is the size of the retrieval test at each length."""
    batches, start, length = model.checked_batches(batches), result.identity["start"], batches[0].shape[1]
    path = [str(pattern) for pattern, _ in result.path if str(pattern).count("F") >= result.keep]
    searched = [start, *spread(path[:0:-1], _POINTS)[::-1]]
    curves = {"searched": searched, "uniform": [uniform(start, pattern.count("F")) for pattern in searched]}
    final = {name: patterns[-1] for name, patterns in curves.items()}

    with model.eval_mode():
        patterns = list(dict.fromkeys(curves["searched"] + curves["uniform"]))
        losses = {pattern: sample_losses(model, pattern, batches) for pattern in bar(patterns, "Held out", "pattern")}
        baseline = sample_losses(model, None, batches) if model.family.is_dense else losses[start]
        timed = {"all": start, "searched": final["searched"]} | ({"unpatched": None} if model.family.is_dense else {})
        seconds, overlap = _seconds(model, timed, batches[0]), _overlap(model, start, batches[0])
    text, lengths = torch.cat([tokens[0] for tokens in batches]).tolist(), default_lengths(model, length)
    return {
        "samples": len(batches),
        "tokens": length,
        "seconds": seconds,
        "overlap": overlap,
        **{name: [_point(pattern, losses[pattern], losses[start]) for pattern in curves[name]] for name in curves},
        "baseline": {"name": model.baseline_name, "loss": statistics.fmean(baseline)},
        "added_loss": intervals.of_losses(losses[final["searched"]], baseline),
        "against_uniform": intervals.of_losses(losses[final["searched"]], losses[final["uniform"]]),
        "retrieval": compare_retrieval(model, final, text, tokenizer, lengths=lengths, questions=questions),
    }


def uniform(start: str, count: int) -> str:
    """`count` of the Full layers of `start`: every Nth if that gives so many, and otherwise evenly spaced."""
    places = [place for place, letter in enumerate(start) if letter == "F"]
    every = places[:: math.ceil(len(places) / count)]
    chosen = every if len(every) == count else spread(places, count)
    return "".join("F" if place in chosen else "S" for place in range(len(start)))


@torch.no_grad()
def sample_losses(model: CalibrationModel, pattern: str | None, batches: list[Tensor]) -> list[float]:
    """Each batch's mean loss under a pattern, or in the baseline model. The ranks share the work."""
    decoder, ranks = _decoder(model, pattern), Ranks.current()
    means = torch.zeros(len(batches), dtype=torch.float64)
    for number in range(ranks.rank, len(batches), ranks.count):
        hidden = decoder(input_ids=batches[number], use_cache=False)[0]
        means[number] = torch.cat(list(model.token_losses(hidden, batches[number]))).cpu().double().mean()
    return ranks.sum(means).tolist()


def _decoder(model: CalibrationModel, pattern: str | None) -> Decoder:
    if pattern is None:
        model.set_baseline()
    else:
        model.set_pattern(pattern)
    assert model.layout.decoder is not None
    return model.layout.decoder


def _point(pattern: str, losses: list[float], all_full: list[float]) -> dict[str, Any]:
    error = intervals.standard_error(losses, all_full)
    return {"pattern": pattern, "loss": statistics.fmean(losses), "standard_error": error}


def _seconds(model: CalibrationModel, patterns: dict[str, str | None], tokens: Tensor) -> dict[str, float]:
    """Of the decoder's forward pass, taken in turn."""
    times: dict[str, list[float]] = {name: [] for name in patterns}
    for name in [*patterns] * 3:
        decoder, started = _decoder(model, patterns[name]), time.perf_counter()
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
