"""The benchmark's side of a GPU race, with the drop-ins standing for the peers' libraries."""

import contextlib
import sys
from types import SimpleNamespace

import pytest
import torch

from indexcache.bench.harness import MM, Setting
from indexcache.bench.kernels import device_check, library_peers
from indexcache.engines import deep_gemm, flash_mla


@pytest.mark.parametrize(
    ("phase", "entries"),
    [
        ("decode", ["fp8_paged_mqa_logits", "flash_mla_with_kvcache"]),
        ("prefill", ["fp8_mqa_logits", "flash_mla_sparse_fwd"]),
    ],
)
def test_decode_meets_the_peers_decode_kernels(phase, entries, monkeypatch):
    called = []

    def watched(module):
        def wrap(name):
            return lambda *args, **kwargs: (called.append(name), getattr(module, name)(*args, **kwargs))[1]

        return SimpleNamespace(**{name: wrap(name) for name in module.__all__})

    monkeypatch.setitem(sys.modules, "deep_gemm", watched(deep_gemm))
    monkeypatch.setitem(sys.modules, "flash_mla", watched(flash_mla))
    monkeypatch.setattr(library_peers, "_installed", lambda setting, peers: peers)
    setting = Setting(torch.device("cpu"), torch.bfloat16, quick=True)
    for op, peer in (("scores", "DeepGEMM"), ("attention", "FlashMLA")):
        case = device_check.cases(setting)[f"{op}_{phase}"]()
        assert case.error(case.contenders[peer](case.inputs[0])) < 0.1
    assert [name for name in called if not name.startswith("get_")] == entries


def test_short_calls_are_timed_as_graphs(monkeypatch):
    replays = []

    def waits(x):
        if capturing:
            raise RuntimeError("operation not permitted when stream is capturing")

    @contextlib.contextmanager
    def capture(graph):
        capturing.append(graph)
        try:
            yield
        finally:
            capturing.clear()

    def race(setting, contenders, inputs):
        for run in contenders.values():
            run(inputs[0])
        return dict.fromkeys(contenders, 8e-6 if inputs == [None] else 1e-4)

    capturing = []
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: SimpleNamespace(replay=lambda: replays.append(1)))
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(Setting, "race", race)
    setting = Setting(torch.device("cuda"), torch.bfloat16, quick=True)
    seconds = setting.race_kernels({MM: abs, "ours": abs, "theirs": waits}, [1, 2, 3, 4])
    assert (seconds, replays) == ({MM: 1e-4, "ours": 2e-6, "theirs, eager": 1e-4}, [1])
