"""Cases for `index_scores` and `select`."""

import math
import random

import torch
from torch import Tensor

from indexcache.contract import formulas
from indexcache.contract.random_tensors import FLOATS, random_bounds, scrambled
from indexcache.contract.target import Target, case, expect, expect_same, expect_within, threads
from indexcache.ops import causal_ends, index_scores, select, topk


@case
def relu_comes_before_the_sum(run: Target) -> None:
    inputs = torch.eye(2)[None], torch.tensor([[3.0, -4], [1, 1]]), torch.ones(1, 2)
    expect(run(index_scores, *inputs), [[3.0, 2]])
    expect(run(select, *inputs, 1), [[0]])


@case
def weights_stay_in_fp32(run: Target) -> None:
    q, k = torch.ones(1, 1, 2, dtype=torch.bfloat16), torch.tensor([[1.0, 0]], dtype=torch.bfloat16)
    expect(run(index_scores, q, k, torch.tensor([[-1 - 2.0**-20]])), [[-1 - 2.0**-20]])


@case
def compressed_keys(run: Target) -> None:
    inputs = torch.ones(8, 1, 1), torch.tensor([[1.0], [9]]), torch.ones(8, 1)
    found = run(select, *inputs, 1, ends=causal_ends(8, ratio=4))
    expect(found[:, 0], [-1, -1, -1, 0, 0, 0, 0, 1])


@case
def chunked_prefill(run: Target) -> None:
    keys = 9 * torch.eye(12)[:, 5:6]
    for start, best in ((0, [0] * 4), (4, [0, 5, 5, 5]), (8, [5] * 4)):
        ends = causal_ends(4, start_pos=start)
        expect(run(select, torch.ones(4, 1, 1), keys[: start + 4], torch.ones(4, 1), 1, ends=ends)[:, 0], best)


@case
def relu_hides_no_nan_or_infinity(run: Target) -> None:
    for dtype in FLOATS:
        for bad in (math.nan, math.inf, -math.inf):
            q, k, weights = torch.ones(4, 3, 6, dtype=dtype), torch.ones(5, 6, dtype=dtype), torch.ones(4, 3)
            q[1, 2, 5] = k[3, 0] = weights[2, 1] = bad
            q[2] = -1  # so that ReLU gives the bad weight a 0 to multiply
            weights[3] = 0
            expected = torch.tensor([18.0, -math.inf, -math.inf, 0])[:, None].repeat(1, 5)
            expected[:, 3] = -math.inf
            expect(run(index_scores, q, k, weights), expected)
            expect(run(select, q, k, weights, 5), formulas.topk(expected, 5))


@case
def overflow_scores_minus_infinity(run: Target) -> None:
    for dtype in (torch.float32, torch.bfloat16):
        q, k = torch.full((1, 1, 2), 2.0**100), torch.tensor([[2.0**100, 0], [-(2.0**100), 0], [2.0**20, 0], [1, 0]])
        found = run(index_scores, q.to(dtype), k.to(dtype), torch.tensor([[2.0**10]]))
        expect(found, [[-math.inf, -math.inf, -math.inf, 2.0**110]])


@case
def unseen_keys_have_no_effect(run: Target) -> None:
    q, k, weights = _inputs(1, 5, 12, 32, 300, torch.bfloat16)
    bounds = {"starts": torch.tensor([7, 9, 50, 8, 7]), "ends": torch.tensor([200, 9, 201, 100, 8])}
    clean = run(index_scores, q, k, weights, **bounds)
    k[:, :7] = k[:, 201:] = math.nan
    expect_same(run(index_scores, q, k, weights, **bounds), clean)


@case
def odd_shapes(run: Target) -> None:
    for heads, k, queries in ((1, 1, 65), (12, 100, 7), (32, 2051, 1), (64, 512, 2)):
        _check(run, _inputs(1, 9 if run.emulated and queries > 9 else queries, heads, 128, 2100, torch.bfloat16), k, {})


@case
def random_inputs(run: Target) -> None:
    for rng in run.trials(60):
        batch, queries, keys = rng.choice([1, 2]), rng.choice([1, 2, 7, 40]), rng.choice([1, 47, 49, 500])
        heads, head_dim = rng.choice([1, 3, 16, 17, 40, 64, 70]), rng.choice([1, 2, 7, 16, 33, 128, 208])
        queries = min(queries, 7) if run.emulated else queries
        q, k, weights = _inputs(batch, queries, heads, head_dim, keys, rng.choice(FLOATS))
        if rng.random() < 0.2:
            k, weights = k.to(rng.choice(FLOATS)), weights.to(rng.choice(FLOATS))
        inputs = tuple(scrambled(x, rng) for x in (q, k, weights))
        _check(run, inputs, rng.choice([1, 8, 100]), random_bounds(rng, batch, queries, keys), rng)


@case
def a_row_keeps_its_bits(run: Target) -> None:
    """Whatever its batch mates, its chunk, the keys around its own and the number of threads."""
    for dtype, heads in zip(FLOATS[:2] * 2, (24, 40) if run.emulated else (24, 40, 70, 24), strict=False):
        q, k, weights = _inputs(2, 5 if run.emulated else 37, heads, 64, 1500, dtype)
        whole, chosen = run(index_scores, q, k, weights), run(select, q, k, weights, 50)
        for count, rows in ((1, slice(0, 1)), (2, slice(3, 4)), (3, slice(2, 30))):
            with threads(count):
                part = q[1, rows], k[1], weights[1, rows]
                expect_same(run(index_scores, *part), whole[1, rows])
                expect_same(run(select, *part, 50), chosen[1, rows])
                expect_same(run(index_scores, part[0], k[1, 13:777], part[2]), whole[1, rows, 13:777])


@case
def equal_keys_tie_exactly(run: Target) -> None:
    q, k, weights = _inputs(1, 3, 20, 48, 1, torch.bfloat16)
    expect(run(select, q, k.expand(1, 1000, -1), weights, 5), torch.arange(5).int().expand(1, 3, -1))


@case
def many_rows(run: Target) -> None:
    q, k, weights = _inputs(1, 1, 2, 4, 6, torch.float32)
    rows = 70 if run.emulated else 65_536
    found = run(select, q.expand(1, rows, -1, -1), k, weights.expand(1, rows, -1), 3)
    expect(found, run(select, q, k, weights, 3).expand(1, rows, -1))


@case
def empty_inputs(run: Target) -> None:
    for batch, queries, keys in ((0, 3, 5), (2, 0, 5), (2, 3, 0)):
        inputs = _inputs(batch, queries, 2, 4, keys, torch.float32)
        expect(run(index_scores, *inputs), torch.empty(batch, queries, keys))
        expect(run(select, *inputs, 4), torch.full((batch, queries, 4), -1).int())


@case
def gradients(run: Target) -> None:
    inputs = [x.requires_grad_() for x in _inputs(2, 5, 3, 8, 1100, torch.float32)]
    ends, upstream = torch.tensor([0, 3, 700, 1100, 1030]), torch.randn(2, 5, 1100)
    found = torch.autograd.grad(run(index_scores, *inputs, ends=ends), inputs, upstream)
    exact = torch.autograd.grad(formulas.scores(*inputs, ends=ends)[0], inputs, upstream.double())
    torch.testing.assert_close(found, exact, rtol=1e-4, atol=1e-3)


def _inputs(batch: int, queries: int, heads: int, head_dim: int, keys: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
    q, k = torch.randn(batch, queries, heads, head_dim), torch.randn(batch, keys, head_dim)
    return q.to(dtype), k.to(dtype), torch.randn(batch, queries, heads)


def _check(
    run: Target, inputs: tuple[Tensor, ...], k: int, bounds: dict[str, Tensor], rng: random.Random | None = None
) -> None:
    """The scores are the formula's up to rounding, and `select` is exactly their top-k."""
    found = run(index_scores, *inputs, **bounds)
    expect_within(found, *formulas.scores(*inputs, **bounds))
    order, offset = (rng.choice(["position", "score"]), rng.choice([0, 5])) if rng else ("position", 0)
    expected = formulas.topk(found, k, order, offset)
    expect(run(select, *inputs, k, order=order, offset=offset, **bounds), expected)
    expect(run(topk, found, k, order=order, offset=offset), expected)
