"""Selection for layers whose own queries and keys are the indexer. The first and the latest tokens are always kept."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from indexcache.attention.chunks import tokens_in
from indexcache.attention.indexing import Indexing, consecutive


class Kept(NamedTuple):
    """The keys that queries see, those of them that they take unscored, and the bounds of those between."""

    starts: Tensor  # [B,T]
    ends: Tensor
    first: Tensor  # [B,T,*]
    latest: Tensor
    scored_starts: Tensor  # [B,T]
    scored_ends: Tensor

    @classmethod
    def of(cls, starts: Tensor, ends: Tensor, sink_tokens: int, local_tokens: int) -> "Kept":
        scored_starts = starts + sink_tokens
        scored_ends = (ends - local_tokens).maximum(scored_starts)
        first, latest = consecutive(starts, ends, sink_tokens), consecutive(scored_ends, ends, local_tokens)
        return cls(starts, ends, first, latest, scored_starts, scored_ends)


@dataclass(kw_only=True)
class OwnKeysIndexing(Indexing):
    """`top_k` includes the kept tokens."""

    sink_tokens: int
    local_tokens: int
    candidates: Callable[[slice], Tensor] | None = None  # for a run of tokens, the only keys [B,T,C] to score
    candidates_width: int = 0

    @property
    def elements_per_token(self) -> int:
        return max(super().elements_per_token, self.candidates_width)

    def select(self, span: slice) -> Tensor:
        starts, ends = tokens_in(self.starts, span), tokens_in(self.ends, span)
        key = "kept", self.sink_tokens, self.local_tokens
        kept = self.positions.once(key, lambda: Kept.of(starts, ends, self.sink_tokens, self.local_tokens))
        count = self.top_k - self.sink_tokens - self.local_tokens
        candidates = None if self.candidates is None else self.candidates(span)
        best = self.best(span, count, kept.scored_starts, kept.scored_ends, candidates)
        selected = torch.cat([kept.first, best, kept.latest], -1)
        if candidates is None:
            return selected
        # A query that sees few enough keys takes them all, candidates or not.
        return selected.where((ends - starts > self.top_k)[..., None], consecutive(starts, ends, self.top_k))
