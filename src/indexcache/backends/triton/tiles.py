"""Tile sizes for each architecture. They fit its shared memory and registers; none has been timed on a GPU."""

from typing import NamedTuple


class Tile(NamedTuple):
    keys: int
    heads: int
    warps: int
    stages: int


class Tiles(NamedTuple):
    scores: Tile
    attention: Tile
    fp8_attention: Tile  # decoding takes registers
    has_fp8: bool  # whether it converts e4m3 itself
    programs: int  # enough to fill the device
    fp32: Tile = Tile(16, 16, 8, 1)  # multiplied without tensor cores, which would round it
    grouped_scores: Tile = Tile(64, 64, 8, 2)  # its heads are those of several queries
    separate_values: Tile = Tile(64, 16, 4, 2)  # attention, with this many keys if a key and its value have 256 columns


_SMALL_MEMORY = Tiles(Tile(128, 64, 8, 2), Tile(32, 16, 4, 1), Tile(16, 16, 8, 2), True, 256)
_UNPIPELINED = {"grouped_scores": Tile(64, 64, 4, 1), "separate_values": Tile(64, 16, 4, 1)}
_LONG, _SHORT = Tile(512, 64, 4, 1), Tile(128, 64, 4, 1)  # the interpreter's time goes on each step, whatever its size
_TILES = {
    "sm_80": Tiles(Tile(128, 64, 8, 3), Tile(32, 32, 8, 2), Tile(16, 16, 8, 2), False, 256),
    "sm_86": _SMALL_MEMORY._replace(has_fp8=False),
    "sm_89": _SMALL_MEMORY,
    "sm_90": Tiles(Tile(256, 64, 8, 3), Tile(64, 32, 8, 2), Tile(32, 16, 8, 1), True, 256),
    "sm_100": Tiles(Tile(256, 64, 8, 3), Tile(32, 32, 8, 2), Tile(32, 32, 8, 1), True, 256),
    "sm_120": _SMALL_MEMORY,
    "gfx942": Tiles(Tile(128, 64, 4, 1), Tile(32, 16, 4, 1), Tile(16, 16, 4, 1), False, 512, **_UNPIPELINED),
    "interpreter": Tiles(_LONG, _SHORT, _SHORT, False, 4, fp32=_SHORT, grouped_scores=_LONG, separate_values=_SHORT),
}
_ANY = Tiles(Tile(64, 32, 4, 1), Tile(16, 16, 4, 1), Tile(16, 16, 8, 1), False, 256, **_UNPIPELINED)


def tiles_for(architecture: str) -> Tiles:
    return _TILES.get(architecture, _ANY)
