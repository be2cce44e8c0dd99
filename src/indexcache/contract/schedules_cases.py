"""Cases large enough for a GPU to schedule prefill, decode and long rows differently."""

import functools
import math

import torch

from indexcache.cache.formats import FORMATS
from indexcache.contract import formulas
from indexcache.contract.target import Target, case, expect, expect_same, expect_within
from indexcache.ops import PagedCache, index_scores, select, sparse_attention, topk, write_cache
from indexcache.ops.attention import with_max_logits


@case
def prefill_and_decode_attention_agree(run: Target) -> None:
    """A prefill may decode the whole cache at once, and take wider tiles."""
    pages, table = torch.zeros(3, 32, 656, dtype=torch.uint8), torch.tensor([[2, 0, -1]])
    write_cache(pages, torch.arange(96), torch.randn(96, 576), format="fp8_ds_mla")
    q = torch.randn(16, 72, 576).bfloat16()
    indices = torch.randint(-1, 96, (16, 130 if run.device.type != "cpu" else 96))
    cache = PagedCache(pages, table, "fp8_ds_mla")
    out, lse = run(sparse_attention, q, cache, indices, scale=0.04, v_dim=512)
    alone = run(sparse_attention, q[-1:], cache, indices[-1:], scale=0.04, v_dim=512)
    for found, expected in zip(alone, (out, lse), strict=True):
        expect_same(found, expected[-1:])
    rows = FORMATS["fp8_ds_mla"].decode(*FORMATS["fp8_ds_mla"].split(pages))[[2, 0]].flatten(0, 1)
    exact = formulas.attention(q[None, :2], rows[None], indices[None, :2], 0.04, 512)
    expect_within(out[None, :2], exact[0], exact[2])
    expect_within(lse[None, :2], exact[1], exact[3])


@case
def prefill_and_decode_scores_agree(run: Target) -> None:
    """A decode step's table is far wider than most of its requests."""
    requests, keys = (3, 640) if run.device.type == "cpu" else (40, 40_960)
    pages, table = torch.zeros(keys // 64, 64, 132, dtype=torch.uint8), torch.randperm(keys // 64)[None]
    write_cache(pages, torch.arange(keys), torch.randn(keys, 128), format="fp8", ue8m0=False)
    q, weights = torch.randn(requests, 64, 128).bfloat16(), torch.randn(requests, 64)
    ends = torch.linspace(1, keys, requests).int()
    prefill = run(index_scores, q, PagedCache(pages, table, "fp8"), weights, ends=ends)
    each_alone = q[:, None], PagedCache(pages, table.expand(requests, -1), "fp8"), weights[:, None]
    expect_same(run(index_scores, *each_alone, ends=ends[:, None])[:, 0], prefill)
    expect(run(select, *each_alone, 100, ends=ends[:, None])[:, 0], formulas.topk(prefill, 100))

    rows = FORMATS["fp8"].decode(*FORMATS["fp8"].split(pages))[table[0]].flatten(0, 1)
    expect_within(prefill[None, -1:], *formulas.scores(q[None, -1:], rows[None], weights[None, -1:]))


@case
def the_largest_logit_comes_from_any_tile(run: Target) -> None:
    kv, q = torch.arange(700.0)[:, None], torch.tensor([2.0, -1]).view(1, 2, 1).expand(3, -1, -1)
    indices = torch.stack([torch.arange(700), torch.arange(700).roll(300), torch.full((700,), -1)])
    out, lse, max_logits = run(with_max_logits, q, kv + 1, indices, scale=0.5, v_dim=1, sink=torch.full((2,), 900.0))
    expect(max_logits, [[700, -0.5], [700, -0.5], [-math.inf] * 2])
    # Both must come from one back end, so the op is wrapped: `indexcache.testing` then puts no stand-in in its place.
    plain = run(functools.partial(sparse_attention), q, kv + 1, indices, scale=0.5, sink=torch.full((2,), 900.0))
    expect_same(out, plain[0])
    expect_same(lse, plain[1])


@case
def a_long_row_is_selected_in_pieces(run: Target) -> None:
    q, k, weights = torch.randn(1, 2, 8), torch.randn(9000, 8), torch.rand(1, 2)
    expect(run(select, q, k, weights, 300), formulas.topk(run(index_scores, q, k, weights), 300))


@case
def rows_that_mislead_a_sample(run: Target) -> None:
    """A sample sees only the best scores, or none of them. In the last row, a few lanes hold all of the best."""
    columns, noise = torch.arange(32_768), torch.rand(32_768)
    sampled = (columns % 32 < 8).float()
    for row in (noise + sampled, noise - sampled, noise + 2 * (1 - sampled) * (columns % 8192)):
        expect(run(topk, row[None], 3000), formulas.topk(row[None], 3000))
    few = noise.where(columns % 1000 == 9, math.nan)[None]
    expect(run(topk, few, 100), formulas.topk(few, 100))
