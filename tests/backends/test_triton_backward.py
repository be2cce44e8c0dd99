"""What the contract does not reach in the Triton backward: several runs of queries, a GPU's tiles, and compiling."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from indexcache.contract import CASES

pytest.importorskip("triton")
from indexcache.backends.triton import backward_launch, backward_lists

KERNELS = {"weigh_for_attention", "weigh_for_scores", "sum_rows", "make_terms", "add_terms", "add_queries"}


@pytest.mark.builds
@pytest.mark.parametrize("op", ["attention", "scores"])
def test_with_a_gpus_tiles_and_a_query_at_a_time(op, triton_target, monkeypatch):
    monkeypatch.setattr(backward_lists, "RUN_BYTES", 1)
    if triton_target.emulated:
        launch = getattr(backward_launch, name := "sparse_attention" if op == "attention" else "index_scores")
        monkeypatch.setattr(backward_launch, name, lambda _, *arguments: launch("sm_80", *arguments))
    CASES[f"backward.{op}_at_production_shapes"](triton_target)


@pytest.mark.builds
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_every_kernel_compiles_and_fits(architecture):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_triton_backward.py"), architecture]
    kernels = list(map(json.loads, subprocess.check_output(command, env=environment).splitlines()))
    assert {kernel["kernel"] for kernel in kernels} == KERNELS
    assert [x for x in kernels if x["spilled"] or x["atomics"] or x["shared"] > 99 * 1024] == []  # sm_86's, the least
    assert [x for x in kernels if not x["matrix"] and x["kernel"] != "add_terms" and "fp32" not in x["case"]] == []
