"""The profile: a table of what each layer loses by each earlier layer's indices, and the best patterns under it."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from indexcache.calibrate.calibration_model import CalibrationModel
from indexcache.calibrate.ranks import Ranks
from indexcache.calibrate.search.sensitivity import Probe, summed_changes
from indexcache.progress import bar

PASSES = 3  # through each layer: forward, forward again, and backward


def cost_table(
    model: CalibrationModel, batches: list[Tensor], answers: list[Tensor] | None, ranks: Ranks, memory: int
) -> list[list[float]]:
    """At [i][j], the mean size of the change, in nats, if indexer layer j takes the indices of i."""
    masks = answers or [torch.zeros_like(tokens, dtype=torch.bool) for tokens in batches]
    rows = zip(itertools.chain(*batches), itertools.chain(*masks), strict=True)
    with torch.inference_mode(False):
        probes = [Probe.of(tokens.clone(), mask, model.dense_length) for tokens, mask in rows]
        own = [probes[number] for number in ranks.share(len(probes))]
        model.set_pattern(model.layout.fullest_pattern())
        total = torch.zeros(len(model.indexed_layers), len(model.indexed_layers), dtype=torch.float64)
        with bar(None, "Profiling", "layer", 2 * model.depth * len(own)) as progress:
            for probe in own:
                total += summed_changes(model, probe, memory, progress.update)
    table = ranks.sum(total) / sum(len(probe.queries) for probe in probes)
    if not table.isfinite().all():
        raise ValueError("the profile is not finite, so neither are the model's weights, activations or gradients")
    return table.tolist()


def best_patterns(table: Sequence[Sequence[float]], start: str, pinned: Sequence[int]) -> list[tuple[str, float]]:
    """For each count of Full layers, from that of `start` down to the pinned ones, the cheapest pattern and its cost.

    A pattern is a row of stretches, each a Full layer and those that share it, and their costs add up.
    """
    size = len(start)
    stops = [place for place, letter in enumerate(start) if letter == "F"] + [size]
    found = []
    cheapest = {0: (0.0, "")}  # by where they stop, with as many stretches as there have been rounds
    while cheapest:
        longer: dict[int, tuple[float, str]] = {}
        for first, (cost, letters) in cheapest.items():
            last = min((place for place in pinned if place > first), default=size)
            for stop in (stop for stop in stops if first < stop <= last):
                option = cost + math.fsum(table[first][first:stop]), letters + "F".ljust(stop - first, "S")
                longer[stop] = min(longer.get(stop, option), option)
        if size in longer:
            cost, letters = longer.pop(size)
            found.append((letters, cost))
        cheapest = longer
    return found[::-1]
