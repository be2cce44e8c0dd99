"""Cases for the linear layers of a few tokens."""

import torch
from torch import Tensor
from torch.nn import functional

from indexcache.contract import formulas
from indexcache.contract.target import FLOATS, Target, case, expect_dtype, expect_same, expect_within, scrambled
from indexcache.ops.linear import linear


@case
def random_layers(run: Target) -> None:
    for rng in run.trials(24):
        heads, dtype = rng.choice([(), (), (3,)]), rng.choice(FLOATS[:2])
        inputs, outputs = rng.choice([1, 17, 300]), rng.choice([1, 63, 130])
        x = torch.randn(*rng.choice([(1,), (3,), (2, 2), (4, 1)]), *heads, inputs).to(dtype)
        weight, bias = torch.randn(*heads, outputs, inputs).to(dtype), None
        if rng.random() < 0.3:
            weight = weight.mT.contiguous().mT
        elif rng.random() < 0.6:
            bias = scrambled(torch.randn(outputs).to(dtype), rng)
        if run.backend in ("cpu", "reference"):
            found = run(_op, scrambled(x, rng), weight, bias)
            expect_dtype(found, dtype)
            expect_within(found, *formulas.linear(x, weight, bias))
        elif not heads:  # the other back ends leave it to torch
            by_torch = functional.linear(run.place(x), run.place(weight), run.place(bias))
            expect_same(run(linear, x, weight, bias), by_torch.cpu())


def _op(x: Tensor, weight: Tensor, bias: Tensor | None, backend: str) -> Tensor:
    """Unlike `linear`, it leaves no small layer to torch."""
    return torch.ops.indexcache.linear(x, weight, bias, backend)
