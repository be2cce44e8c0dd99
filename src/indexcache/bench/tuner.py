"""Timing the candidate tiles on a device, and choosing the fastest that keep the contract there."""

import contextlib
import math
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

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
    "grouped_scores": ("grouped.a_row_keeps_its_bits",),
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


class Trial(NamedTuple):
    tile: Tile
    seconds: float | None  # the geometric mean over the calls timed
    failure: str | None = None


class Choice(NamedTuple):
    default: Tile
    chosen: Tile
    trials: list[Trial]  # the default's is first


def tune(setting: Setting, kinds: list[str]) -> dict[str, Choice]:
    """Chooses each kind of tile in turn, with the earlier choices in place."""
    architecture, choices = triton.architecture(setting.device), {}
    best = tile_sizes.tiles_for(architecture)
    for kind in kinds:
        default = getattr(tile_sizes.default_tiles(architecture), kind)
        using = partial(_using, architecture, best, kind)
        cases, trials = [device_check.cases(setting)[name]() for name in _TIMED[kind]], []
        for tile in bar(dict.fromkeys([default, *CANDIDATES[kind]]), f"Timing {kind}", "tile"):
            with using(tile):
                trials.append(_time(setting, tile, cases))
        choices[kind] = _choose(trials, partial(_breach, setting, kind, using))
        changed: dict[str, Any] = {kind: choices[kind].chosen}
        best = best._replace(**changed)
    return choices


def _time(setting: Setting, tile: Tile, cases: list[Case]) -> Trial:
    try:
        seconds = [time for case in cases for time in setting.race_kernels(case.ours(), case.inputs).values()]
    except BuildError as error:
        return Trial(tile, None, str(error))
    return Trial(tile, statistics.geometric_mean(seconds))


def _choose(trials: list[Trial], breach: Callable[[Tile], str | None]) -> Choice:
    default = trials[0]
    limit = math.inf if default.seconds is None else _WORTHWHILE * default.seconds
    faster = [(x.seconds, number) for number, x in enumerate(trials) if x.seconds is not None and x.seconds < limit]
    for _, number in sorted(faster):
        trials[number] = trials[number]._replace(failure=breach(trials[number].tile))
        if trials[number].failure is None:
            return Choice(default.tile, trials[number].tile, trials)
    return Choice(default.tile, default.tile, trials)


def _breach(
    setting: Setting, kind: str, using: Callable[[Tile], contextlib.AbstractContextManager[None]], tile: Tile
) -> str | None:
    """How the tile breaks the contract on this device, if it does."""
    target = Target("triton", setting.device, emulated=triton.is_interpreting(setting.device), brief=True)
    with using(tile):
        for name in CHECKS[kind]:
            try:
                CASES[name](target)
            except (AssertionError, BuildError) as error:
                return f"{name}: {error}"
    return None


@contextlib.contextmanager
def _using(architecture: str, others: tile_sizes.Tiles, kind: str, tile: Tile) -> Iterator[None]:
    before = tile_sizes.tiles_for(architecture)
    changed: dict[str, Any] = {kind: tile}
    tile_sizes.IN_USE[architecture] = others._replace(**changed)
    try:
        yield
    finally:
        tile_sizes.IN_USE[architecture] = before
