"""Cases for filling a cache, and for the steps that go before it.

`write_cache` and `hadamard` take no `backend`: the device's kernel serves, and must give torch's bits.
"""

import itertools
import math
import random

import torch
from torch import Tensor

from indexcache.backends import reference
from indexcache.backends.row_steps import RowSteps
from indexcache.cache import keys
from indexcache.contract.random_tensors import FLOATS, scrambled
from indexcache.contract.target import Target, case, expect, expect_same, expect_within, threads
from indexcache.ops import hadamard, write_cache
from indexcache.ops.rows import append_rows

_TOKEN_BYTES = {"fp8": {1: 5, 37: 41, 128: 132}, "int8": {3: 7, 128: 132}, "mxfp4": {32: 17, 96: 51}}
_TOKEN_BYTES |= {"fp8_ds_mla": {576: 656}, "fp8_v4": {512: 584}, "fp8_v41": {512: 528}, "nvfp4_v41": {512: 288}}


@case
def quantised_rows_have_the_bytes_of_the_specification(run: Target) -> None:
    for rng in run.trials(20):
        format, ue8m0 = rng.choice(list(_TOKEN_BYTES)), rng.random() < 0.5
        head_dim, token_bytes = rng.choice(list(_TOKEN_BYTES[format].items()))
        rows = _hard_rows(rng, 24, head_dim).to(rng.choice(FLOATS[:2]))
        if head_dim >= 512:
            rows[:, -64:] = rows[:, -64:].nan_to_num()  # kept in bf16, in which torch has several NaNs
        slots = torch.randint(-2, 35, (24,), dtype=rng.choice([torch.int32, torch.int64]))
        wanted = torch.randint(256, (7, 5, token_bytes), dtype=torch.uint8)
        found = run.place(wanted.clone())
        write_cache(found, run.place(slots), run.place(scrambled(rows, rng)), format=format, ue8m0=ue8m0)
        keys.write(wanted, slots, rows, format, ue8m0)
        expect_same(found.cpu(), wanted)


@case
def floating_rows_are_rounded_as_torch_rounds_them(run: Target) -> None:
    for rng in run.trials(12):
        count, shape = rng.choice([9, 300]), rng.choice([(37,), (2, 130)])
        rows = _hard_rows(rng, count, math.prod(shape)).view(count, *shape).to(rng.choice(FLOATS))
        slots, wanted = torch.randint(-2, 60, (count,)), torch.randn(12, 5, *shape).to(rng.choice(FLOATS))
        found = run.place(scrambled(wanted.clone(), rng))
        with threads(3):
            write_cache(found, run.place(slots), run.place(scrambled(rows, rng)))
        keys.write(wanted, slots, rows, None, True)
        expect(found.cpu(), wanted)


@case
def hadamard_has_the_bits_of_the_specification(run: Target) -> None:
    for rng in run.trials(16):
        x = _hard_rows(rng, 6, 2 ** rng.randrange(10)).unflatten(0, (2, 3)).to(rng.choice(FLOATS))
        expect(hadamard(run.place(scrambled(x, rng))).cpu(), reference.times_hadamard(x))


@case
def norms_and_rope_round_as_separate_ops_do(run: Target) -> None:
    if run.backend != "cpu":
        return  # the others leave these steps to torch
    for rng in run.trials(32):
        batch, length, heads, size = rng.choice([1, 3]), rng.choice([1, 5]), rng.choice([(), (2,)]), rng.choice([6, 90])
        x = (3 * torch.randn(batch, length, *heads, size) + 1).to(rng.choice(FLOATS[:2]))
        steps = _random_steps(rng, x)
        found = run(lambda x, backend: torch.ops.indexcache.norm_rope(x, *steps), scrambled(x, rng))  # noqa: B023
        wanted = steps.apply(x)
        if steps.weight is None:
            expect_same(found, wanted)
        else:  # a sum in another order may tip a rounding
            expect_within(found, wanted, 8 * torch.finfo(x.dtype).eps * wanted.abs().amax(-1, keepdim=True).double())

        cache = torch.full((batch, *heads, 7, size), 9, dtype=x.dtype)
        starts, offset, filled = torch.randint(-3, 8, (batch,)), rng.randrange(2), cache.clone()
        append_rows(cache, x, steps, starts=starts, offset=offset)
        for row, token in itertools.product(range(batch), range(length)):
            if 0 <= (place := int(starts[row]) + offset + token) < 7:
                filled[row, ..., place, :] = found[row, token]
        expect_same(cache, filled)


def _random_steps(rng: random.Random, x: Tensor) -> RowSteps:
    size, normed = x.shape[-1], rng.choice([0, 4, x.shape[-1] - 2, x.shape[-1]])
    weight, bias = (scrambled(torch.randn(normed).to(x.dtype), rng) if normed else None for _ in range(2))
    width = 2 * rng.randrange(size // 2 + 1)
    cos, sin = torch.randn(2, rng.choice([1, len(x)]), x.shape[1], width).to(x.dtype)
    start, interleaved = rng.choice([0, size - width]), rng.random() < 0.5
    return RowSteps(weight, rng.choice([None, bias]), 0.01, cos, scrambled(sin, rng), start, width, interleaved)


def _hard_rows(rng: random.Random, count: int, size: int) -> Tensor:
    """Rows of every magnitude, of exact ties, of zeros, and with a value that is not finite."""
    rows = torch.randn(count, size) * (12 * torch.randn(count, 1)).exp2() * torch.randn(count, size).exp2()
    rows[0] = torch.randint(-896, 897, (size,)) / 2
    rows[1] = torch.randint(-24, 25, (size,)) / 4
    rows[2] *= 0
    rows[3, rng.randrange(size)] = rng.choice([math.inf, -math.inf, math.nan])
    return rows
