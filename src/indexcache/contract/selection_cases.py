"""Cases for `topk`."""

import math
import random

import torch
from torch import Tensor

from indexcache.contract import formulas
from indexcache.contract.random_tensors import FLOATS, random_bounds, scrambled
from indexcache.contract.target import Target, case, expect, threads
from indexcache.ops import topk

NAN, INF = math.nan, math.inf


@case
def clustered_scores(run: Target) -> None:
    row = 1 + torch.arange(20_000) * 2.0**-20
    for order in (torch.arange(20_000), torch.arange(20_000).flip(0), torch.randperm(20_000)):
        best = (order >= 17_952).nonzero()[:, 0].int()
        for rows in (1, 2 if run.emulated else 33):
            expect(run(topk, row[order].expand(rows, -1), 2048), best.expand(rows, -1))


@case
def only_finite_scores_are_chosen(run: Target) -> None:
    expect(run(topk, torch.tensor([[NAN, 2, NAN, 1, NAN]]), 4), [[1, 3, -1, -1]])
    largest = torch.finfo(torch.float32).max
    row = torch.tensor([[INF, -largest, -INF, -NAN, largest, 1e-45, -1e-45, 0]])
    expect(run(topk, row, 6, order="score"), [[4, 5, 7, 6, 1, -1]])


@case
def ties_go_to_the_lower_index(run: Target) -> None:
    row = torch.tensor([-0.0, 0.0]).repeat(1, 4096)
    row[0, 100], row[0, 5000] = 1, 2
    for _ in run.trials(5):
        expect(run(topk, row, 4), [[0, 1, 100, 5000]])
        expect(run(topk, row, 4, order="score"), [[5000, 100, 0, 1]])


@case
def batch_mates_do_not_matter(run: Target) -> None:
    row = torch.arange(4096.0) % 3
    expect(run(topk, row[None], 4), [[2, 5, 8, 11]])
    for rows, length in ((5 if run.emulated else 65, 4096), (2, 100_000)):
        scores, ends = torch.randn(rows, length), torch.full((rows,), length)
        scores[1, :4096], ends[1] = row, 4096
        expect(run(topk, scores, 4, ends=ends)[1], [2, 5, 8, 11])


@case
def negative_and_short_lengths(run: Target) -> None:
    ends = torch.tensor([5, 6, 5, 6, 5, 6, -1, 0])
    for k in (512, 1024):
        expected = torch.arange(k).int().where(torch.arange(k) < ends[:, None], -1)
        expect(run(topk, torch.randn(8, 16_384), k, ends=ends), expected)


@case
def bounds_beyond_int32_are_clamped(run: Target) -> None:
    starts, ends = torch.tensor([-(2**40), 2**32, 0]), torch.tensor([2**32 + 1, 2**40, -(2**32) + 2])
    expect(run(topk, torch.ones(3, 3), 3, starts=starts, ends=ends), [[0, 1, 2], [-1] * 3, [-1] * 3])


@case
def stale_scratch(run: Target) -> None:
    scores, best = torch.arange(40_000.0).expand(2, -1), torch.arange(38_976, 40_000).int().expand(2, -1)
    expect(run(topk, scores, 1024), best)
    for _ in range(1 if run.emulated else 100):  # these meet what the call before left
        expect(topk(run.place(scores), 1024, backend=run.backend).cpu(), best)


@case
def left_padding(run: Target) -> None:
    expect(run(topk, torch.tensor([[9.0, 9, 1, 3, 2]]), 2, starts=torch.tensor([2])), [[3, 4]])


@case
def many_rows(run: Target) -> None:
    rows = 70 if run.emulated else 65_536
    expect(run(topk, torch.tensor([1.0, 5, 2, 4]).expand(rows, -1), 2), torch.tensor([1, 3]).int().expand(rows, -1))


@case
def offset_and_out(run: Target) -> None:
    buffer = run.place(torch.full((2, 7), 99, dtype=torch.int32))
    scores = torch.tensor([[1.0, 3, 2], [NAN, 0, NAN]])
    run(topk, scores, 3, order="score", offset=128, out=buffer[:, 2:5])
    expect(buffer.cpu(), [[99, 99, 129, 130, 128, 99, 99], [99, 99, 129, -1, -1, 99, 99]])
    expect(run(topk, scores, 1, offset=2**31 - 3), [[2**31 - 2]] * 2)


@case
def empty_inputs(run: Target) -> None:
    for shape in ((0, 3, 5), (2, 0, 5), (2, 3, 0)):
        expect(run(topk, torch.empty(shape), 4), torch.full((*shape[:2], 4), -1).int())


@case
def random_rows(run: Target) -> None:
    for rng in run.trials(120):
        batch, queries = rng.choice([1, 2]), rng.choice([1, 3])
        keys, k = rng.choice([1, 15, 257, 3000, 9000, 33_000]), rng.choice([1, 7, 100, 512, 1024, 2051])
        scores = torch.stack([_hard_row(rng, keys) for _ in range(batch * queries)]).view(batch, queries, keys)
        scores = scrambled(scores.to(rng.choice([torch.float32, *FLOATS])), rng)
        order, offset = rng.choice(["position", "score"]), rng.choice([0, 9])
        bounds = random_bounds(rng, batch, queries, keys)
        expected = formulas.topk(scores, k, order, offset, **bounds)
        expect(run(topk, scores, k, order=order, offset=offset, **bounds), expected)


@case
def long_rows_split_between_threads(run: Target) -> None:
    for rng in run.trials(16):
        keys, k, order = rng.choice([70_001, 200_000]), rng.choice([3, 2048]), rng.choice(["position", "score"])
        scores, bounds = _hard_row(rng, keys)[None, None], random_bounds(rng, 1, 1, keys)
        with threads(rng.choice([1, 2, 5])):
            expect(run(topk, scores, k, order=order, **bounds), formulas.topk(scores, k, order, 0, **bounds))


def _hard_row(rng: random.Random, length: int) -> Tensor:
    """Scores that defeat a sampled threshold, a histogram or a buffer of fixed size."""
    noise, ramp = torch.randn(length), torch.arange(length).float()
    any_bits = torch.randint(-(2**31), 2**31, (length,), dtype=torch.int32).view(torch.float32)
    rows = [noise, noise.round(), noise.relu(), ramp, -ramp, ramp % 32, ramp // 700, 0 * ramp, 1 + noise * 1e-6]
    row = rng.choice([*rows, any_bits, noise + 50 * (ramp > length * 0.99)])
    return row.where(torch.rand(length) >= rng.choice([0, 0, 0.1, 0.99]), rng.choice([NAN, INF, -INF]))
