"""A Full layer's selection: each query's best keys."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from indexcache import ops
from indexcache.attention import int8_keys
from indexcache.attention.chunks import by_chunks, token_spans, tokens_in
from indexcache.attention.plan import LayerPlan
from indexcache.attention.positions import Positions


class IndexerQuery(NamedTuple):
    q: Tensor  # [B,T,H,D]
    weights: Tensor  # [B,T,H]


@dataclass(kw_only=True)
class Indexing:
    """The inputs of one layer's selection, which a hook may read, and the means to make it."""

    plan: LayerPlan
    positions: Positions
    keys: Tensor  # [B,S,D] or [B,S,G,D], in the order of their positions; from a cache, perhaps int8_keys.py's
    queries: Callable[[slice], IndexerQuery]  # for a run of tokens; called only where there is a choice to make
    heads: int
    top_k: int  # counts keys
    tokens_per_key: int = 1

    def __post_init__(self) -> None:
        self.starts, self.ends = self.positions.starts, self.positions.ends  # [B,T], in keys
        if self.tokens_per_key > 1:
            self.starts, self.ends = self.starts // self.tokens_per_key, self.ends // self.tokens_per_key
        self.lists = 1  # that each query has

    @property
    def elements_per_token(self) -> int:
        """In the largest temporary of `select`."""
        return self.heads * self.keys.shape[-1]

    def run(self) -> Tensor:
        """Every token's keys, as int32 [B,T,top_k] with -1 for none."""
        batch, length = self.ends.shape
        # A query that sees no more than top_k keys takes them all, and needs no scores.
        max_unscored_context = (self.top_k + 1) * self.tokens_per_key - 1
        unscored = max(0, min(length, max_unscored_context - self.positions.max_past))
        if length == 1 and not unscored:
            return self.select(slice(0, 1))
        selected = self.ends.new_empty((batch, length, self.top_k), dtype=torch.int32)
        if unscored:
            selected[:, :unscored] = consecutive(self.starts[:, :unscored], self.ends[:, :unscored], self.top_k)
        for span in token_spans(batch, length, self.elements_per_token, first=unscored):
            selected[:, span] = self.select(span)
        return selected

    def select(self, span: slice) -> Tensor:
        """As `run`, for some of the tokens."""
        return self.best(span, self.top_k, tokens_in(self.starts, span), tokens_in(self.ends, span))

    def best(self, span: slice, count: int, starts: Tensor, ends: Tensor, candidates: Tensor | None = None) -> Tensor:
        """The `count` keys within the bounds, and among any `candidates`, that score most."""
        query, options = self.untracked_queries(span), self.plan.options
        return ops.select(
            query.q,
            int8_keys.for_ops(self.keys),
            query.weights,
            count,
            candidates=candidates,
            starts=starts,
            ends=ends,
            int8=options.int8,
            backend=options.backend,
        )

    def untracked_queries(self, span: slice) -> IndexerQuery:
        """Indices have no gradient. This is no decorator, since torch.compile cannot trace one on a new object."""
        with torch.no_grad():
            return self.queries(span)

    def slots(self, selected: Tensor, *, with_tail: bool = False) -> Tensor:
        """The cache slots of the tokens that `selected` keys stand for. It may write over them.

        `with_tail` adds each query's latest tokens, of which there are too few to make a key yet.
        """
        size = self.tokens_per_key
        if size == 1:
            return self.positions.to_slots(selected)
        members = torch.arange(size, dtype=torch.int32, device=selected.device)

        def expand(span: slice) -> Tensor:
            tokens = (selected[:, span, :, None] * size + members).flatten(2).clamp_min_(-1)
            if with_tail:
                tail = consecutive(self.ends[:, span] * size, self.positions.ends[:, span], size - 1)
                tokens = torch.cat([tokens, tail], -1)
            return self.positions.to_slots(tokens)

        return by_chunks(selected, self.top_k * size, expand)

    # What an indexer that learns needs besides.

    def keys_of(self, selected: Tensor, span: slice) -> Tensor:
        """The columns [B,T,lists,n] of `keys` that a run of tokens has selected, and -1."""
        return selected[:, span, None]

    def keys_before(self, stop: int) -> int:
        """How many first keys hold all that the queries before `stop` see."""
        return min(self.keys.shape[1], -(-self.positions.bound_before(stop) // self.tokens_per_key))

    def scores(self, query: IndexerQuery, keys: Tensor, span: slice, columns: Tensor | None) -> Tensor:
        """[B,T,lists,n], with a gradient: for the `columns` from `keys_of`, or for all `keys` by their positions."""
        scores = ops.index_scores(
            query.q,
            keys,
            query.weights,
            candidates=None if columns is None else columns[:, :, 0],
            starts=self.starts[:, span],
            ends=self.ends[:, span],
            backend=self.plan.options.backend,
        )
        return scores[:, :, None]


def between(starts: Tensor, ends: Tensor, count: int) -> Tensor:
    """int32 [B,T,count]: the numbers from 0, with -1 for those that are not from `starts` [B,T] and before `ends`."""
    numbers = torch.arange(count, dtype=torch.int32, device=starts.device)
    return numbers.where((numbers >= starts.int()[..., None]) & (numbers < ends.int()[..., None]), -1)


def consecutive(starts: Tensor, ends: Tensor, count: int) -> Tensor:
    """int32 [B,T,count]: the numbers from `starts` [B,T] and before `ends`, and then -1."""
    numbers = starts.int()[..., None] + torch.arange(count, dtype=torch.int32, device=starts.device)
    return numbers.masked_fill_(numbers >= ends.int()[..., None], -1)


def spread_outliers(x: Tensor, int8: bool) -> Tensor:
    """Indexer queries or keys [...,D] as they are scored. One int8 scale serves a whole row, so it is rotated first."""
    if not int8:
        return x
    head_dim = x.shape[-1]
    power_of_two = 1 << (head_dim - 1).bit_length()
    return ops.hadamard(functional.pad(x, (0, power_of_two - head_dim)))
