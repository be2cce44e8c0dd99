"""The order of a search's measurements, on losses that are made up."""

import random

import pytest

from indexcache import SearchResult
from indexcache.calibrate.search import schedule
from indexcache.calibrate.search.greedy import paper_passes
from indexcache.calibrate.sweep.run import lane_counts


def _local_losses(depth, seed):
    """Each Shared layer adds a cost of its own for each source, which grows with their distance."""
    seeded = random.Random(seed)
    weights = [seeded.lognormvariate(0, 1.5) for _ in range(depth)]
    costs = [[weights[layer] * seeded.random() * (layer - source) for source in range(layer)] for layer in range(depth)]
    return lambda pattern: sum(costs[x][pattern.rfind("F", 0, x)] for x in range(depth) if pattern[x] == "S")


def _search(depth, keep, loss, exact=False, result=None):
    result, sweeps = result or SearchResult(keep, {"start": "F" * depth, "pinned": [0], "exact": exact}), 0
    while not result.finished:
        sweep, sweeps = schedule.next_sweep(result), sweeps + 1
        schedule.record(result, sweep, {pattern: loss(pattern) for pattern in sweep.patterns})
        result.layer_passes += sum(lane_counts(sweep.patterns, range(depth), depth))
    return result, sweeps


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("depth", "keep"), [(30, 8), (61, 15), (78, 20)])
def test_the_default_is_nearly_the_exact_search_for_a_fifth_of_the_work(depth, keep, seed):
    loss = _local_losses(depth, seed)
    (result, sweeps), (exact, _) = _search(depth, keep, loss), _search(depth, keep, loss, exact=True)
    assert result.loss < 1.15 * exact.loss
    assert sweeps < 25
    assert result.layer_passes < 0.22 * paper_passes(result, depth)
    assert [(str(x).count("F"), found) for x, found in result.path] == [
        (depth - step, pytest.approx(loss(str(x)))) for step, (x, _) in enumerate(result.path)
    ]


def test_a_finished_search_goes_on_to_fewer_layers():
    loss = _local_losses(20, 0)
    result, _ = _search(20, 10, loss)
    result.keep = 5
    assert str(_search(20, 5, loss, result=result)[0].pattern).count("F") == 5


def test_a_layer_that_ruins_the_model_goes_last():
    result, _ = _search(6, 1, lambda pattern: float("nan") if pattern[3] == "S" else pattern.count("S"))
    assert str(result.path[-2][0]) == "FSSFSS"
