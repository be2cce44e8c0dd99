"""Selection of whole blocks of cache slots, by each block's best plain dot product, with one list for each head."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from indexcache import ops
from indexcache.attention import int8_keys
from indexcache.attention.chunks import by_chunks
from indexcache.attention.indexing import IndexerQuery, Indexing, between


@dataclass(kw_only=True)
class BlockIndexing(Indexing):
    """`keys` are in the order of their slots, and `top_k` counts blocks.

    A selection is [B,T,H*top_k], and names each block by its last slot, counted from the row's first valid token.
    It therefore means the same tokens under other padding, although the blocks' edges move with that.
    """

    block_size: int
    local_blocks: int  # the latest ones, which are always selected

    def __post_init__(self) -> None:
        super().__post_init__()
        self.lists = self.heads
        self._first_slots = self.positions.first_slots()
        self._query_slots = self.positions.query_slots()
        self._is_valid = None if self.positions.is_unpadded() else self.positions.valid_slots(self.keys.shape[1])
        self.ends = (self._query_slots - self._first_slots + self.block_size).clamp_min(0)

    def run(self) -> Tensor:
        return by_chunks(self.ends, self.heads * self.keys.shape[1], self.select)

    def select(self, span: slice) -> Tensor:
        size, query_slots = self.block_size, self._query_slots[:, span, None, None]
        keys = self.keys.detach()[:, : self.positions.max_past + span.stop]
        scores = self._dots(self.untracked_queries(span).q, keys, span, int8=self.plan.options.int8)
        if self._is_valid is not None:
            scores.masked_fill_(~self._is_valid[:, None, None, : keys.shape[1]], -torch.inf)
        by_block = functional.pad(scores, (0, -scores.shape[-1] % size), value=-torch.inf).unflatten(-1, (-1, size))
        block_scores = by_block.amax(-1)
        is_local = torch.arange(block_scores.shape[-1], device=scores.device) > query_slots // size - self.local_blocks
        block_scores.masked_fill_(is_local & block_scores.isfinite(), torch.finfo(torch.float32).max)

        blocks = ops.topk(block_scores.flatten(1, 2), self.top_k, backend=self.plan.options.backend)
        last_slots = (blocks + 1) * size - 1 - self._first_slots[..., None]
        return last_slots.where(blocks >= 0, -1).view(*scores.shape[:2], -1)

    def blocks(self, selected: Tensor) -> Tensor:
        """The numbers [B,T,H,top_k] of the selected blocks."""
        numbers = (selected + self._first_slots[..., None]) // self.block_size
        return numbers.where(selected >= 0, -1).unflatten(-1, (self.heads, -1))

    def slots(self, selected: Tensor, *, with_tail: bool = False) -> Tensor:
        """[B,T,H,top_k*block_size]: the slots of the selected blocks' tokens that each query sees, and -1."""
        return by_chunks(selected, selected.shape[-1] * self.block_size, lambda span: self.keys_of(selected, span))

    def keys_of(self, selected: Tensor, span: slice) -> Tensor:
        last = selected[:, span].unflatten(-1, (self.heads, -1))[..., None]
        back = torch.arange(1 - self.block_size, 1, dtype=torch.int32, device=last.device)
        slots = (last + self._first_slots[..., None, None, None] + back).where(last >= 0, -1).flatten(-2)
        is_seen = (slots >= 0) & (slots <= self._query_slots[:, span, None, None])
        if self._is_valid is not None:
            is_seen &= self._is_valid.gather(1, slots.where(is_seen, 0).flatten(1).long()).view_as(slots)
        return slots.where(is_seen, -1)

    def scores(self, query: IndexerQuery, keys: Tensor, span: slice, columns: Tensor | None) -> Tensor:
        if columns is None:
            seen = between(self.positions.starts[:, span], self.positions.ends[:, span], keys.shape[1])
            columns = self.positions.to_slots(seen)[:, :, None].expand(-1, -1, self.lists, -1)
        dots = self._dots(query.q, keys, span, int8=False).gather(-1, columns.clamp_min(0).long())
        return (dots.where(columns >= 0, 0) * query.weights[..., None]).where(columns >= 0, -torch.inf)

    def _dots(self, q: Tensor, keys: Tensor, span: slice, *, int8: bool) -> Tensor:
        """[B,T,H,S], with -inf for the keys after each query."""
        # relu(x) - relu(-x) is x exactly, so the ops give plain dot products, with bits that no chunking changes.
        pairs = torch.stack([q, -q], -2).flatten(1, 2)
        signs = torch.arange(1.0, -2, -2, device=q.device).expand(pairs.shape[:-1])
        ends = (self._query_slots[:, span] + 1).repeat_interleave(self.heads, 1)
        backend = self.plan.options.backend
        scores = ops.index_scores(pairs, int8_keys.for_ops(keys), signs, ends=ends, int8=int8, backend=backend)
        return scores.unflatten(1, q.shape[1:3])
