import pytest
import torch

import metal_simulator
import tiny
from indexcache import PagedCache, index_scores, patch, select, sparse_attention, write_cache
from indexcache.backends import metal
from indexcache.contract import CASES, Target, formulas
from indexcache.contract.target import expect_same, expect_within
from indexcache.ops.pooled import pooled_scores


@pytest.mark.parametrize("family", ["glm_moe_dsa", "deepseek_v4"])
def test_a_model_generates_the_cpus_tokens(family, gpu_target, native_calls):
    model, ids = tiny.make_model(family), tiny.make_tokens(1, 18)
    patch(model, "FSFS")
    expected = model.generate(ids, max_new_tokens=3)
    native_calls.clear()
    patch(model.to(gpu_target.device), "FSFS", gpu_target.backend)
    assert torch.equal(model.generate(ids.to(gpu_target.device), max_new_tokens=3).cpu(), expected)
    assert not native_calls


def test_v4s_selection_into_a_strided_row(gpu_target):
    q, k, weights = torch.randn(3, 64, 128).bfloat16(), torch.randn(700, 128).bfloat16(), torch.randn(3, 64)
    ends, row = torch.tensor([2798, 2799, 2800]) // 4, gpu_target.place(torch.full((3, 640), 7, dtype=torch.int32))
    gpu_target(select, q, k, weights, 512, ends=ends, order="score", offset=128, out=row[:, 128:], int8=True)
    scores = formulas.int8_scores(q[None], k[None], weights[None])[0]
    assert torch.equal(row[:, 128:].cpu(), formulas.topk(scores, 512, "score", 128, ends=ends))
    assert (row[:, :128] == 7).all()


def test_rows_in_blocks_of_bounded_scratch(gpu_target, monkeypatch):
    q, k, weights, ends = (
        torch.randn(3, 3, 2, 8),
        torch.randn(3, 50, 8),
        torch.randn(3, 3, 2),
        torch.randint(50, (3, 3)),
    )
    indices = torch.randint(50, (3, 3, 600))

    def run():
        return gpu_target(select, q, k, weights, 5, ends=ends), *gpu_target(sparse_attention, q, k, indices, scale=1.0)

    whole = run()
    module = "metal" if gpu_target.backend == "metal" else "triton.runtime"
    for size in (400, 1300):
        monkeypatch.setattr(f"indexcache.backends.{module}.SCRATCH_BYTES", size)
        torch.testing.assert_close(run(), whole, rtol=0, atol=0)


def test_grouped_rows_in_blocks_of_bounded_scratch(gpu_target, monkeypatch):
    q, k, v, (weights, bias) = torch.randn(2, 2, 4, 8), *torch.randn(2, 2, 50, 2, 8), torch.randn(2, 2, 2, 4)
    options = {"bias": bias, "candidates": torch.rand(2, 2, 50).topk(20).indices.sort().values}
    indices = torch.randint(50, (2, 2, 2, 9))

    def run():
        chosen = gpu_target(select, q, k, weights, 5, **options)
        pooled = gpu_target(pooled_scores, q, k, 0.5, starts=torch.tensor([[0, 3], [7, 7]]))
        return chosen, pooled, *gpu_target(sparse_attention, q, k, indices, v=v, scale=1.0)

    whole = run()
    module = "metal" if gpu_target.backend == "metal" else "triton.runtime"
    monkeypatch.setattr(f"indexcache.backends.{module}.SCRATCH_BYTES", 1)
    torch.testing.assert_close(run(), whole, rtol=0, atol=0)


@pytest.fixture
def full_products(gpu_target, monkeypatch):
    """Real tiles. And a small call would otherwise be spread over the device, a query at a time."""
    monkeypatch.setattr(metal, "_ENOUGH_THREADGROUPS", 1)
    if gpu_target.backend == "triton":
        from indexcache.backends.triton import architecture, tile_sizes

        name, tile = architecture(gpu_target.device), tile_sizes.tiles_for("sm_80").grouped_scores
        monkeypatch.setitem(
            tile_sizes.IN_USE, name, tile_sizes.tiles_for(name)._replace(grouped_scores=tile, programs=1)
        )


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize(("group_heads", "head_dim", "queries"), [(3, 64, 35), (12, 256, 7), (70, 8, 2)])
def test_queries_that_share_a_product(group_heads, head_dim, queries, int8, gpu_target, full_products):
    """They fill more than one, belong to runs of requests, and see different keys. One of them holds a NaN."""
    keys = 200
    q, k = torch.randn(queries, 2 * group_heads, head_dim).bfloat16(), torch.randn(2, keys, 2, head_dim).bfloat16()
    weights, bias = torch.randn(2, queries, 2 * group_heads)
    q[0, -1, 0] = torch.nan
    requests, ends = (torch.arange(queries) % 32 == 29).long(), torch.linspace(0, keys, queries + 1)[1:].long()
    cache = PagedCache(k, torch.tensor([[0], [1]]), requests=requests)
    found = gpu_target(index_scores, q, cache, weights, bias=bias, ends=ends, int8=int8)

    inputs = q[:, None], k[requests], weights[:, None]
    if int8:
        exact = formulas.int8_scores(*inputs, bias[:, None])[:, 0]
        expect_same(found, exact.where(torch.arange(keys) < ends[:, None], -torch.inf))
    else:
        exact, margin = formulas.scores(*inputs, bias=bias[:, None], ends=ends[:, None])
        expect_within(found[:, None], exact.where(exact.isfinite(), -torch.inf), margin)
        alone = gpu_target(index_scores, q[-1:], k[0], weights[-1:], bias=bias[-1:])
        expect_same(alone, found[-1:])


@pytest.mark.parametrize(
    ("groups", "group_heads", "queries", "keys"),
    [(2, 3, 35, 150), (2, 70, 2, 100), (1, 2, 2, 4300)],
    ids=["many queries", "many heads", "more tiles than lanes"],
)
def test_pooling_past_one_product(groups, group_heads, queries, keys, gpu_target, full_products):
    q, k = torch.randn(1, queries, groups * group_heads, 8).half(), torch.randn(1, keys, groups, 8).half()
    starts, ends = torch.arange(1, queries + 1) // 20 * 9 + 5, torch.linspace(0, keys, queries + 1)[1:].long()
    found = gpu_target(pooled_scores, q, k, 0.5, starts=starts, ends=ends)
    expect_within(found, *formulas.pooled_scores(q, k, 0.5, formulas.visible(found, starts, ends)))
    expect_same(gpu_target(pooled_scores, q[:, -1:], k[:, starts[-1] :], 0.5), found[:, -1:, starts[-1] :])


@pytest.mark.parametrize("format", ["fp8", "mxfp4", "int8"])
def test_a_bias_meets_the_scale_of_a_quantised_key(format, gpu_target):
    q, (weights, bias) = torch.randn(2, 4, 32).bfloat16(), torch.randn(2, 2, 4)
    pages = torch.zeros(2, 16, 17 if format == "mxfp4" else 36, dtype=torch.uint8)
    write_cache(pages, torch.arange(32), torch.randn(32, 32), format=format)
    inputs = q, PagedCache(pages, torch.tensor([[1, 0]]), format), weights
    found = gpu_target(index_scores, *inputs, bias=5 * bias)
    torch.testing.assert_close(found, index_scores(*inputs, bias=5 * bias, backend="reference"))


def test_values_wider_than_a_tile(gpu_target):
    q, k, v = torch.randn(1, 1, 4, 24), torch.randn(1, 40, 2, 24), torch.randn(1, 40, 2, 300)
    indices = torch.randint(-1, 40, (1, 1, 2, 520))
    out, lse, out_margin, lse_margin = formulas.attention(q, k, indices, scale=0.2, v=v)
    found = gpu_target(sparse_attention, q, k, indices, v=v, scale=0.2)
    expect_within(found[0], out, out_margin)
    expect_within(found[1], lse, lse_margin)


@pytest.mark.parametrize(
    ("barrier", "case"),
    [
        ("the new tile is whole", "scores.random_inputs"),
        ("the old rows have been read", "attention.random_inputs"),
        ("this tile's dots are whole", "pooled.a_row_keeps_its_bits"),
    ],
)
def test_the_simulator_catches_a_missing_barrier(barrier, case, monkeypatch):
    line = f"threadgroup_barrier(mem_flags::mem_threadgroup);  // {barrier}"
    assert metal.source().count(line) == 1
    metal_simulator.take_over(monkeypatch, lambda source: source.replace(line, ""))
    with pytest.raises(AssertionError):
        CASES[case](Target("metal", torch.device("cpu"), emulated=True))
