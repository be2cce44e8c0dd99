"""Which patterns each sweep of a search measures. It follows from the saved search alone. Imports no torch.

The paper measures every Full layer at every step. But the cost of making one Shared hangs mostly on two others: the
Full layer before it, whose indices it would take, and the one after it, where that would end. So the default search
measures a layer again when one of those has gone, or when it is among the cheapest. While many layers remain, it also
takes several steps in a sweep, of layers that are not next to each other.

To refine a profile, the path follows the profile's patterns until the last steps, which are the ones that cost most.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from indexcache.pattern import Pattern
from indexcache.search_result import SearchResult

_RUINED = 1e30  # stands for a loss that is not finite, which JSON cannot hold
_LAYERS_FOR_A_STEP = 9  # of those that are Full, for each step that a sweep takes
_LAYERS_FOR_A_TRIAL = 4
_MIN_TRIALS = 7
_REFINED_FROM = 1.5  # times the Full layers that are to be kept


class Sweep(NamedTuple):
    steps: list[str]  # the patterns that extend the path
    base: str  # the last pattern of the path, once they have
    trials: dict[int, str]  # by place: `base` with that letter made S
    known: dict[str, float]  # the loss of a step that was a trial of the sweep before
    rivals: list[str]  # in the last sweep: the profile's result, which takes the place of `base` if it is better

    @property
    def patterns(self) -> list[str]:
        """Those to measure."""
        return [*(step for step in self.steps if step not in self.known), *self.trials.values(), *self.rivals]


def next_sweep(result: SearchResult) -> Sweep:
    path = [str(pattern) for pattern, _ in result.path]
    start, *profiled = result.identity.get("profiled", [result.identity["start"]])
    opening = [start, *(x for x in profiled if x.count("F") >= _REFINED_FROM * result.keep)]
    steps = _next_steps(result, path) if path else opening
    known = {x: loss for x, loss in _latest_trials(result).items() if x in steps}
    path += steps
    base = path[-1]
    if (count := base.count("F")) <= result.keep:
        return Sweep(steps, base, {}, known, [x for x in profiled if x.count("F") == count and x != base])

    unknown = _unknown(result, path)
    older = [place for place in _by_cost(result, base) if place not in unknown and result.costs[place][1] < len(path)]
    room = max(_MIN_TRIALS, count // _LAYERS_FOR_A_TRIAL) - len(unknown)
    trials = {place: _shared(base, place) for place in sorted(unknown + older[: max(0, room)])}
    return Sweep(steps, base, trials, known, [])


def record(result: SearchResult, sweep: Sweep, losses: Mapping[str, float]) -> None:
    """Adds a sweep's measurements to the search."""
    if not result.path and not math.isfinite(losses[sweep.base]):
        raise ValueError(f"the loss is {losses[sweep.base]}; the model's weights or activations are not finite")
    finite = sweep.known | {pattern: loss if math.isfinite(loss) else _RUINED for pattern, loss in losses.items()}
    result.path += [(Pattern(pattern), finite[pattern]) for pattern in sweep.steps]
    for rival in sweep.rivals:
        if finite[rival] < result.path[-1][1]:
            result.path[-1] = Pattern(rival), finite[rival]
    result.costs = {place: cost for place, cost in result.costs.items() if sweep.base[place] == "F"}
    for place, trial in sweep.trials.items():
        result.costs[place] = finite[trial] - result.path[-1][1], len(result.path)


def _latest_trials(result: SearchResult) -> dict[str, float]:
    """The losses of those that were made from the end of the path."""
    fresh = {place: cost for place, (cost, step) in result.costs.items() if step == len(result.path)}
    return {_shared(str(result.path[-1][0]), place): result.path[-1][1] + cost for place, cost in fresh.items()}


def _next_steps(result: SearchResult, path: list[str]) -> list[str]:
    """None while some cost is unknown."""
    if _unknown(result, path):
        return []
    pattern, count = path[-1], path[-1].count("F")
    wanted = 1 if result.identity["exact"] else min(max(1, count // _LAYERS_FOR_A_STEP), count - result.keep)
    steps: list[str] = []
    for place in _by_cost(result, pattern)[: 2 * wanted]:
        latest = steps[-1] if steps else pattern
        if len(steps) < wanted and _neighbours(latest, place) == _neighbours(pattern, place):
            steps.append(_shared(latest, place))
    return steps


def _unknown(result: SearchResult, path: list[str]) -> list[int]:
    """The free places whose cost has not been measured, or no longer holds at the end of the path."""

    def holds(place: int) -> bool:
        if place not in result.costs:
            return False
        then, now = path[result.costs[place][1] - 1], path[-1]
        return then == now or (not result.identity["exact"] and _neighbours(then, place) == _neighbours(now, place))

    return [place for place in _free(result, path[-1]) if not holds(place)]


def _by_cost(result: SearchResult, pattern: str) -> list[int]:
    """Later layers win ties, since their passes are shorter."""
    measured = [place for place in _free(result, pattern) if place in result.costs]
    return sorted(measured, key=lambda place: (result.costs[place][0], -place))


def _free(result: SearchResult, pattern: str) -> list[int]:
    return [place for place, letter in enumerate(pattern) if letter == "F" and place not in result.identity["pinned"]]


def _neighbours(pattern: str, place: int) -> tuple[int, int]:
    return pattern.rfind("F", 0, place), pattern.find("F", place + 1)


def _shared(pattern: str, place: int) -> str:
    return f"{pattern[:place]}S{pattern[place + 1 :]}"
