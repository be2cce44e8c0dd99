"""Sparse attention as torch.library knows it, and the step from it to a back end."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from indexcache import backends
from indexcache.backends.gates import Work
from indexcache.backends.interface import Attention
from indexcache.cache.keys import Keys
from indexcache.ops import arguments, shapes
from indexcache.ops.library import PAGING, batched, op

_INPUTS = "Tensor q, Tensor kv, Tensor indices, float scale"
_OPTIONS = "Tensor? sink, str? backend"


def with_max_logits(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    *,
    scale: float,
    v_dim: int,
    sink: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The `out` and `lse` of `sparse_attention`, and each head's largest logit or -inf. None has a gradient."""
    arguments.differentiable(q=q, kv=kv, **({} if sink is None else {"sink": sink}))
    arguments.tensors(indices=indices)
    scale, v_dim = arguments.real("scale", scale), arguments.integer("v_dim", v_dim, least=1)
    call = q, kv, indices, scale, v_dim, sink, arguments.choice("backend", backend)
    return torch.ops.indexcache.attention_with_max_logits.default(*call)


@op(f"sparse_attention({_INPUTS}, SymInt? v_dim, {_OPTIONS}, {PAGING}, Tensor? v=None) -> (Tensor, Tensor)")
class SparseAttention(NamedTuple):
    q: Tensor
    kv: Tensor
    indices: Tensor
    scale: float
    v_dim: int | None
    sink: Tensor | None
    backend: str | None
    block_table: Tensor | None = None
    requests: Tensor | None = None
    format: str | None = None
    v: Tensor | None = None

    def allocate(self) -> tuple[Tensor, ...]:
        q, keys = self.q, Keys(self.kv, self.block_table, self.requests, self.format)
        v_dim = shapes.check_attention(Attention(q, keys, self.indices, self.scale, self.sink, self.v), self.v_dim)
        heads = q.shape[:-1]
        out = shapes.new_output("the output for q and v", q, (*heads, v_dim), q.dtype)
        return out, q.new_empty(*heads, dtype=torch.float32)

    def run(self) -> tuple[Tensor, ...]:
        results, attention = self.allocate(), self.for_backend()
        kernels = backends.choose(self.backend, self.q.device, _work(attention))
        if not self.indices.numel() or attention.keys.is_empty:
            out, *per_head = results
            out.zero_()
            for result in per_head:
                result.fill_(-math.inf)
        else:
            kernels.sparse_attention(attention, *batched(self.q.dim() == 4, *results))
        return results

    def for_backend(self) -> Attention:
        """Checked inputs in the shapes that interface.py promises."""
        has_batch = self.q.dim() == 4
        q, indices = batched(has_batch, self.q, self.indices)
        if indices.dim() == 4 and indices.shape[2] == 1:
            indices = indices.squeeze(2)
        keys = Keys(self.kv, self.block_table, self.requests, self.format).normalised(q, has_batch)
        v = None if self.v is None else Keys(self.v, self.block_table).normalised(q, has_batch).pages
        return Attention(q, keys, indices, self.scale, self.sink, v)


@op(f"attention_with_max_logits({_INPUTS}, SymInt v_dim, {_OPTIONS}) -> (Tensor, Tensor, Tensor)", no_grad=True)
class AttentionWithMaxLogits(SparseAttention):
    def allocate(self) -> tuple[Tensor, ...]:
        out, lse = super().allocate()
        return out, lse, torch.empty_like(lse)


def _work(attention: Attention) -> Work:
    _, queries, _, head_dim = attention.q.shape
    row_bytes = head_dim * attention.operand.itemsize
    return Work(("attention",), attention.indices.shape[-1], queries, row_bytes, attention.keys.format)
