"""Timing the candidate tiles on a device, and choosing the fastest that keep the contract there."""

import math
import statistics
from dataclasses import dataclass
from typing import Any
from unittest import mock

from indexcache.backends import triton
from indexcache.backends.interface import BuildError
from indexcache.backends.triton import tile_sizes
from indexcache.backends.triton.candidates import CANDIDATES, Tile
from indexcache.bench.harness import Case, Setting
from indexcache.bench.kernels import device_check
from indexcache.contract import CASES, Target
from indexcache.progress import bar

_WORTHWHILE = 0.97  # of the default's time: a smaller gain may be noise
_ATTENTION_CASES = ("attention.production_and_odd_shapes", "schedules.prefill_and_decode_attention_agree")
# The contract's cases that reach each kind of tile.
CHECKS = {
    "scores": ("schedules.prefill_and_decode_scores_agree", "scores.odd_shapes"),
    "grouped_scores": ("grouped.a_row_keeps_its_bits", "pooled.a_row_keeps_its_bits"),
    "logits": _ATTENTION_CASES,
    "values": _ATTENTION_CASES,
}
# One tile serves prefill and decode, since a row's bits must not depend on its batch. So both are timed.
_TIMED = {
    "scores": ("scores_prefill", "scores_decode"),
    "grouped_scores": ("grouped_scores", "grouped_scores_decode"),
    "logits": ("attention_prefill", "attention_decode"),
    # With GLM-5's heads a tile has more columns, and may no longer fit in shared memory.
    "values": ("attention_prefill", "attention_decode", "glm5_attention_prefill", "glm5_attention_decode"),
}


@dataclass
class Trial:
    tile: Tile
    seconds: float | None  # the geometric mean over the calls timed
    failure: str | None = None
    chosen: bool = False


def tune(setting: Setting, kinds: list[str]) -> dict[str, list[Trial]]:
    """Chooses each kind of tile in turn, with the earlier choices in place. The default's trial is first."""
    architecture, found = triton.architecture(setting.device), {}
    best = tile_sizes.tiles_for(architecture)

    def with_tile(kind: str, tile: Any) -> dict[str, tile_sizes.Tiles]:
        return {architecture: best._replace(**{kind: tile})}

    for kind in kinds:
        default = getattr(tile_sizes.default_tiles(architecture), kind)
        cases, trials = [device_check.cases(setting)[name]() for name in _TIMED[kind]], []
        for tile in bar(dict.fromkeys([default, *CANDIDATES[kind]]), f"Timing {kind}", "tile"):
            with mock.patch.dict(tile_sizes.IN_USE, with_tile(kind, tile)):
                trials.append(_time(setting, tile, cases))
        chosen = trials[0]
        for trial in _faster_than_default(trials):
            with mock.patch.dict(tile_sizes.IN_USE, with_tile(kind, trial.tile)):
                trial.failure = _breach(setting, kind)
            if trial.failure is None:
                chosen = trial
                break
        chosen.chosen, found[kind] = True, trials
        best = with_tile(kind, chosen.tile)[architecture]
    return found


def _time(setting: Setting, tile: Tile, cases: list[Case]) -> Trial:
    try:
        seconds = [time for case in cases for time in setting.race_kernels(case.ours(), case.inputs).values()]
    except BuildError as error:
        return Trial(tile, None, str(error))
    return Trial(tile, statistics.geometric_mean(seconds))


def _faster_than_default(trials: list[Trial]) -> list[Trial]:
    """The fastest first."""
    ranked = [(trial.seconds or math.inf, trial) for trial in trials]
    limit = _WORTHWHILE * ranked[0][0]
    return [trial for seconds, trial in sorted(ranked, key=lambda pair: pair[0]) if seconds < limit]


def _breach(setting: Setting, kind: str) -> str | None:
    """How the tiles in use break the contract on this device, if they do."""
    target = Target("triton", setting.device, emulated=triton.is_interpreting(setting.device), brief=True)
    for name in CHECKS[kind]:
        try:
            CASES[name](target)
        except (AssertionError, BuildError) as error:
            return f"{name}: {error}"
    return None
