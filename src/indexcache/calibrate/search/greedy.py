"""The greedy method of the IndexCache paper: one layer at a time becomes Shared, the one that adds the least loss."""

from collections.abc import Callable

from indexcache.calibrate.calibration_model import CalibrationModel
from indexcache.calibrate.search import schedule
from indexcache.calibrate.search.evaluator import PatternEvaluator
from indexcache.calibrate.sweep.run import lane_counts
from indexcache.progress import bar
from indexcache.search_result import SearchResult


def finish(
    model: CalibrationModel, result: SearchResult, evaluator: PatternEvaluator, save: Callable[[], None]
) -> None:
    """Extends `result` by one sweep after another, and calls `save` after each."""
    with bar(None, "Searching", "layer", max(0, result.identity["start"].count("F") - result.keep)) as progress:
        while not result.finished:
            sweep = schedule.next_sweep(result)
            schedule.record(result, sweep, evaluator.losses(sweep.patterns))
            result.layer_passes += sum(lane_counts(sweep.patterns, model.indexed_layers, model.depth))
            save()
            progress.set_postfix_str(f"loss {result.path[-1][1]:.4f}, {result.layer_passes} passes", refresh=False)
            progress.update(len(result.path) - 1 - progress.n)


def paper_passes(result: SearchResult, depth: int) -> int:
    """The layer passes for each sample that the paper's search takes: a whole forward for every trial."""
    counts = [str(pattern).count("F") for pattern, _ in result.path]
    return depth * sum(count - len(result.identity["pinned"]) for count in counts if count > result.keep)
