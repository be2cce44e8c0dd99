import concurrent.futures
import warnings

import pytest
import torch

import indexcache
from indexcache import backends
from indexcache.backends import cpu, native

SCORES = torch.tensor([[1.0, 3, 2]])


def test_the_default_is_native_and_the_reference_is_not(native_calls):
    indexcache.topk(SCORES, 1, backend="reference")
    assert not native_calls
    indexcache.topk(SCORES, 1)
    assert native_calls == ["topk"]


def test_each_instruction_set_runs_its_own_code(monkeypatch):
    """Each has its own vector width and kinds of multiply-add."""
    for name in native.library().instruction_sets:
        monkeypatch.setenv(native.ISA_VARIABLE, f" {name.upper()}")
        assert name in backends.explain(torch.device("cpu"))["cpu"]
        lanes = 16 if "512" in name else 8 if "avx2" in name else 4
        sums = 16 if "512" in name or "neon" in name else 12
        each = 2 * torch.get_num_threads() * lanes * sums
        has_int8, has_bf16 = name.endswith(("vnni", "dot", "bf16")), name.endswith("bf16")
        assert [cpu.peak_flops(size, 1) for size in (4, 2, 1)] == [each, 2 * each * has_bf16, 4 * each * has_int8]


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv(native.ISA_VARIABLE, "mmx")
    with pytest.raises(ValueError, match=r"INDEXCACHE_CPU_ISA is 'mmx'.*portable"):
        indexcache.topk(SCORES, 1)


@pytest.mark.parametrize("name", ["triton", "metal"])
def test_a_named_back_end_never_falls_back(name, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(RuntimeError, match=f"'{name}' cannot serve"):
        indexcache.topk(SCORES, 1, backend=name)


def test_without_kernels_the_reference_serves_and_warns_once(monkeypatch):
    monkeypatch.setattr(native, "load", lambda: "it was not built")
    backends.fallback.warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [indexcache.topk(SCORES, 1).item() for _ in range(2)] == [1, 1]
    assert ["it was not built" in str(warning.message) for warning in caught] == [True]
    with pytest.raises(RuntimeError, match="it was not built"):
        indexcache.topk(SCORES, 1, backend="cpu")


def test_the_kernels_borrow_the_threads_of_torch():
    assert native.library().parallel_for


def test_callers_on_many_threads_do_not_share_scratch():
    rows = torch.randn(16, 2, 20_000)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda scores: indexcache.topk(scores, 300), rows))
    assert torch.equal(torch.stack(found), indexcache.topk(rows, 300, backend="reference"))
