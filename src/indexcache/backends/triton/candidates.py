"""The tiles among which `indexcache tune` chooses. It leaves out those that a device has no room for."""

from typing import NamedTuple


class Tile(NamedTuple):
    """The sizes of one matrix product, the warps that share it, and the depth of the loads' pipeline."""

    keys: int
    heads: int
    columns: int
    warps: int
    stages: int


# By the field of `Tiles` that each may fill.
CANDIDATES = {
    "scores": (
        Tile(64, 64, 128, 4, 2),
        Tile(128, 64, 128, 4, 1),
        Tile(128, 64, 128, 4, 3),
        Tile(128, 64, 128, 8, 2),
        Tile(128, 64, 128, 8, 3),
        Tile(256, 64, 128, 8, 3),
    ),
    "grouped_scores": (Tile(64, 64, 128, 4, 1), Tile(64, 64, 128, 8, 2), Tile(128, 64, 128, 8, 2)),
    "logits": (
        Tile(64, 128, 64, 4, 3),
        Tile(128, 64, 64, 4, 2),
        Tile(128, 128, 32, 8, 5),
        Tile(128, 128, 64, 8, 3),
        Tile(128, 128, 64, 8, 4),
        Tile(256, 128, 64, 8, 3),
    ),
    "values": (
        Tile(32, 128, 128, 8, 7),
        Tile(64, 64, 128, 4, 2),
        Tile(64, 64, 128, 4, 5),
        Tile(64, 128, 128, 8, 5),
        Tile(64, 128, 128, 8, 7),
        Tile(128, 128, 128, 8, 5),
    ),
}
