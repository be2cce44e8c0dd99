"""Cases for `sparse_attention`."""

import math
from typing import Any

import torch
from torch import Tensor

from indexcache.contract import formulas
from indexcache.contract.random_tensors import FLOATS, scrambled, spoil_unlisted
from indexcache.contract.target import Target, case, expect, expect_dtype, expect_same, expect_within, threads
from indexcache.ops import sparse_attention


@case
def empty_first_tile(run: Target) -> None:
    for gap in (64, 600):
        indices = torch.tensor([[-1] * gap + [0, 1], [-1] * (gap + 2)])
        out, lse = run(sparse_attention, torch.zeros(2, 1, 1), torch.tensor([[2.0], [4]]), indices, scale=1.0)
        expect(out.flatten(), [3.0, 0])
        torch.testing.assert_close(lse.flatten(), torch.tensor([math.log(2), -math.inf]))


@case
def an_invalid_index_is_no_address(run: Target) -> None:
    for invalid in ([-1, -1, -1], [4, -2, 2**31 - 1], [2**32, 2**32 + 3, -(2**32)]):
        kv = torch.tensor([[math.nan], [5], [7], [math.nan]], requires_grad=True)
        out, _ = run(sparse_attention, torch.ones(1, 1, 1), kv, torch.tensor([[1, *invalid]]), scale=1.0)
        expect(out.flatten(), [5.0])
        expect(torch.autograd.grad(out.sum(), kv)[0].flatten(), [0.0, 1, 0, 0])


@case
def a_sink_joins_the_denominator_but_not_lse(run: Target) -> None:
    sink = torch.tensor([math.log(2), -math.inf, 1e4])
    inputs = torch.zeros(2, 3, 1), torch.tensor([[2.0], [4]]), torch.tensor([[0, 1], [-1, -1]])
    out, lse = run(sparse_attention, *inputs, scale=1.0, sink=sink)
    torch.testing.assert_close(out[..., 0], torch.tensor([[1.5, 3, 0], [0, 0, 0]]))
    torch.testing.assert_close(lse, torch.tensor([[math.log(2)] * 3, [-math.inf] * 3]))


@case
def huge_logits(run: Target) -> None:
    kv = torch.stack([torch.arange(700.0), torch.full((700,), 1000.0)], 1)
    for sign, best in ((1, 699), (-1, 0)):
        q = torch.tensor([[[200.0 * sign, -64]]])
        out, lse = run(sparse_attention, q, kv, torch.arange(700)[None], scale=1.0, v_dim=1)
        expect(out.flatten(), [float(best)])
        expect(lse.flatten(), [200.0 * best - 64_000])


@case
def a_selected_nan_shows_in_its_own_row_only(run: Target) -> None:
    kv = torch.tensor([[1.0, 1], [math.nan, 1], [3, 3]])
    out, lse = run(sparse_attention, torch.zeros(2, 1, 2), kv, torch.tensor([[0, 1], [0, 2]]), scale=1.0)
    expect(out[:, 0], [[math.nan, math.nan], [2, 2]])
    expect(lse.isnan().flatten(), [True, False])


@case
def infinite_inputs(run: Target) -> None:
    """A logit of -inf has no weight, one of +inf spoils its head, and a bad value spoils its column."""
    inf, nan = math.inf, math.nan
    kv = torch.tensor([[2.0, 3, 0], [4, 5, inf], [6, 7, -inf], [inf, 9, -inf], [8, 9, 2.0**100]])
    rows = [[0, 1], [0, 2], [2, 2], [0, 3], [3, -1], [0, 4]]
    # A gap parts the two keys into segments.
    variants = (torch.float32, 0, None, 0), (torch.bfloat16, 600, None, 0), (torch.float32, 70, kv, 0)
    for dtype, gap, v, padding in (*variants, (torch.bfloat16, 70, None, 29), (torch.bfloat16, 70, kv.bfloat16(), 0)):
        indices = torch.tensor([[first, *[2] * gap, second] for first, second in rows])
        q = torch.tensor([2.0**-120, 0, 2.0**100]).expand(len(rows), 1, 3).clone()
        q[3:5, 0, 0] = -1
        padded = (torch.nn.functional.pad(x.to(dtype), (0, padding)) for x in (q, kv))
        out, lse = run(sparse_attention, *padded, indices, v=v, scale=1.0, v_dim=2)
        expect(out[:, 0].float(), [[nan, nan], [2, 3], [0, 0], [nan, 3], [nan, 0], [nan, nan]])
        expect(lse[:, 0].round(), [nan, 0, -inf, -2, -inf, nan])


@case
def production_and_odd_shapes(run: Target) -> None:
    shapes = ((1, 65, 1, 576, 512), (12, 7, 100, 512, None), (32, 1, 2051, 576, 512), (128, 2, 300, 576, 512))
    for heads, queries, k, head_dim, v_dim in shapes:
        inputs = _inputs(1, min(queries, 3) if run.emulated else queries, heads, head_dim, 2100, k, torch.bfloat16)
        _check(run, *inputs, scale=head_dim**-0.5, v_dim=v_dim)


@case
def random_inputs(run: Target) -> None:
    for rng in run.trials(60):
        batch, queries, keys = rng.choice([1, 2]), rng.choice([1, 2, 5]), rng.choice([1, 30, 400])
        heads, head_dim = rng.choice([1, 3, 16, 17, 40, 64, 70]), rng.choice([1, 2, 7, 16, 33, 80, 130])
        k, dtype = rng.choice([1, 2, 9, 257, 700]), rng.choice(FLOATS)
        q, kv, indices = _inputs(batch, queries, heads, head_dim, keys, k, dtype)
        kv = kv.to(rng.choice(FLOATS)) if rng.random() < 0.2 else kv
        inputs = (scrambled(x, rng) for x in (q, kv, indices.to(rng.choice([torch.int32, torch.int64]))))
        sink = rng.choice([None, scrambled(torch.randn(heads).to(rng.choice(FLOATS)), rng)])
        scale, v_dim = rng.choice([1, -1, 2]) * head_dim**-0.5, rng.choice([None, rng.randint(1, head_dim)])
        _check(run, *inputs, scale=scale, v_dim=v_dim, sink=sink)


@case
def a_row_keeps_its_bits(run: Target) -> None:
    """Whatever its batch mates, its chunk and the number of threads."""
    for dtype in FLOATS[:2]:
        q, kv, indices = _inputs(2, 4 if run.emulated else 19, 40, 48, 900, 700, dtype)
        options: dict[str, Any] = {"scale": 0.2, "v_dim": 32, "sink": torch.randn(40)}
        whole = run(sparse_attention, q, kv, indices, **options)
        for count, rows in ((1, slice(0, 1)), (2, slice(3, 4)), (3, slice(2, 9)), (16, slice(1, 2))):
            with threads(count):
                part = run(sparse_attention, q[1, rows], kv[1], indices[1, rows], **options)
            for found, expected in zip(part, whole, strict=True):
                expect_same(found, expected[1, rows])


@case
def few_heads(run: Target) -> None:
    """As a tensor-parallel rank has. Logits that keep rising move a running softmax's maximum at every step."""
    for rng in run.trials(24):
        heads, head_dim, queries = rng.randint(1, 9), rng.choice([32, 96]), rng.choice([2, 5 if run.emulated else 35])
        q, kv, indices = _inputs(1, queries, heads, head_dim, 400, rng.choice([1, 63, 65, 700]), rng.choice(FLOATS))
        q[..., 0], kv[..., 0] = 1, torch.linspace(0, rng.choice([0, 100]), 400)
        inputs = q, scrambled(kv, rng), indices.sort().values
        inputs[2][0, 0, 5:] = -1
        options: dict[str, Any] = {"scale": 0.2, "v_dim": rng.choice([None, 7, 32])}
        _check(run, *inputs, **options)
        whole = run(sparse_attention, *inputs, **options)
        with threads(rng.choice([1, 2, 3])):
            alone = run(sparse_attention, q[:, -1:], inputs[1].contiguous(), inputs[2][:, -1:], **options)
        for found, expected in zip(alone, whole, strict=True):
            expect_same(found, expected[:, -1:])


@case
def many_rows(run: Target) -> None:
    q, kv, indices = _inputs(1, 1, 2, 4, 6, 5, torch.float32)
    rows = 70 if run.emulated else 65_536
    out, _ = run(sparse_attention, q.expand(1, rows, -1, -1), kv, indices.expand(1, rows, -1), scale=1.0)
    expect(out, run(sparse_attention, q, kv, indices, scale=1.0)[0].expand_as(out))


@case
def empty_inputs(run: Target) -> None:
    for batch, queries, keys, k in ((0, 3, 5, 2), (2, 0, 5, 2), (2, 3, 0, 2), (2, 3, 5, 0)):
        out, lse = run(sparse_attention, *_inputs(batch, queries, 2, 4, keys, k, torch.float32), scale=1.0, v_dim=3)
        expect(out, torch.zeros(batch, queries, 2, 3))
        expect(lse, torch.full((batch, queries, 2), -math.inf))


def _inputs(
    batch: int, queries: int, heads: int, head_dim: int, keys: int, k: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """Some indices are invalid, and some repeat."""
    q, kv = torch.randn(batch, queries, heads, head_dim), torch.randn(batch, keys, head_dim)
    return q.to(dtype), kv.to(dtype), torch.randint(-1 - keys // 8, keys + 2, (batch, queries, k), dtype=torch.int32)


def _check(run: Target, q: Tensor, kv: Tensor, indices: Tensor, **options: Any) -> None:
    out, lse, out_margin, lse_margin = formulas.attention(q, kv, indices, **options)
    spoil_unlisted(kv, indices)
    found = run(sparse_attention, q, kv, indices, **options)
    expect_dtype(found[0], q.dtype)
    expect_dtype(found[1], torch.float32)
    expect_within(found[0], out, out_margin)
    expect_within(found[1], lse, lse_margin)
