"""Cases for `attention_weights`, which an indexer learns from."""

import math

import torch

from indexcache.contract import gradient_formulas
from indexcache.contract.random_tensors import FLOATS, scrambled, spoil_unlisted
from indexcache.contract.target import Target, case, expect, expect_same, expect_within, threads
from indexcache.ops.teacher import attention_weights


@case
def random_inputs(run: Target) -> None:
    for rng in run.trials(40):
        batch, queries, keys = rng.choice([1, 2]), rng.choice([1, 5]), rng.choice([1, 30, 100])
        groups, head_dim = rng.choice([(), (), (1,), (2,), (3,)]), rng.choice([1, 7, 16, 33, 80])
        heads, dtype = math.prod(groups) * rng.choice([1, 2, 3, 4, 9, 13, 16, 70]), rng.choice(FLOATS)
        q = torch.randn(batch, queries, heads, head_dim).to(dtype)
        kv = torch.randn(batch, keys, *groups, head_dim).to(rng.choice([dtype, dtype, *FLOATS]))
        lists = (batch, queries, *rng.choice([(), groups]), rng.choice([1, 2, 9, 97, 400]))
        indices = torch.randint(-1 - keys // 8, keys + 2, lists, dtype=rng.choice([torch.int32, torch.int64]))
        scale, sink = rng.choice([1, -1, 2]) * head_dim**-0.5, rng.choice([None, scrambled(torch.randn(heads), rng)])

        expected = gradient_formulas.attention_weights(q, kv, indices, scale, sink)
        spoil_unlisted(kv, indices)
        found = run(attention_weights, *(scrambled(x, rng) for x in (q, kv, indices)), scale, sink=sink)
        expect_within(found, *expected)


@case
def extreme_logits(run: Target) -> None:
    """A huge one takes all the weight, -inf takes none, and NaN spoils its own row but for the invalid places."""
    kv = torch.tensor([[1e4], [-1e4], [-math.inf], [math.nan]])
    indices = torch.tensor([[1, 0, -1], [2, 1, 1], [2, 2, 4], [-1, -1, -1], [0, 3, -1]])
    found = run(attention_weights, torch.ones(5, 2, 1), kv, indices, 1.0)
    expected = torch.tensor([[0, 1, 0], [0, 0.5, 0.5], [0, 0, 0], [0, 0, 0], [math.nan, math.nan, 0]])
    expect_within(found, expected.double(), expected.double() * 2.0**-9)
    expect(run(attention_weights, torch.ones(5, 2, 1), kv[:0], indices, 1.0), torch.zeros(5, 3))


@case
def a_row_keeps_its_bits(run: Target) -> None:
    """In C++, whatever its batch mates and the number of threads."""
    if run.backend != "cpu":
        return
    q, kv, indices = torch.randn(2, 9, 18, 40), torch.randn(2, 300, 2, 40), torch.randint(-1, 300, (2, 9, 200))
    whole = run(attention_weights, q, kv, indices, 0.2)
    with threads(3):
        expect_same(run(attention_weights, q[1, 2:6], kv[1], indices[1, 2:6], 0.2), whole[1, 2:6])
