"""Sparse attention for a dense model, from its finished queries, keys and values. It keeps no state.

A query attends to its first and latest tokens, and to those between that its heads together weigh most:

    score[t,s] = sum_h softmax_s(scale * q[t,h] . k[s])
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from indexcache import ops
from indexcache.attention.call import AttentionCall, KeyValues, keys_for
from indexcache.attention.chunks import by_chunks, tokens_in
from indexcache.attention.hooks import Hook
from indexcache.attention.indexing import IndexerQuery, Indexing
from indexcache.attention.own_keys import Kept
from indexcache.attention.plan import LayerPlan, Options
from indexcache.backends import cpu
from indexcache.ops import arguments
from indexcache.ops.pooled import pooled_scores

_LEAST_DENSE = 128  # tokens; below that, attention is too little of a layer for its kernel to matter


def checked_options(
    top_k: int, sink_tokens: int | None = None, local_tokens: int | None = None, backend: str | None = None
) -> Options:
    top_k = arguments.integer("top_k", top_k, least=1)
    sink = min(4, top_k // 8) if sink_tokens is None else arguments.integer("sink_tokens", sink_tokens, least=0)
    local = min(64, top_k // 4) if local_tokens is None else arguments.integer("local_tokens", local_tokens, least=0)
    if sink + local >= top_k:
        raise ValueError(f"top_k must be above sink_tokens + local_tokens, which is {sink + local}, not {top_k}")
    return Options(backend, top_k=top_k, sink_tokens=sink, local_tokens=local)


def select(
    q: Tensor,
    keys: Tensor | ops.PagedCache,
    scale: float,
    kept: Kept,
    options: Options,
    pool: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """int32 [B,T,top_k]: the columns of `keys` [B,S,G,D] that each query of `q` [B,T,H,D] attends to, and -1.

    Where other processes have some of the heads, `pool` adds their scores to these.
    """
    assert options.top_k is not None
    count, backend = options.top_k - options.sink_tokens - options.local_tokens, options.backend

    def best(span: slice) -> Tensor:
        seen, own = Kept(*(tokens_in(x, span) for x in kept)), keys_for(keys, span)
        scores = pooled_scores(tokens_in(q, span), own, scale, starts=seen.starts, ends=seen.ends, backend=backend)
        scores = pool(scores) if pool else scores
        between = ops.topk(scores, count, starts=seen.scored_starts, ends=seen.scored_ends, backend=backend)
        return torch.cat([seen.first, between, seen.latest], -1)

    return by_chunks(q, _elements_per_token(keys), best)


def attend(plan: LayerPlan, q: Tensor, kv: KeyValues, indices: Tensor, hook: Hook | None = None) -> Tensor:
    """The heads' output [B,T,H,V]."""
    return (hook or Hook()).attend(AttentionCall(plan, slice(0, q.shape[1]), q, kv, indices))


def is_dense_faster(length: int) -> bool:
    """Whether `attend_to_all` beats gathering every key. Torch uses AMX, but not the bf16 products of other CPUs."""
    return length >= _LEAST_DENSE and (torch.cpu._is_amx_tile_supported() or not cpu.has_bf16_dot())


def attend_to_all(q: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """The same for a whole causal sequence on the CPU, from `q` [B,H,T,D] and `keys` and `values` [B,G,T,*].

    Without AMX, torch's products are fastest in fp32.
    """
    dtype = q.dtype if torch.cpu._is_amx_tile_supported() else torch.float32
    keys, values = keys.to(dtype), values.to(dtype)
    out = functional.scaled_dot_product_attention(
        q.to(dtype), keys, values, is_causal=True, scale=scale, enable_gqa=True
    )
    return out.transpose(1, 2).to(q.dtype).contiguous()


@dataclass(kw_only=True)
class DenseIndexing(Indexing):
    """`select` for a padded batch, in the form that a hook takes. `keys` are the cache's, by slot."""

    q: Tensor
    scale: float
    # There is no indexer to learn.
    queries: Callable[[slice], IndexerQuery] = field(init=False, repr=False)
    heads: int = field(init=False, repr=False)

    def __post_init__(self) -> None:
        positions = self.positions
        # Padding too sees the tokens before it: `generate` continues from it when a prompt is padded on the right.
        self.starts, self.ends = positions.starts, positions.counts[:, -positions.length :]
        # Padding at the ends only shifts a row's keys. They are copied only where it lies between them.
        self._shift = None
        if not positions.is_contiguous():
            self.keys = positions.in_order(self.keys)
        elif not positions.is_unpadded():
            self._shift = positions.once("first slots", positions.first_slots)

    @property
    def elements_per_token(self) -> int:
        return _elements_per_token(self.keys)

    def select(self, span: slice) -> Tensor:
        options, shift = self.plan.options, self._shift

        def kept() -> Kept:
            starts, ends = tokens_in(self.starts, span), tokens_in(self.ends, span)
            bounds = (starts, ends) if shift is None else (starts + shift, ends + shift)
            return Kept.of(*bounds, options.sink_tokens, options.local_tokens)

        keys = self.keys if span.stop == self.q.shape[1] else self.keys[:, : self.positions.bound_before(span.stop)]
        selected = select(tokens_in(self.q, span), keys, self.scale, self.positions.once("kept", kept), options)
        return selected if shift is None else (selected - shift[..., None]).clamp_min_(-1)


def _elements_per_token(keys: Tensor | ops.PagedCache) -> int:
    """Twice its scores, so that a run's are few enough for the allocator to reuse their memory."""
    return 2 * (keys.shape[1] if isinstance(keys, Tensor) else keys.block_table.shape[1] * keys.pages.shape[1])
