import functools
from types import SimpleNamespace

import pytest
import torch

import indexcache
from indexcache import backends
from indexcache.backends import gates, triton
from indexcache.backends.gates import Gate, Work

pytest.importorskip("triton")
from indexcache.backends.triton import runtime, tile_sizes
from indexcache.backends.triton.launch.topk_launch import count_pieces

GPU = torch.device("cuda")


@pytest.fixture
def describe(monkeypatch):
    def describe(name):
        properties = SimpleNamespace(
            name="Described", major=int(name[3:-1]), minor=name[-1], gcnArchName=f"{name}:xnack-"
        )
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
        monkeypatch.setattr(torch.version, "hip", "7" if name.startswith("gfx") else None)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
        monkeypatch.setattr(runtime, "probe", lambda architecture, device: None)
        for cached in ("architecture", "_gpu_refusal"):
            monkeypatch.setattr(triton, cached, functools.cache(getattr(triton, cached).__wrapped__))

    return describe


@pytest.mark.parametrize("name", ["sm_80", "sm_86", "sm_89", "sm_90", "sm_103", "sm_121", "gfx90a", "gfx950"])
def test_described_gpus_get_triton_with_a_caution(name, describe):
    describe(name)
    assert backends.automatic(GPU, Work(("scores", "topk", "attention"), 2048, 1, 1152)) == "triton"
    assert f"Described ({name}); not validated" in backends.explain(GPU)["triton"]
    assert name in tile_sizes.DEFAULTS


def test_what_is_barred_falls_back_or_says_why(describe):
    describe("sm_75")
    assert backends.automatic(GPU) == "reference"
    assert "Ampere" in backends.explain(GPU)["triton"]
    describe("sm_80")
    wide = Work(("hadamard",), row_bytes=4 * 8192)
    assert backends.automatic(GPU, wide) == "reference"
    assert backends.explain_kernels(GPU)["triton.hadamard"].startswith("on, but rows of over")
    with pytest.raises(RuntimeError, match="registers"):
        backends.choose("triton", GPU, wide)


def test_one_line_takes_a_schedule_from_one_shape_on_one_architecture(monkeypatch):
    rule = Gate("triton.topk_split", "it hangs", architecture={"sm_90"}, k={1024}, queries={2})
    monkeypatch.setattr(gates, "GATES", [*gates.GATES, rule])
    shapes = ("sm_90", 1024, 2), ("sm_100", 1024, 2), ("sm_90", 512, 2), ("sm_90", 1024, 1)
    splits = [count_pieces(name, 8, 1 << 18, Work(("topk",), k, queries)) > 1 for name, k, queries in shapes]
    assert splits == [False, True, True, True]
    assert gates.refusal("triton", "sm_90", Work(("topk",), 1024, 2)) is None


def test_the_environment_switches_kernels_off(monkeypatch, native_calls):
    monkeypatch.setenv(gates.DISABLE_VARIABLE, " CPU.topk, metal")
    backends.fallback.warn_once.cache_clear()
    with pytest.warns(UserWarning, match="cpu.topk: switched off"):
        assert indexcache.topk(torch.tensor([[1.0, 3]]), 1).item() == 1
    indexcache.index_scores(torch.ones(1, 1, 1), torch.ones(1, 1), torch.ones(1, 1))
    assert native_calls == ["index_scores"]
    assert backends.explain_kernels(torch.device("cpu"))["cpu.topk"] == "off: switched off by INDEXCACHE_DISABLE"
    monkeypatch.setenv(gates.DISABLE_VARIABLE, "cpu.topq")
    with pytest.raises(ValueError, match=r"'cpu\.topq'.*cpu\.topk"):
        indexcache.topk(torch.ones(1, 1), 1)


@pytest.mark.parametrize(("release", "is_refused"), [("3.5.1", True), ("3.6.0+git9844da95", False)])
def test_only_an_old_triton_is_refused(release, is_refused, describe, monkeypatch):
    describe("sm_80")
    monkeypatch.setattr(triton, "release", lambda: triton.Version(release))
    assert (f"found {release}" in (triton.refusal(GPU) or "")) == is_refused
