"""What the contract does not reach in the Triton backward: several runs of queries, and a GPU's tiles."""

import pytest

from indexcache.contract import CASES

pytest.importorskip("triton")
from indexcache.backends.triton import backward_launch, backward_lists


@pytest.mark.builds
@pytest.mark.parametrize("op", ["attention", "scores"])
def test_with_a_gpus_tiles_and_a_query_at_a_time(op, triton_target, monkeypatch):
    monkeypatch.setattr(backward_lists, "RUN_BYTES", 1)
    if triton_target.emulated:
        launch = getattr(backward_launch, name := "sparse_attention" if op == "attention" else "index_scores")
        monkeypatch.setattr(backward_launch, name, lambda _, *arguments: launch("sm_80", *arguments))
    CASES[f"backward.{op}_at_production_shapes"](triton_target)
