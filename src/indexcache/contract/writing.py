"""Cases for filling a cache. These ops take no `backend`: the device's kernel serves, and must give torch's bits."""

import math
import random

import torch
from torch import Tensor

from indexcache.backends import reference
from indexcache.cache import keys
from indexcache.contract.target import FLOATS, Target, case, expect, expect_same, scrambled, threads
from indexcache.ops import hadamard, write_cache

_TOKEN_BYTES = {"fp8": {1: 5, 37: 41, 128: 132}, "int8": {3: 7, 128: 132}, "mxfp4": {32: 17, 96: 51}}
_TOKEN_BYTES |= {"fp8_ds_mla": {576: 656}, "fp8_v4": {512: 584}}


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
        expect(hadamard(run.place(scrambled(x, rng))).cpu(), reference.hadamard(x))


def _hard_rows(rng: random.Random, count: int, size: int) -> Tensor:
    """Rows of every magnitude, of exact ties, of zeros, and with a value that is not finite."""
    rows = torch.randn(count, size) * (12 * torch.randn(count, 1)).exp2() * torch.randn(count, size).exp2()
    rows[0] = torch.randint(-896, 897, (size,)) / 2
    rows[1] = torch.randint(-24, 25, (size,)) / 4
    rows[2] *= 0
    rows[3, rng.randrange(size)] = rng.choice([math.inf, -math.inf, math.nan])
    return rows
