import pytest
import torch

import indexcache
from indexcache.bench.memory import peak_memory
from indexcache.contract.target import threads
from indexcache.ops.pooled import pooled_scores

MIB = 1 << 20


def test_the_meter_sees_a_tensor_that_is_freed_again():
    with peak_memory() as peak:
        torch.ones(200 * MIB, dtype=torch.uint8)
    assert 190 * MIB < peak.bytes < 230 * MIB


@pytest.mark.parametrize(("backend", "queries"), [("cpu", 2048), ("reference", 512)])
def test_select_keeps_no_score_matrix(backend, queries):
    for keys in (32_768, 65_536)[backend == "reference" :]:
        q, k, weights = torch.randn(queries, 2, 8), torch.randn(keys, 8), torch.randn(queries, 2)
        with peak_memory() as peak:
            indexcache.select(q, k, weights, 64, backend=backend)
        assert peak.bytes < (64 if backend == "reference" else 8 + 5 * torch.get_num_threads()) * MIB


def test_select_over_a_million_keys():
    q, k, weights = torch.randn(64, 2, 8), torch.randn(1 << 20, 8), torch.randn(64, 2)
    with threads(2), peak_memory() as peak:
        indexcache.select(q, k, weights, 2048)
    assert peak.bytes < 64 * MIB


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_transformers_cache_is_read_in_place(backend):
    """The keys and the values have 128 MiB each, and the scores of every head would have as much."""
    k, v = torch.ones(2, 1, 8, 33_000, 128)[:, :, :, :32_768].transpose(2, 3)
    q, weights = torch.randn(1, 64, 16, 128), torch.ones(1, 64, 16)
    with threads(2), peak_memory() as peak:
        indices = indexcache.select(q, k, weights, 256, bias=weights, backend=backend)
        indexcache.sparse_attention(q, k, indices, v=v, scale=0.1, backend=backend)
    assert peak.bytes < (96 if backend == "reference" else 32) * MIB


def test_pooling_keeps_no_tensor_for_each_head():
    """The scores have 16 MiB, and those of every head would have 512."""
    q, k = torch.randn(512, 32, 8), torch.randn(8192, 4, 8)
    with threads(2), peak_memory() as peak:
        pooled_scores(q, k, 0.3)
    assert peak.bytes < 96 * MIB


def test_the_backward_passes_keep_no_tensor_for_each_head():
    """Such a tensor would take 512 MiB in the first pass, and the gathered rows as much in the second."""
    q, k, weights = (torch.randn(shape, requires_grad=True) for shape in ((512, 64, 8), (4096, 8), (512, 64)))
    with peak_memory() as peak:
        indexcache.index_scores(q, k, weights).sum().backward()
    assert peak.bytes < 128 * MIB
    q, kv = torch.randn(1024, 2, 128, requires_grad=True), torch.randn(4096, 128, requires_grad=True)
    indices = torch.randint(4096, (1024, 1024), dtype=torch.int32)
    with peak_memory() as peak:
        indexcache.sparse_attention(q, kv, indices, scale=0.1)[0].sum().backward()
    assert peak.bytes < 128 * MIB


def test_groups_past_32_bits(target):
    rows = torch.empty(2**32 + 2048, dtype=torch.bfloat16).as_strided((64, 3, 16), (16, 2**31 + 16, 1))
    rows.copy_(torch.tensor([[1.0], [2], [3]]))
    q, backend = torch.ones(1, 3, 16, dtype=torch.bfloat16), target.backend
    assert indexcache.index_scores(q, rows, torch.tensor([[1.0, 10, 100]]), backend=backend).unique() == 16 * 321
    for keys, values in ((rows, [1, 2, 3]), (rows.transpose(0, 1)[:, :3], [3, 3, 3])):
        out, _ = indexcache.sparse_attention(q, keys, torch.tensor([[2]]), v=keys, scale=1.0, backend=backend)
        assert out[0, :, 0].tolist() == values


def test_offsets_past_32_bits(target):
    """Only the touched pages of the 8 GiB become resident."""
    rows = torch.empty(2**32 + 64, dtype=torch.bfloat16).as_strided((3, 16), (2**31 + 16, 1))
    rows.copy_(torch.tensor([[1.0], [2], [3]]))
    q, backend = torch.ones(1, 1, 16, dtype=torch.bfloat16), target.backend
    assert indexcache.index_scores(q, rows, torch.ones(1, 1), backend=backend).tolist() == [[16, 32, 48]]
    assert indexcache.sparse_attention(q, rows, torch.tensor([[2]]), scale=1.0, backend=backend)[0].unique() == 3
