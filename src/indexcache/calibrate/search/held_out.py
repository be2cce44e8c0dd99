"""What a searched pattern does on text that the search did not see."""

import math
import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from indexcache.attention.hooks import Hook
from indexcache.attention.indexing import Indexing
from indexcache.attention.sharing import ForwardPass
from indexcache.calibrate import intervals
from indexcache.calibrate.calibration_model import CalibrationModel
from indexcache.calibrate.comparison import compare_retrieval
from indexcache.calibrate.data import spread
from indexcache.calibrate.ranks import Ranks
from indexcache.calibrate.sweep.run import DEFAULT_MEMORY, Letters, sweep
from indexcache.protocols import Tokenizer
from indexcache.search_result import SearchResult

# The numbers of indexers at which the loss is measured, besides all of them. A profile is for those in a hurry.
POINTS = {"greedy": 4, "profile": 1}
_OVERLAP_QUERIES = 64


@torch.no_grad()
def assess(
    model: CalibrationModel,
    result: SearchResult,
    batches: list[Tensor],
    tokenizer: Tokenizer,
    questions: int,
    memory: int = DEFAULT_MEMORY,
) -> dict[str, Any]:
    """`questions` is the size of the retrieval test at each length."""
    batches, start, length = model.checked_batches(batches), result.identity["start"], batches[0].shape[1]
    path = [str(pattern) for pattern, _ in result.path if str(pattern).count("F") >= result.keep]
    searched = [start, *spread(path[:0:-1], POINTS[result.method])[::-1]]
    curves = {"searched": searched, "uniform": [uniform(start, pattern.count("F")) for pattern in searched]}
    final = {name: patterns[-1] for name, patterns in curves.items()}

    with model.eval_mode():
        patterns = [*curves["searched"], *curves["uniform"], model.baseline_pattern]
        losses = sample_losses(model, patterns, batches, memory)
        baseline = losses[model.baseline_pattern]
        timed = {"all": start, "searched": final["searched"]} | ({"unpatched": None} if model.family.is_dense else {})
        seconds, overlap = _seconds(model, timed, batches[0]), _overlap(model, start, batches[0])
    text = torch.cat([tokens[0] for tokens in batches]).tolist()
    lengths = [tokens for tokens in (length // 2, length) if tokens > model.dense_length]
    return {
        "samples": len(batches),
        "tokens": length,
        "seconds": seconds,
        "overlap": overlap,
        **{name: [_point(pattern, losses[pattern], losses[start]) for pattern in curves[name]] for name in curves},
        "baseline": {"name": model.baseline_name, "loss": statistics.fmean(baseline)},
        "added_loss": intervals.of_losses(losses[final["searched"]], baseline),
        "against_uniform": intervals.of_losses(losses[final["searched"]], losses[final["uniform"]]),
        "retrieval": compare_retrieval(
            model, final, text, tokenizer, lengths=lengths, questions=questions, memory=memory
        ),
    }


def uniform(start: str, count: int) -> str:
    """`count` of the Full layers of `start`: every Nth if that gives so many, and otherwise evenly spaced."""
    places = [place for place, letter in enumerate(start) if letter == "F"]
    every = places[:: math.ceil(len(places) / count)]
    chosen = every if len(every) == count else spread(places, count)
    return "".join("F" if place in chosen else "S" for place in range(len(start)))


def sample_losses(
    model: CalibrationModel, patterns: Sequence[Letters], batches: list[Tensor], memory: int = DEFAULT_MEMORY
) -> dict[Letters, list[float]]:
    """Each batch's mean loss under each pattern. The ranks share the work."""
    ranks = Ranks.current()
    own = [batches[number] for number in ranks.share(len(batches))]

    def mean_loss(number: int, hidden: Tensor) -> float:
        return float(torch.cat(list(model.token_losses(hidden, own[number]))).cpu().double().mean())

    found = sweep(model, own, patterns, mean_loss, memory, "Held out")
    return dict(zip(found, ranks.gather(list(found.values()), len(batches)), strict=True))


def _point(pattern: str, losses: list[float], all_full: list[float]) -> dict[str, Any]:
    error = intervals.standard_error(losses, all_full)
    return {"pattern": pattern, "loss": statistics.fmean(losses), "standard_error": error}


def _seconds(model: CalibrationModel, patterns: dict[str, str | None], tokens: Tensor) -> dict[str, float]:
    """Of the decoder's forward pass, taken in turn."""
    times: dict[str, list[float]] = {name: [] for name in patterns}
    for name in [*patterns] * (1 if model.is_streamed else 3):
        model.set_letters(patterns[name])
        started = time.perf_counter()
        model.layout.whole_decoder(input_ids=tokens, use_cache=False)[0][0, 0].tolist()  # waits for the device
        times[name].append(time.perf_counter() - started)
    return {name: statistics.median(values) for name, values in times.items()}


def _overlap(model: CalibrationModel, start: str, tokens: Tensor) -> dict[str, Any]:
    """The share of one layer's keys that another selects too, for queries in the second half of a sample."""
    length = tokens.shape[1]
    marker = _KeyMarker(spread(range(length // 2, length), _OVERLAP_QUERIES))
    model.set_pattern(start)
    model.runner.run(range(model.depth), tokens, None, ForwardPass(marker))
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
