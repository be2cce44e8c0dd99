"""Attention in latent space.

A latent model caches one short row for each token, from which `kv_b_proj` makes every head's key and value. Applying
its matrix to the queries and the outputs instead, which is called absorbing it, lets all heads attend to the rows.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from indexcache.attention.rope import Rope, rotate_part
from indexcache.ops.linear import per_head


class Absorbed(NamedTuple):
    to_latent: Tensor  # [H,latent,nope]
    to_values: Tensor  # [H,V,latent]
    backend: str | None = None

    @classmethod
    def from_matrix(cls, matrix: Tensor, nope_dim: int, v_dim: int, backend: str | None = None) -> "Absorbed":
        """Views of the matrix [H*(nope+V), latent] of `kv_b_proj`."""
        to_keys, to_values = matrix.unflatten(0, (-1, nope_dim + v_dim)).split([nope_dim, v_dim], 1)
        return cls(to_keys.mT, to_values, backend)

    def query(self, heads: Tensor, rope: Rope | None) -> Tensor:
        """The query [B,T,H,latent+rope] that meets the rows, from `heads` [B,T,H,nope+rope] before RoPE."""
        nope_dim = self.to_latent.shape[-1]
        nope, unrotated = heads.split([nope_dim, heads.shape[-1] - nope_dim], -1)
        latent = per_head(nope, self.to_latent, backend=self.backend)
        return torch.cat([latent, rotate_latent(unrotated, rope, self.backend)], -1)

    def values(self, attended: Tensor) -> Tensor:
        """The heads' output [B,T,H,V], from their mix of latents [B,T,H,latent]."""
        return per_head(attended, self.to_values, backend=self.backend)


def rotate_latent(x: Tensor, rope: Rope | None, backend: str | None) -> Tensor:
    """RoPE on the rotary part [B,T,H,rope] of queries or rows."""
    return rotate_part(x, rope, x.shape[-1], interleaved=True, backend=backend).to(x.dtype)
