"""Cases for certified selection: inputs that would show a bound on the integer estimates' error to be too small.

Any back end must return the top-k of its own scores for them. One that certifies must also be seen to have done so.
"""

import math
import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from indexcache.backends import cpu, native
from indexcache.contract import formulas
from indexcache.contract.random_tensors import FLOATS, random_bounds, scrambled
from indexcache.contract.target import Target, case, expect, threads
from indexcache.ops import PagedCache, causal_ends, index_scores, select, write_cache

_TOKEN_BYTES: dict[str, Callable[[int], int]] = {"fp8": lambda size: size + 4, "mxfp4": lambda size: size * 17 // 32}


@case
def hard_inputs(run: Target) -> None:
    for number, rng in enumerate(run.trials(42)):
        batch, queries, keys = rng.choice([1, 2]), rng.choice([1, 3]), rng.choice([1, 70, 300, 1100])
        heads, head_dim = rng.choice([1, 2, 17, 32, 70]), rng.choice([1, 3, 32, 33, 128])
        q, k = torch.randn(batch, queries, heads, head_dim), torch.randn(batch, keys, head_dim)
        weights = torch.randn(batch, queries, heads) + rng.choice([0, 3, -3])  # of both signs, or nearly all of one
        for harden in (_HARDENERS[number % len(_HARDENERS)], *rng.sample(_HARDENERS, rng.choice([0, 1]))):
            harden(rng, q, k, weights)
        dtype = rng.choice([torch.float32, *FLOATS])
        inputs = (scrambled(x, rng) for x in (q.to(dtype), k.to(dtype), weights))
        order, bounds = rng.choice(["position", "position", "score"]), random_bounds(rng, batch, queries, keys)
        with threads(rng.choice([1, 2, 3])):
            tally = _check(run, *inputs, top_k=rng.choice([1, 10, 64, 400]), order=order, when="always", **bounds)
        expect(torch.tensor(tally.certified_rows == batch * queries), _certifies(run))


@case
def errors_that_reach_the_bound(run: Target) -> None:
    """Each row's rounding is as large as it can be, and points along the other row, so the estimates mislead."""
    for number, rng in enumerate(run.trials(12)):
        size, levels = rng.choice([32, 128]), (127, 4095)[number % 2]
        # Rows whose largest element is `levels` have the nearest integers as their codes.
        signs = torch.randn(size).sign()
        sides = torch.randn(400, 1).sign()
        if number % 4 < 2:  # the keys' rounding
            q = levels * signs
            k = (torch.rand(400, size) < 0.5) * signs + 0.499 * sides * signs
            k[:, 1:] -= (torch.rand(400, size - 1) < 0.5 + 0.499 * sides) * signs[1:]
        else:  # the query's
            q = 0.499 * signs
            k = levels * sides * signs
            q[1], k[:, 1] = levels, (0.499 * size * (1 - sides[:, 0]) + torch.randint(-3, 4, (400,))).round()
        q[0], k[:, 0] = levels * (number % 4 < 2), levels
        heads = rng.choice([1, 4])
        weights = rng.choice([1, -1]) * (0.5 + torch.rand(1, heads))
        for top_k in (20, 120):
            _check(run, q.expand(1, heads, -1), k, weights, top_k=top_k)


@case
def every_cache_format(run: Target) -> None:
    for number, rng in enumerate(run.trials(9)):
        format, dtype = ("fp8", "mxfp4", None)[number % 3], rng.choice(FLOATS[:2])
        q, k, weights = torch.randn(1, 5, 32, 64), torch.randn(2, 320, 64), torch.randn(1, 5, 32)
        rng.choice([_near_ties, _outliers, _spread_norms])(rng, q, k, weights)
        shape = 40, 16, _TOKEN_BYTES[format](64) if format else 64
        pages, table = run.place(torch.zeros(shape, dtype=torch.uint8 if format else dtype)), torch.randperm(40)
        slots = table[:, None] * 16 + torch.arange(16)
        write_cache(pages, run.place(slots.view(2, -1)), run.place(k), format=format)
        if format == "fp8":  # scales that no writer makes
            pages.flatten(1)[3, -16:] = run.place(torch.tensor([-0.01, math.nan, 1e30, 1e-44]).view(torch.uint8))
        table[rng.randrange(40)] = -1
        cache = PagedCache(pages, table.view(2, -1), format, requests=torch.tensor([1, 1, 0, -1, 1]))
        tally = _check(run, q[0].to(dtype), cache, weights[0], top_k=30, ends=torch.tensor([320, 319, 200, 9, 31]))
        expect(torch.tensor(tally.certified_rows == 4), _certifies(run))


@case
def it_is_chosen_where_it_pays_and_falls_back_on_ties(run: Target) -> None:
    keys = 8200 if _certifies(run) else 300
    q, k, weights = torch.randn(3, 8, 32, 64), torch.randn(3, keys, 64), torch.randn(3, 8, 32)
    k[1] = k[1, 0] + 1e-6 * k[1]
    tally = _check(run, q, k, weights, top_k=100, when="where it pays", ends=causal_ends(8, start_pos=keys - 8))
    expect(torch.tensor([tally.certified_rows, tally.fallback_rows]).int(), [16, 8] if _certifies(run) else [0, 0])
    expect(torch.tensor(0 < tally.rescored_keys < 16 * keys // 10), _certifies(run))


@case
def twelve_bits_serve_where_eight_leave_too_much_in_doubt(run: Target) -> None:
    has_twelve = _certifies(run) and not native.instruction_set().startswith("neon")
    q, k, weights = torch.randn(8, 32, 64), torch.randn(8200 if has_twelve else 300, 64), torch.randn(8, 32)
    k[:, 0] += 40  # one large column takes most of each key's codes
    q[..., 0] /= 40
    expect(torch.tensor(_check(run, q, k, weights, top_k=100, when="where it pays").certified_rows == 8), has_twelve)


@case
def other_calls_are_left_to_the_full_scan(run: Target) -> None:
    q, k, weights = torch.randn(2, 4, 8), torch.randn(90, 8), torch.randn(2, 4)
    tallies = [
        _check(run, q, k, weights, top_k=5, when="where it pays"),
        _check(run, q, k, weights, top_k=5, when="never"),
        _check(run, q, k, weights, top_k=5, bias=weights),
        _check(run, q, k, weights, top_k=5, int8=True),
        _check(run, q, k, weights, top_k=5, candidates=torch.arange(50).expand(2, -1)),
        _check(run, q, k.view(45, 2, 8), weights, top_k=5),
    ]
    expect(torch.tensor([tally == cpu.Tally() for tally in tallies]), [True] * len(tallies))


def _certifies(run: Target) -> bool:
    return run.backend == "cpu" and cpu.can_certify()


def _check(
    run: Target,
    *inputs: Tensor | PagedCache,
    top_k: int,
    order: str = "position",
    when: cpu.When = "always",
    **options: Any,
) -> cpu.Tally:
    expected = formulas.topk(run(index_scores, *inputs, **options), top_k, order)
    for way in ("always finely", when) if when == "always" and _certifies(run) else (when,):
        with cpu.certifying(way) as tally:
            expect(run(select, *inputs, top_k, order=order, **options), expected)
    return tally


# Each of these changes q [B,T,H,D], k [B,S,D] or the weights in place.


def _near_ties(rng: random.Random, q: Tensor, k: Tensor, weights: Tensor) -> None:
    """Clusters of keys that differ by nothing, by the full scan's own rounding, or by about one code."""
    centres = k[:, torch.randint(min(rng.choice([1, 5]), k.shape[1]), k.shape[1:2])]
    k.copy_(centres + k * rng.choice([0, 1e-7, 3e-4, 1e-2]))


def _outliers(rng: random.Random, q: Tensor, k: Tensor, weights: Tensor) -> None:
    """A few elements, or one column, that leave the rest of their rows with few codes."""
    for x in rng.sample([q, k, weights], rng.choice([1, 2])):
        x[torch.rand(rng.choice([x.shape, x.shape[-1:]])).expand(x.shape) < 0.02] *= rng.choice([30, 3000])


def _spread_norms(rng: random.Random, q: Tensor, k: Tensor, weights: Tensor) -> None:
    for x in (q, k):
        x *= torch.randn(*x.shape[:-1], 1).mul(rng.choice([1, 4])).exp()


def _huge_or_tiny(rng: random.Random, q: Tensor, k: Tensor, weights: Tensor) -> None:
    """On both sides of the limits of the proof, and out to overflow and subnormals."""
    for x in (q, k, weights):
        x[:, :: rng.choice([1, 1, 3])] *= 2.0 ** rng.choice([0, 18, 19, 62, 125, -20, -31, -70, -130])


def _not_finite(rng: random.Random, q: Tensor, k: Tensor, weights: Tensor) -> None:
    k[..., -1][torch.rand(k.shape[:2]) < rng.choice([0.02, 0.97])] = rng.choice([math.nan, math.inf, -math.inf])
    rng.choice([q, weights])[0, 0, 0] = rng.choice([math.nan, math.inf, 0])


def _cancelling_heads(rng: random.Random, q: Tensor, k: Tensor, weights: Tensor) -> None:
    """Nearly equal heads whose weights sum to nothing, so that rounding is most of a score."""
    q.copy_(q[:, :, :1] + q * rng.choice([0, 1e-6, 1e-3]))
    weights -= weights.mean(-1, keepdim=True)


def _mostly_zero_scores(rng: random.Random, q: Tensor, k: Tensor, weights: Tensor) -> None:
    q += 1
    k -= torch.rand(*k.shape[:2], 1) * 3
    k[:, ::7] = 0


_HARDENERS = _near_ties, _outliers, _spread_norms, _huge_or_tiny, _not_finite, _cancelling_heads, _mostly_zero_scores
