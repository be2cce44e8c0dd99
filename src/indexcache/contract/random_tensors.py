"""The makings of random inputs, which cases on several topics share."""

import math
import random

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def scrambled(tensor: Tensor, rng: random.Random) -> Tensor:
    """The same values with random strides, and junk in the gaps between them."""
    if rng.random() < 0.4:
        return tensor
    order = rng.sample(range(tensor.dim()), tensor.dim()) if rng.random() < 0.5 else list(range(tensor.dim()))
    steps = [rng.choice([1, 1, 2]) for _ in order]
    shape = [tensor.shape[axis] * step + 1 for axis, step in zip(order, steps, strict=True)]
    room = torch.full(shape, torch.nan if tensor.is_floating_point() else 77, dtype=tensor.dtype)
    view = room[tuple(slice(1, None, step) for step in steps)]
    return view.permute([order.index(axis) for axis in range(tensor.dim())]).copy_(tensor)


def random_bounds(rng: random.Random, batch: int, queries: int, keys: int) -> dict[str, Tensor]:
    """`starts` and `ends` of any allowed shape and dtype, some of them out of range."""
    limits = {"starts": (-3, keys // 3 + 1), "ends": (keys // 4 - 3, keys + 4)}
    shapes, dtypes = [(queries,), (batch, queries)], [torch.int32, torch.int64]
    return {
        name: torch.randint(*span, rng.choice(shapes), dtype=rng.choice(dtypes))
        for name, span in limits.items()
        if rng.random() < 0.6
    }


def spoil_unlisted(rows: Tensor, indices: Tensor) -> None:
    """Fills with NaN those of `rows` [B,S,...] that `indices` [B,...] does not name, since no op may read them."""
    for sample, chosen in zip(rows, indices, strict=True):
        sample[~torch.isin(torch.arange(len(sample)), chosen.contiguous())] = math.nan
