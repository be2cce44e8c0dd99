"""The difference between two models on the same samples, with its uncertainty. Imports no torch."""

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import TypedDict

DEFAULT_SHARE = 0.95

_MAX_QUESTIONS = 100_000  # that anybody would ask
_STUDENT_95 = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57}  # by degrees of freedom


class Difference(TypedDict):
    mean: float
    margin: float | None  # half the width of its 95% interval; None from a single sample


class Standing(TypedDict):
    """Whether a model finds at least `share` as many answers as its baseline does, on the same questions."""

    share: float
    lost: int  # questions that only the baseline answers
    gained: int
    is_reached: bool | None  # with 95% confidence; None while that is in doubt
    more_questions: int | None  # that would settle a doubt if they went as these did; None if too many would


def standard_error(values: Sequence[float], baseline: Sequence[float]) -> float | None:
    """Samples differ far more than patterns do, so the error is that of the difference on each sample."""
    differences = [value - base for value, base in zip(values, baseline, strict=True)]
    return statistics.stdev(differences) / math.sqrt(len(differences)) if len(differences) > 1 else None


def of_losses(losses: Sequence[float], baseline: Sequence[float]) -> Difference:
    mean, error = statistics.fmean(losses) - statistics.fmean(baseline), standard_error(losses, baseline)
    if error is None:
        return Difference(mean=mean, margin=None)
    freedom = len(losses) - 1
    return Difference(mean=mean, margin=error * _STUDENT_95.get(freedom, 1.96 + 2.4 / freedom + 3 / freedom**2))


def of_shares(found: Sequence[bool], baseline: Sequence[bool]) -> Difference:
    """In the share of questions answered. Half a question is added to each outcome, so agreement is not certainty."""
    pairs = list(zip(found, baseline, strict=True))
    gained, lost, count = pairs.count((True, False)) + 0.5, pairs.count((False, True)) + 0.5, len(pairs) + 2
    error = math.sqrt(gained + lost - (gained - lost) ** 2 / count) / count
    return Difference(mean=(gained - lost) / len(pairs), margin=1.96 * error)


def standing(found: Sequence[bool], baseline: Sequence[bool], share: float) -> Standing:
    pairs = list(zip(found, baseline, strict=True))
    counts = {outcome: pairs.count(outcome) for outcome in itertools.product((False, True), (False, True))}

    def verdict(questions: int) -> bool | None:
        """By the interval of the mean of found - share * baseline, with half a question added to each outcome."""
        scaled = [(own - share * other, count * questions / len(pairs) + 0.5) for (own, other), count in counts.items()]
        mean = sum(value * count for value, count in scaled) / (questions + 2)
        error = math.sqrt(sum((value - mean) ** 2 * count for value, count in scaled)) / (questions + 2)
        return mean > 0 if abs(mean) > 1.96 * error else None

    enough = len(pairs)
    while enough < _MAX_QUESTIONS and verdict(enough) is None:
        enough += 1 + enough // 20
    return Standing(
        share=share,
        lost=counts[False, True],
        gained=counts[True, False],
        is_reached=verdict(len(pairs)),
        more_questions=None if verdict(enough) is None else enough - len(pairs),
    )
