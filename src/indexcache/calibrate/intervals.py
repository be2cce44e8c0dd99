"""The difference between two models on the same samples, with its uncertainty. Imports no torch."""

import math
import statistics
from collections.abc import Sequence
from typing import TypedDict

_STUDENT_95 = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57}  # by degrees of freedom


class Difference(TypedDict):
    mean: float
    margin: float | None  # half the width of its 95% interval; None from a single sample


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
