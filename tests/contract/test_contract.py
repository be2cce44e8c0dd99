import pytest
import torch

import indexcache
from indexcache.backends import cpu, triton
from indexcache.contract import CASES, Target
from indexcache.contract.target import expect
from indexcache.ops import paged


@pytest.mark.parametrize("name", CASES)
def test_contract(name, target):
    CASES[name](target)


@pytest.mark.parametrize("name", CASES)
def test_contract_of_gpu_kernels(name, gpu_target, native_calls, monkeypatch):
    if name.startswith("writing.") and gpu_target.backend == "triton" and gpu_target.emulated:
        monkeypatch.setattr(paged, "cache_kernels", lambda *arguments: triton)  # these ops take no `backend`
    CASES[name](gpu_target)
    is_writing_on_triton = name.startswith("writing.") and gpu_target.backend == "triton"
    assert set(native_calls) <= (set() if is_writing_on_triton else {"write_cache", "hadamard"})


def test_the_contract_catches_a_top_k_that_breaks_ties_as_torch_does(monkeypatch):
    def careless(scores, starts, ends, best_first, offset, out):
        out.copy_(scores.topk(out.shape[-1]).indices.sort().values)

    monkeypatch.setattr(cpu, "topk", careless)
    with pytest.raises(AssertionError):
        CASES["selection.ties_go_to_the_lower_index"](Target("cpu", torch.device("cpu")))


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        (torch.int64, [1]),
        (torch.float32, [1]),
        (torch.int32, [1.0]),
        (torch.bfloat16, [1.0]),
        (torch.int32, torch.ones(1)),
    ],
)
def test_the_contract_catches_a_result_of_the_wrong_dtype(dtype, expected):
    with pytest.raises(AssertionError, match="dtype"):
        expect(torch.ones(1, dtype=dtype), expected)


def test_the_contract_hands_kernels_junk_to_overwrite(monkeypatch):
    monkeypatch.setattr(cpu, "index_scores", lambda *args: None)
    inputs = torch.ones(1, 1, 1), torch.ones(9, 1), torch.ones(1, 1)
    assert Target("cpu", torch.device("cpu"))(indexcache.index_scores, *inputs).isnan().all()
