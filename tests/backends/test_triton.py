import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from indexcache import topk
from indexcache.backends import gates
from indexcache.backends.interface import Attention, Indexer
from indexcache.cache.keys import Keys
from indexcache.contract import CASES, formulas

pytest.importorskip("triton")
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from indexcache.backends.triton import launch

# What one block may have, in KiB.
SHARED_MEMORY = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99, "gfx942": 64}


@pytest.fixture
def launches(monkeypatch):
    """The number of programs in each launch."""
    counts, run = [], launch._launch
    monkeypatch.setattr(launch, "_launch", lambda *args, **options: (counts.append(args[1]), run(*args, **options)))
    return counts


@pytest.mark.parametrize(("off", "programs"), [("triton.topk_split", [4]), ("triton.topk_row", [8, 4])])
def test_both_schedules_at_k_1024_with_one_speculative_token(off, programs, triton_target, launches, monkeypatch):
    monkeypatch.setenv(gates.DISABLE_VARIABLE, off)
    scores, ends = torch.randn(2, 2, 20_000).mul(50).round(), torch.tensor([[19_999, 20_000], [-1, 0]])
    assert torch.equal(triton_target(topk, scores, 1024, ends=ends), formulas.topk(scores, 1024, ends=ends))
    assert launches == programs


@pytest.mark.parametrize("name", ["only_finite_scores_are_chosen", "ties_go_to_the_lower_index", "random_rows"])
def test_the_split_schedule_keeps_the_contract(name, triton_target, monkeypatch):
    monkeypatch.setenv(gates.DISABLE_VARIABLE, "triton.topk_row")
    CASES[f"selection.{name}"](triton_target)


@pytest.mark.parametrize("is_paged", [False, True])
@pytest.mark.parametrize("groups", [1, 3])
def test_a_growing_context_compiles_nothing_new(groups, is_paged, monkeypatch):
    backend, variants = make_backend(GPUTarget("cuda", 80, 32)), set()

    def record(kernel, programs, like, *arguments, **options):
        """The key under which Triton would look for the compiled kernel."""
        kernel = kernel if isinstance(kernel, JITFunction) else JITFunction(kernel.fn, **kernel.kwargs)
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        variants.add((kernel.__name__, repr(bind(*arguments, **options)[1:])))

    def decode(length):
        ints, floats = (partial(torch.empty, dtype=dtype, device="meta") for dtype in (torch.int32, torch.float32))
        rows = floats(500, 16, groups, 64) if is_paged else floats(1, groups, length, 64).transpose(1, 2)
        keys = Keys(rows.squeeze(2), ints(1, -(-length // 16)) if is_paged else None)
        q, per_head = floats(1, 1, 9, 64), floats(1, 1, 9)
        for candidates in (None, ints(1, 1, length)):
            indexer = Indexer(q, keys, per_head, None, ints(1, 1), int8=False, bias=per_head, candidates=candidates)
            launch.select("sm_80", indexer, True, 0, ints(1, 1, 256))
        attention = Attention(q, keys, ints(1, 1, min(length, 256)), 0.1, None, v=keys.pages)
        launch.sparse_attention("sm_80", attention, torch.empty_like(q), per_head)

    monkeypatch.setattr(launch, "_launch", record)
    decode(17)
    first = set(variants)
    assert {name for name, _ in first} == {"score" if groups == 1 else "score_groups", "select", "sort", "attend"}
    for length in (1, 32, 256, 2047):
        decode(length)
    assert variants == first


@pytest.mark.builds
@pytest.mark.parametrize("architecture", SHARED_MEMORY)
def test_every_kernel_compiles_and_fits(architecture):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_triton.py"), architecture]
    kernels = list(map(json.loads, subprocess.check_output(command, env=environment).splitlines()))
    assert {kernel["kernel"] for kernel in kernels} == {"score", "score_groups", "select", "sort", "attend", "merge"}
    assert [x for x in kernels if x["spilled"] or x["shared"] > 1024 * SHARED_MEMORY[architecture]] == []
    multiplying = [x for x in kernels if x["kernel"] in ("score", "score_groups", "attend") and "fp32" not in x["case"]]
    assert [x for x in multiplying if not x["matrix"]] == []
