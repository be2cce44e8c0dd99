"""Sparse attention as torch.library knows it, and the step from it to a back end."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from indexcache import backends
from indexcache.backends.gates import Work
from indexcache.backends.interface import Attention
from indexcache.cache.keys import Keys
from indexcache.ops import shapes
from indexcache.ops.library import PAGING, batched, define


def register() -> None:
    define(
        "sparse_attention(Tensor q, Tensor kv, Tensor indices, float scale, SymInt? v_dim, Tensor? sink, "
        f"str? backend, {PAGING}, Tensor? v=None) -> (Tensor, Tensor)",
        SparseAttention,
    )


class SparseAttention(NamedTuple):
    q: Tensor
    kv: Tensor
    indices: Tensor
    scale: float
    v_dim: int | None
    sink: Tensor | None
    backend: str | None
    block_table: Tensor | None
    requests: Tensor | None
    format: str | None
    v: Tensor | None = None

    def allocate(self) -> tuple[Tensor, Tensor]:
        q, keys = self.q, Keys(self.kv, self.block_table, self.requests, self.format)
        v_dim = shapes.check_attention(Attention(q, keys, self.indices, self.scale, self.sink, self.v), self.v_dim)
        heads = q.shape[:-1]
        out = shapes.new_output("the output for q and v", q, (*heads, v_dim), q.dtype)
        return out, q.new_empty(*heads, dtype=torch.float32)

    def run(self) -> tuple[Tensor, Tensor]:
        out, lse = self.allocate()
        attention = self._for_backend()
        kernels = backends.choose(self.backend, out.device, _work(attention))
        if not self.indices.numel() or attention.keys.is_empty:
            return out.zero_(), lse.fill_(-math.inf)
        kernels.sparse_attention(attention, *batched(out.dim() == 4, out, lse))
        return out, lse

    def _for_backend(self) -> Attention:
        """Checked inputs in the shapes that interface.py promises."""
        has_batch = self.q.dim() == 4
        q, indices = batched(has_batch, self.q, self.indices)
        if indices.dim() == 4 and indices.shape[2] == 1:
            indices = indices.squeeze(2)
        keys = Keys(self.kv, self.block_table, self.requests, self.format).normalised(q, has_batch)
        v = None if self.v is None else Keys(self.v, self.block_table).normalised(q, has_batch).pages
        return Attention(q, keys, indices, self.scale, self.sink, v)


def _work(attention: Attention) -> Work:
    _, queries, _, head_dim = attention.q.shape
    return Work(("attention",), attention.indices.shape[-1], queries, head_dim * attention.operand.itemsize)
