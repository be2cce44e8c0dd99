"""What the contract does not reach in the Triton backward: several runs of queries, and a GPU's tiles."""

import pytest

from indexcache.contract import CASES

pytest.importorskip("triton")
from indexcache.backends.triton import backward_lists

SHIPPED = {name: getattr(backward_lists, name) for name in ("TILES", "ROWS_ADDED_TOGETHER")}


@pytest.mark.builds
@pytest.mark.parametrize("op", ["attention", "scores"])
def test_with_a_gpus_tiles_and_a_query_at_a_time(op, triton_target, monkeypatch):
    monkeypatch.setattr(backward_lists, "RUN_BYTES", 1)
    for name, value in SHIPPED.items():
        monkeypatch.setattr(backward_lists, name, value)
    CASES[f"backward.{op}_at_production_shapes"](triton_target)
