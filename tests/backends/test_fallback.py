"""A GPU back end that cannot build its kernels says why once and falls back, or raises if it was named."""

import contextlib
import warnings

import pytest
import torch

import indexcache
import metal_simulator
from indexcache import backends
from indexcache.backends import cpu, fallback, metal, triton

pytest.importorskip("triton")
from indexcache.backends.triton import runtime

CPU, GPU = torch.device("cpu"), torch.device("cuda")
SCORES = torch.tensor([[1.0, 3, 2]])


class Broken:
    """Stands for a kernel."""

    __name__ = "broken"

    def __init__(self, error):
        self.error, self.attempts = error, 0

    def __getitem__(self, grid):
        return self.run

    def run(self, *arguments, **options):
        self.attempts += 1
        if self.error:
            raise self.error


@pytest.fixture
def caught(monkeypatch):
    """The warnings, with the C++ kernels out of the way."""
    monkeypatch.setattr(cpu, "refusal", lambda device: "it is not wanted")
    fallback.warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught


def test_a_triton_that_builds_nothing_is_refused_after_one_attempt(monkeypatch):
    kernel, empty = Broken(RuntimeError("Failed to find C compiler.")), torch.empty
    monkeypatch.setattr(runtime, "trial", kernel)
    monkeypatch.setattr(triton, "architecture", lambda device: "sm_80")
    monkeypatch.setattr(torch, "empty", lambda *shape, dtype, device: empty(*shape, dtype=dtype, device="meta"))
    triton._gpu_refusal.cache_clear()
    try:
        assert backends.automatic(GPU) == "reference"
        assert "C compiler" in backends.explain(GPU)["triton"]
        with pytest.raises(RuntimeError, match=r"'triton' cannot serve.*C compiler"):
            backends.choose("triton", GPU)
    finally:
        triton._gpu_refusal.cache_clear()
    assert kernel.attempts == 1


def test_every_op_falls_back_from_a_kernel_that_does_not_build(caught, monkeypatch):
    q, k, weights, indices = torch.randn(2, 3, 8), torch.randn(9, 8), torch.randn(2, 3), torch.tensor([[1, 4], [0, -1]])

    def run(**backend):
        pages = torch.zeros(3, 3, 12, dtype=torch.uint8)
        indexcache.write_cache(pages, torch.arange(9), k, format="fp8")
        scores = indexcache.index_scores(q, k, weights, **backend)
        chosen = indexcache.topk(scores, 2, **backend), indexcache.select(q, k, weights, 2, **backend)
        return (
            pages,
            indexcache.hadamard(k),
            scores,
            *chosen,
            *indexcache.sparse_attention(q, k, indices, scale=1.0, **backend),
        )

    expected, kernel = run(backend="reference"), Broken(MemoryError("out of resource: shared memory"))
    monkeypatch.setattr(triton, "refusal", lambda device: None)
    monkeypatch.setattr(triton, "architecture", lambda device: "sm_86")
    plan, attempt = runtime.Plan(kernel, "sm_86", warps=4), runtime.Plan.launch
    monkeypatch.setattr(
        runtime.Plan, "launch", lambda _, programs, like, *rest: attempt(plan, programs, like.to("meta"))
    )
    for _ in range(2):
        torch.testing.assert_close(run(), expected, rtol=0, atol=0)
    assert ["MemoryError: out of resource: shared memory" in str(warning.message) for warning in caught] == [True]
    with pytest.raises(RuntimeError, match="shared memory"):
        run(backend="triton")
    assert kernel.attempts == 5  # of thirteen calls


def test_a_kernel_is_not_given_up_for_a_passing_fault():
    kernel = Broken(None)
    plan = runtime.Plan(kernel, "sm_80", warps=4)

    def runs():
        with contextlib.suppress(RuntimeError):
            plan.launch(1, SCORES.to("meta"))
            return True
        return False

    for failures, lost in ((1, 0), (100, 28), (1, 0)):
        kernel.error = RuntimeError("Triton Error [CUDA]: launch failed")
        assert not any(runs() for _ in range(failures))
        kernel.error = None
        assert [runs() for _ in range(40)] == [False] * lost + [True] * (40 - lost)


@pytest.mark.parametrize("stage", ["source", "pipeline"])
def test_a_mac_that_cannot_build_the_kernels(stage, caught, monkeypatch):
    class Library:
        def __getattr__(self, name):
            raise RuntimeError("SIMD-group matrices are not supported")

    def compile_shader(source):
        if stage == "source":
            raise SyntaxError("program_source:1:1: SIMD-group matrices are not supported")
        return Library()

    metal_simulator.take_over(monkeypatch)
    monkeypatch.setattr(torch.mps, "compile_shader", compile_shader)
    assert [indexcache.topk(SCORES, 1).item() for _ in range(2)] == [1, 1]
    assert ["SIMD-group matrices" in str(warning.message) for warning in caught] == [True]
    assert "SIMD-group matrices" in metal.refusal(CPU)
    with pytest.raises(RuntimeError, match="SIMD-group matrices"):
        indexcache.topk(SCORES, 1, backend="metal")
