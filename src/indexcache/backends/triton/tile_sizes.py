"""Tile sizes for each architecture. They fit its shared memory and registers; none has been timed on a GPU."""

from typing import Any, NamedTuple

from indexcache.backends.triton import tuning
from indexcache.backends.triton.candidates import Tile


class Tiles(NamedTuple):
    scores: Tile
    logits: Tile  # attention's first product
    values: Tile  # its second, whose rows' addresses are loaded too, so that two stages make one buffer
    grouped_scores: Tile = Tile(keys=64, heads=64, columns=128, warps=8, stages=2)  # the heads of several queries
    # For a few queries, which `values` would spread over too few programs. Only where both use the same instruction.
    few_values: Tile | None = Tile(keys=64, heads=32, columns=64, warps=4, stages=7)
    fp32: Tile = Tile(keys=64, heads=16, columns=32, warps=8, stages=1)  # without tensor cores, which would round it
    sorted_together: int = 64  # the indices that a program orders by score
    has_fp8: bool = True  # whether it converts and multiplies e4m3 itself
    programs: int = 256  # enough to fill the device


_ADA = Tiles(scores=Tile(128, 64, 128, 8, 2), logits=Tile(128, 128, 64, 8, 3), values=Tile(64, 128, 128, 8, 5))
_A100 = Tiles(Tile(128, 64, 128, 8, 3), Tile(128, 128, 64, 8, 3), Tile(64, 128, 128, 8, 5), has_fp8=False)
_HOPPER = Tiles(Tile(256, 64, 128, 8, 3), Tile(128, 128, 64, 8, 3), Tile(64, 128, 128, 8, 5))
_CDNA = Tiles(
    scores=Tile(128, 64, 128, 4, 1),
    logits=Tile(128, 64, 64, 4, 2),
    values=Tile(64, 64, 128, 4, 2),
    grouped_scores=Tile(64, 64, 128, 4, 1),
    few_values=None,
    has_fp8=False,
    programs=512,
)
_ANY = _CDNA._replace(scores=Tile(64, 32, 128, 4, 1), logits=Tile(64, 32, 64, 4, 1), values=Tile(32, 32, 64, 4, 1))
DEFAULTS = {
    **dict.fromkeys(("sm_80", "sm_87"), _A100),
    "sm_86": _ADA._replace(has_fp8=False),
    **dict.fromkeys(("sm_89", "sm_120", "sm_121"), _ADA),
    **dict.fromkeys(("sm_90", "sm_100", "sm_103", "sm_110"), _HOPPER),
    **dict.fromkeys(("gfx90a", "gfx942", "gfx950"), _CDNA),
    "interpreter": _HOPPER._replace(has_fp8=False),
}
IN_USE: dict[str, Tiles] = {}  # each is read once, so that a row's bits stay the same in a process


def tiles_for(architecture: str) -> Tiles:
    """With what `indexcache tune` has stored."""
    if architecture not in IN_USE:
        tuned: dict[str, Any] = tuning.stored_tiles(architecture)
        IN_USE[architecture] = default_tiles(architecture)._replace(**tuned)
    return IN_USE[architecture]


def default_tiles(architecture: str) -> Tiles:
    return DEFAULTS.get(architecture, _ANY)
