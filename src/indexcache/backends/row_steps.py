"""What a layer does to a row between projecting it and using it, and the specification of doing so."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class RowSteps(NamedTuple):
    """A norm and then RoPE, for rows [B,T,D] or [B,T,H,D]. Either may be left out.

    The norm takes as many first columns as `weight` has. It is LayerNorm if there is a `bias`, and otherwise RMSNorm.
    RoPE takes `rope_width` columns from `rope_start`. Its pairs are neighbours if `interleaved`, or else half of those
    columns apart, as they are afterwards in either case.
    """

    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 0.0
    cos: Tensor | None = None  # [B,T,*] or [1,T,*]; only the first `rope_width / 2` columns are read
    sin: Tensor | None = None
    rope_start: int = 0
    rope_width: int = 0
    interleaved: bool = False

    def apply(self, x: Tensor) -> Tensor:
        """In the ops of transformers, and so with its roundings."""
        if self.weight is not None:
            width = len(self.weight)
            normed = self._normalize(x[..., :width], self.weight)
            x = normed if width == x.shape[-1] else torch.cat([normed, x[..., width:]], -1)
        if self.cos is None or self.sin is None or not self.rope_width:
            return x
        start, end = self.rope_start, self.rope_start + self.rope_width
        halves = self._rotate(x[..., start:end], self.cos, self.sin)
        return torch.cat(halves if end - start == x.shape[-1] else [x[..., :start], *halves, x[..., end:]], -1)

    def _normalize(self, x: Tensor, weight: Tensor) -> Tensor:
        if self.bias is not None:
            return functional.layer_norm(x, weight.shape, weight, self.bias, self.eps)
        wide = x.float()
        return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)).to(x.dtype)

    def _rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
        cos, sin = cos[..., : self.rope_width // 2], sin[..., : self.rope_width // 2]
        if x.dim() > cos.dim():
            cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)
        # Copying each half once lets the six passes below run vectorised.
        first, second = (x[..., 0::2].contiguous(), x[..., 1::2].contiguous()) if self.interleaved else x.chunk(2, -1)
        return [first * cos - second * sin, second * cos + first * sin]
