"""Cases for linear layers: those of a few tokens, and those whose weights stay quantised."""

import random
from typing import get_args

import torch
from torch import Tensor
from torch.nn import functional

from indexcache.cache.weights import Number, QuantizedWeight, ScaleNumber
from indexcache.contract import formulas
from indexcache.contract.random_tensors import FLOATS, scrambled
from indexcache.contract.target import Target, case, expect, expect_dtype, expect_same, expect_within
from indexcache.ops.linear import linear
from indexcache.ops.quantized import dequantize, quantized_linear


@case
def random_layers(run: Target) -> None:
    for rng in run.trials(24):
        heads, dtype = rng.choice([(), (), (3,)]), rng.choice(FLOATS[:2])
        inputs, outputs = rng.choice([1, 17, 300]), rng.choice([1, 63, 130])
        x = torch.randn(*rng.choice([(1,), (3,), (2, 2), (4, 1), (9,)]), *heads, inputs).to(dtype)
        weight, bias = torch.randn(*heads, outputs, inputs).to(dtype), None
        if rng.random() < 0.3:
            weight = weight.mT.contiguous().mT
        elif rng.random() < 0.6:
            bias = scrambled(torch.randn(outputs).to(dtype), rng)
        if run.backend == "cpu":
            found = run(_op, scrambled(x, rng), weight, bias)
            expect_dtype(found, dtype)
            expect_within(found, *formulas.linear(x, weight, bias))
        elif not heads:  # the other back ends leave it to torch
            by_torch = functional.linear(run.place(x), run.place(weight), run.place(bias))
            expect_same(run(linear, x, weight, bias), by_torch.cpu())


@case
def dequantizing_gives_the_bits_of_the_specification(run: Target) -> None:
    for rng in run.trials(32):
        weight, dtype = random_weight(rng, any_bytes=True), rng.choice(FLOATS)
        found = dequantize(_placed(run, weight), dtype, backend=_linear_backend(run)).cpu()
        wanted = weight.decode().to(dtype)
        expect(found.isnan(), wanted.isnan())
        expect_same(found.where(~found.isnan(), 0), wanted.where(~wanted.isnan(), 0))


@case
def random_quantized_layers(run: Target) -> None:
    for rng in run.trials(32):
        weight, dtype = random_weight(rng), rng.choice(FLOATS)
        if weight.number == "e4m3" and rng.random() < 0.5:
            weight.codes[-1, rng.randrange(weight.columns)] = rng.choice([0x7F, 0xFF])  # NaN
        x = torch.randn(*rng.choice([(), (2,), (3, 1), (2, 2), (7,), (18,)]), weight.columns).to(dtype)
        bias = scrambled(torch.randn(weight.shape[0]).to(dtype), rng) if rng.random() < 0.5 else None
        placed = run.place(scrambled(x, rng)), _placed(run, weight), run.place(bias)
        found = quantized_linear(*placed, backend=_linear_backend(run)).cpu()
        expect_dtype(found, dtype)
        matrix, limits = weight.decode(), torch.finfo(dtype)
        exact, margin = formulas.linear(x, matrix, bias)
        rounding = (matrix.double().abs() + limits.smallest_normal) * limits.eps / 2  # of each weight to `dtype`
        expect_within(found, exact, margin + x.double().abs() @ rounding.T + limits.smallest_normal * limits.eps)


def random_weight(rng: random.Random, any_bytes: bool = False) -> QuantizedWeight:
    """In any format, with rows that are padded and unaligned. Only `any_bytes` gives NaN and extreme scales."""
    rows, columns = rng.choice([1, 5, 70]), rng.choice([1, 17, 48, 300, 577])
    number = rng.choice(get_args(Number))
    block = rng.choice([(128, 128), (32, 64), (1, 16), (1, 32), (1, columns), (rows, columns), (3, 48), (2, 1)])
    width = columns if number in ("e4m3", "int8") else (columns + 1) // 2
    codes = torch.randint(256, (rows, width + 3), dtype=torch.uint8)[:, 1 : width + rng.choice([1, 3])]
    if number == "e4m3" and not any_bytes:
        codes[codes & 0x7F == 0x7F] = 0
    shape = -(-rows // block[0]), -(-columns // block[1])
    scale_numbers: list[ScaleNumber | None] = [None, None, "e4m3", "ue8m0"]
    if scale_number := rng.choice(scale_numbers):
        lowest, highest = (0, 256) if any_bytes else (0, 48) if scale_number == "e4m3" else (115, 125)
        scales = torch.randint(lowest, highest, shape, dtype=torch.uint8)
    else:
        scales = (torch.randn(shape) / 16).to(rng.choice(FLOATS))
    return QuantizedWeight(codes, number, columns, scrambled(scales, rng), block, scale_number, rng.choice([1.0, 3.7]))


def _placed(run: Target, weight: QuantizedWeight) -> QuantizedWeight:
    return weight._replace(codes=run.place(weight.codes), scales=run.place(weight.scales))


def _linear_backend(run: Target) -> str:
    """The others have no such kernel, so the specification serves their devices."""
    return "cpu" if run.backend == "cpu" else "reference"


def _op(x: Tensor, weight: Tensor, bias: Tensor | None, backend: str) -> Tensor:
    """Unlike `linear`, it leaves no small layer to torch."""
    return torch.ops.indexcache.linear(x, weight, bias)
