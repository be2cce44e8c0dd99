"""Selection for layers whose own queries and keys are the indexer. The first and the latest tokens are always kept."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from indexcache import ops
from indexcache.attention.chunks import tokens_in
from indexcache.attention.indexing import Indexing, consecutive
from indexcache.attention.positions import Positions

_MARGIN = 1.5  # logits for each e-fold of keys beyond top_k. docs/dense.md has the measurements behind it.


class _Kept(NamedTuple):
    """The keys [B,T,*] that queries take unscored, and the bounds [B,T] of those between."""

    first: Tensor
    latest: Tensor
    scored_starts: Tensor
    scored_ends: Tensor


@dataclass(kw_only=True)
class OwnKeysIndexing(Indexing):
    """`top_k` includes the kept tokens."""

    sink_tokens: int
    local_tokens: int
    first_slots: Tensor | None = None  # [B,1]: where each row's keys start, if not at 0
    candidates: Callable[[slice], Tensor] | None = None  # for a run of tokens, the only keys [B,T,C] to score
    candidates_width: int = 0

    @property
    def elements_per_token(self) -> int:
        return max(super().elements_per_token, self.candidates_width)

    def select(self, span: slice) -> Tensor:
        starts, ends = tokens_in(self.starts, span), tokens_in(self.ends, span)
        key = "kept", self.sink_tokens, self.local_tokens, self.tokens_per_key
        kept = self.positions.once(key, lambda: self._kept(starts, ends))
        selected = torch.cat([kept.first, self._best(span, kept.scored_starts, kept.scored_ends), kept.latest], -1)
        if self.candidates is None:
            return selected
        # A query that sees few enough keys takes them all, candidates or not.
        return selected.where((ends - starts > self.top_k)[..., None], consecutive(starts, ends, self.top_k))

    def _kept(self, starts: Tensor, ends: Tensor) -> _Kept:
        scored_starts = starts + self.sink_tokens
        scored_ends = (ends - self.local_tokens).maximum(scored_starts)
        first, latest = consecutive(starts, ends, self.sink_tokens), consecutive(scored_ends, ends, self.local_tokens)
        return _Kept(first, latest, scored_starts, scored_ends)

    def _best(self, span: slice, starts: Tensor, ends: Tensor) -> Tensor:
        query, options, shift = self.untracked_queries(span), self.plan.options, self.first_slots
        best = ops.select(
            query.q,
            self.keys,
            query.weights,
            self.top_k - self.sink_tokens - self.local_tokens,
            bias=query.bias,
            candidates=None if self.candidates is None else self.candidates(span),
            starts=starts if shift is None else starts + shift,
            ends=ends if shift is None else ends + shift,
            int8=options.int8,
            backend=options.backend,
        )
        return best if shift is None else (best - shift[..., None]).clamp_min_(-1)


def threshold_bias(q: Tensor, mean_keys: Tensor, margin: Tensor) -> Tensor:
    """[B,T,H]: minus the dot product above which a head's ReLU counts a key.

    Softmax ignores a head's mean logit, so training leaves that anywhere, and the threshold starts from it. `mean_keys`
    [B,T,G,D] is the mean of the keys that `q` [B,T,H,D] sees, and `margin` comes from `threshold_margin`.
    """
    by_group = q.float().unflatten(2, (mean_keys.shape[2], -1))
    mean_dots = (by_group * mean_keys[:, :, :, None]).sum(-1).flatten(2)
    return -(mean_dots + margin)


def threshold_margin(positions: Positions, top_k: int, scale: float) -> Tensor:
    """[B,T,1]: the threshold rises with the keys that compete for each place.

    Otherwise the many keys that all heads like a little would crowd out the few that one head needs.
    """

    def margin() -> Tensor:
        return ((positions.seen().clamp_min(top_k) / top_k).log() * (_MARGIN / scale))[..., None]

    return positions.once(("margin", top_k, scale), margin)


def running_means(new_keys: Tensor, past_sum: Tensor | None, positions: Positions) -> tuple[Tensor, Tensor]:
    """The fp32 mean [B,T,G,D] of the keys that each new token sees, and the sum [B,G,D] of all keys so far.

    `past_sum` is that of the valid keys before `new_keys` [B,T,G,D].
    """
    valid_keys = new_keys if positions.is_unpadded() else new_keys.where(positions.valid[..., None, None], 0)
    sums = valid_keys.cumsum(1, dtype=sum_dtype(new_keys))
    if past_sum is not None:
        sums += past_sum[:, None]
    total = sums[:, -1].clone()
    if positions.is_packed():
        tokens = torch.arange(positions.length, device=sums.device)
        before_sequence = tokens - positions.seen()
        rows = torch.arange(len(sums), device=sums.device)[:, None]
        sums -= sums[rows, before_sequence].where((before_sequence >= 0)[..., None, None], 0)
    divisors = positions.once("divisors", lambda: positions.seen().clamp_min(1)[..., None, None])
    return sums.div_(divisors).float(), total


def sum_dtype(keys: Tensor) -> torch.dtype:
    """In float64, a mean rounds to the same fp32 however the tokens were split into calls. MPS has none."""
    return torch.float32 if keys.is_mps else torch.float64
