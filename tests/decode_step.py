"""A decode step of V3.2 through the public ops, with Triton's launchers but nothing to run the kernels.

python decode_step.py    prints the microseconds of our own Python in each op
"""

import statistics
import timeit

import pytest
import torch

from indexcache import PagedCache, backends, hadamard, index_scores, select, sparse_attention, topk, write_cache
from indexcache.backends import cpu, triton
from indexcache.backends.triton.runtime import Plan


def pretend(monkeypatch, architecture, launch):
    """CPU tensors take the path of a GPU's, and `launch` stands for `Plan.launch`, where Triton takes over."""
    monkeypatch.setattr(cpu, "refusal", lambda device: "it takes CPU tensors")
    monkeypatch.setattr(triton, "refusal", lambda device: None)
    monkeypatch.setattr(triton, "architecture", lambda device: architecture)
    monkeypatch.setattr(Plan, "launch", launch)
    assert backends.automatic(torch.device("cpu")) == "triton"


def make_ops(length=131_072, requests=4, fp8=True):
    """Each op by name. The first four are a step."""
    bf16, page_count = torch.bfloat16, -(-length // 64)
    index_pages = torch.empty(page_count, 64, 132 if fp8 else 128, dtype=torch.uint8 if fp8 else bf16)
    pages = torch.empty(page_count, 64, 656 if fp8 else 576, dtype=index_pages.dtype)
    index_format, format = ("fp8", "fp8_ds_mla") if fp8 else (None, None)
    table, slots = torch.zeros(requests, page_count, dtype=torch.int32), torch.arange(requests)
    keys, rows = PagedCache(index_pages, table, index_format), PagedCache(pages, table, format)
    new_keys, new_rows = torch.empty(requests, 128, dtype=bf16), torch.empty(requests, 576, dtype=bf16)
    index_q, weights = torch.empty(requests, 1, 64, 128, dtype=bf16), torch.empty(requests, 1, 64)
    q, ends = torch.empty(requests, 1, 128, 576, dtype=bf16), torch.full((requests, 1), length, dtype=torch.int32)
    indices, scores = torch.empty(requests, 1, min(length, 2048), dtype=torch.int32), torch.empty(requests, 1, length)
    return {
        "write_cache, key": lambda: write_cache(index_pages, slots, new_keys, format=index_format),
        "write_cache, row": lambda: write_cache(pages, slots, new_rows, format=format),
        "select": lambda: select(index_q, keys, weights, 2048, ends=ends),
        "sparse_attention": lambda: sparse_attention(q, rows, indices, scale=0.1, v_dim=512),
        "index_scores": lambda: index_scores(index_q, keys, weights),
        "topk": lambda: topk(scores, 2048, ends=ends),
        "select, int8": lambda: select(
            index_q, PagedCache(index_pages, table, "int8" if fp8 else None), weights, 2048, ends=ends, int8=True
        ),
        "hadamard": lambda: hadamard(index_q),
    }


if __name__ == "__main__":
    pretend(pytest.MonkeyPatch(), "sm_80", lambda *arguments: None)
    for name, run in make_ops().items():
        run()
        print(f"{name:18} {1e6 * statistics.median(timeit.repeat(run, number=200, repeat=9)) / 200:5.1f}")
