"""Cases for the score by which dense models select."""

import math

import torch
from torch.nn.functional import pad

from indexcache.contract import formulas
from indexcache.contract.random_tensors import FLOATS, random_bounds, scrambled
from indexcache.contract.target import Target, case, expect, expect_same, expect_within, threads
from indexcache.ops import PagedCache
from indexcache.ops.pooled import pooled_scores

INF = math.inf


@case
def each_head_shares_out_one(run: Target) -> None:
    """exp(-200) is 0 in fp32, so a head's best keys share equally, however large their logits are."""
    q = torch.tensor([1.0, -1, 1, 0]).view(1, 4, 1).expand(4, 4, 1)
    k = torch.tensor([[3.0, 1], [3, 2], [1, 2], [2, 3]])[..., None]
    bounds = {"starts": torch.tensor([0, 1, 3, 2]), "ends": torch.tensor([4, 3, 9, 2])}
    wanted = [[0.75, 0.75, 1.25, 1.25], [-INF, 2, 2, -INF], [-INF, -INF, -INF, 4], [-INF] * 4]
    for scale in (200.0, 1e7 / 3, 1e38):
        expect(run(pooled_scores, q, k, scale, **bounds), wanted)
    expect(run(pooled_scores, q, k[:0], 1.0), torch.zeros(4, 0))


@case
def a_head_leaves_out_a_logit_that_is_not_finite(run: Target) -> None:
    """The other head still counts that key. The last two overflow: in the product, and when scaled."""
    for bad, scale in ((math.nan, 1.0), (INF, 1.0), (-INF, -1.0), (-INF, 0.0), (3e38, 0.25), (-1e38, 4.0)):
        q, k = torch.full((2, 2, 3), 2.0), torch.zeros(3, 2, 3)
        k[1, 0, 2], q[1, 1, 0] = bad, INF
        k[2, 1] = math.nan
        expect(run(pooled_scores, q, k, scale), [[1.0, -INF, -INF], [-INF] * 3])


@case
def random_inputs(run: Target) -> None:
    for rng in run.trials(48):
        batch, queries = rng.choice([1, 2]), rng.choice([1, 2, 5 if run.emulated else 37])
        keys, groups = rng.choice([1, 49, 333, 590 if run.emulated else 4500]), rng.choice([1, 2, 3])
        head_dim, dtype = rng.choice([1, 7, 33, 64, 128, 512]), rng.choice(FLOATS)
        q = torch.randn(batch, queries, groups * rng.randint(1, 9), head_dim).to(dtype)
        k = torch.randn(batch, keys, groups, head_dim).to(rng.choice([dtype, dtype, *FLOATS]))
        scale, bounds = rng.choice([1, 1, -1, 30]) * head_dim**-0.5, random_bounds(rng, batch, queries, keys)
        seen = formulas.visible(torch.empty(batch, queries, keys), **bounds)
        exact = formulas.pooled_scores(q, k, scale, seen)
        k[~seen.any(1)] = rng.choice([math.nan, INF, 6e4])
        expect_within(run(pooled_scores, scrambled(q, rng), scrambled(k, rng), scale, **bounds), *exact)


@case
def pages_may_be_missing_and_requests_mixed(run: Target) -> None:
    for rng in run.trials(12):
        tokens, groups, dtype = rng.choice([3, 16, 100]), rng.choice([1, 2]), rng.choice(FLOATS)
        width, requests = 200 // tokens + 1, torch.tensor([0, 0, 1, -1, 2])
        q, pages = torch.randn(5, 3 * groups, 24).to(dtype), torch.randn(2 * width, tokens, groups, 24).to(dtype)
        table = torch.randperm(2 * width).view(2, width)
        k, bounds = pages[table].flatten(1, 2)[requests % 2], random_bounds(rng, 1, 5, width * tokens)
        bounds = {name: x.flatten() for name, x in bounds.items()}
        whole = run(pooled_scores, q, PagedCache(scrambled(pages, rng), table, requests=requests % 2), 0.3, **bounds)
        apart = {name: x[:, None] for name, x in bounds.items()}
        expect_same(run(pooled_scores, q[:, None], k, 0.3, **apart)[:, 0], whole)

        table[0, 1], table[1, -1] = -1, len(pages)
        exists = ((table >= 0) & (table < len(pages)))[requests % 2] & (requests == requests % 2)[:, None]
        seen = formulas.visible(whole, **bounds) & exists.repeat_interleave(tokens, 1)
        found = run(pooled_scores, q, PagedCache(pages, table, requests=requests), 0.3, **bounds)
        expect_within(found[:, None], *formulas.pooled_scores(q[:, None], k, 0.3, seen[:, None]))


@case
def a_row_keeps_its_bits(run: Target) -> None:
    """In prefill and in decode, whatever the unseen keys before and after its own and the number of threads."""
    shapes = [(2, 3, 64, torch.bfloat16), (1, 9, 40, torch.float32), (3, 1, 128, torch.float16)]
    variants = [(1, slice(0, 1), 0, 0), (2, slice(-1, None), 37, 0), (5, slice(2, 6), 1, 700)]
    queries, keys = (6, 600) if run.emulated else (70, 4500)
    for groups, per_group, head_dim, dtype in shapes[:1] if run.emulated else shapes:
        q = torch.randn(queries, groups * per_group, head_dim).to(dtype)
        k = torch.randn(keys, groups, head_dim).to(dtype)
        starts, ends = torch.arange(queries) // 3 * 5, torch.linspace(70, keys, queries).long()
        prefill = run(pooled_scores, q, k, 0.2, starts=starts, ends=ends)
        for count, rows, before, after in variants:
            end = int(ends[rows].max())
            moved = pad(k[:end], (0, 0, 0, 0, before, after), value=math.nan)
            with threads(count):
                found = run(pooled_scores, q[rows], moved, 0.2, starts=starts[rows] + before, ends=ends[rows] + before)
            expect_same(found, pad(prefill[rows, :end], (before, after), value=-INF))
