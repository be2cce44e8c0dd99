"""Rotary position embeddings, in the layouts that the families use."""

from typing import NamedTuple

import torch
from torch import Tensor

from indexcache.backends.row_steps import RowSteps
from indexcache.ops import rows


class Rope(NamedTuple):
    """Each token's cosines and sines, [B,T,R] or [1,T,R], for rotating R columns."""

    cos: Tensor
    sin: Tensor

    def part(self, span: slice) -> "Rope":
        return Rope(self.cos[:, span], self.sin[:, span])

    def inverse(self) -> "Rope":
        return Rope(self.cos, -self.sin)


def rotate_part(
    x: Tensor, rope: Rope | None, width: int, *, interleaved: bool, last: bool = False, backend: str | None
) -> Tensor:
    """Rotates the first or the `last` `width` columns of `x` [B,T,H,D].

    Their pairs are neighbours if `interleaved`, or else half the width apart. The result has them half the width apart
    either way. Queries and keys are reordered alike, so that cancels.
    """
    if rope is None or not width:
        return x
    steps = with_rope(RowSteps(), rope, x.shape[-1] - width if last else 0, width, interleaved=interleaved)
    return rows.norm_rope(x, steps, backend=backend)


def with_rope(norm: RowSteps, rope: Rope | None, start: int, width: int, *, interleaved: bool) -> RowSteps:
    """`norm`, and then RoPE on `width` columns from `start`."""
    if rope is None:
        return norm
    return RowSteps(norm.weight, norm.bias, norm.eps, rope.cos, rope.sin, start, width, interleaved)


def rotate_first(x: Tensor, rope: Rope | None, backend: str | None) -> Tensor:
    """RoPE as Llama has it: on as many first columns of `x` [B,T,H,D] as there are angles, paired across halves."""
    return x if rope is None else rotate_part(x, rope, rope.cos.shape[-1], interleaved=False, backend=backend)


def rotate_last_pairs(x: Tensor, rope: Rope) -> Tensor:
    """Rotates neighbouring pairs in the last columns of `x` [B,T,H,D], in fp32, and leaves each in its place."""
    nope = x.shape[-1] - rope.cos.shape[-1]
    cos, sin = rope.cos[..., None, ::2], rope.sin[..., None, ::2]
    first, second = x[..., nope::2].float(), x[..., nope + 1 :: 2].float()
    rotated = torch.stack([first * cos - second * sin, second * cos + first * sin], -1).flatten(-2)
    return torch.cat([x[..., :nope], rotated.to(x.dtype)], -1)
