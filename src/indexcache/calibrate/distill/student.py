"""An indexer that learns, and the layers that teach it.

A teacher keeps only its queries and rows. Its attention weights are formed from them for a few queries at a time, so
memory is linear in the length.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from indexcache.attention.call import AttentionCall
from indexcache.attention.indexing import Indexing
from indexcache.backends.tiles import spans

MAX_ELEMENTS = 1 << 21  # in the largest temporary, unless a single query needs more
_BACKWARD_TOKENS = 1024  # whose gradients reach the indexer's weights together

# Which keys a run of queries is scored against: each one's own [B,T,lists,n], or so many first keys for all of them.
Keys = Tensor | int


class Example(NamedTuple):
    """The two sides of the loss, for a run of queries."""

    scores: Tensor  # [B,T,lists,n]
    counted: Tensor  # [B,T,lists,n]: False for the keys that a query does not see
    targets: list[Tensor]  # each teacher's attention to the same keys
    share: float  # of the pass's queries


class Teacher:
    """A layer that the student serves."""

    def __init__(self, first: AttentionCall, tokens_per_key: int) -> None:
        kv = first.kv
        assert isinstance(kv.keys, Tensor)
        self.heads, self.row_width = first.q.shape[2], kv.keys[0, 0].numel()
        self.rows_per_key = 1 if kv.window else tokens_per_key  # beside a window, the rows are compressed too
        self._rows, self._scale = kv.keys[:, kv.window_rows :].detach(), kv.scale
        self._queries: list[Tensor] = []
        self._log_totals: list[Tensor] = []

    def add(self, call: AttentionCall, lse: Tensor) -> None:
        """Notes the next run of queries, and the logarithms of their softmax's denominators."""
        self._queries.append(call.q.detach())
        self._log_totals.append((lse if call.kv.sink is None else lse.logaddexp(call.kv.sink.float())).detach())

    @torch.no_grad()
    def attention(self, span: slice, keys: Keys, lists: int) -> Tensor:
        """[B,T,lists,n], summed over the heads that share a list."""
        if len(self._queries) > 1:
            self._queries, self._log_totals = [torch.cat(self._queries, 1)], [torch.cat(self._log_totals, 1)]
        self._rows = self._rows.float().contiguous()
        q, log_totals = self._queries[0][:, span], self._log_totals[0][:, span]
        logits = _dots(q.float() * self._scale, self._rows, keys, self.rows_per_key).sub_(log_totals[..., None])
        # Keys that do not count may overflow. The floor keeps subnormal numbers, which are slow, out of the sums.
        weights = logits.clamp_(-60, 0).exp_().unflatten(2, (lists, -1)).sum(3)
        return weights.unflatten(-1, (-1, self.rows_per_key)).sum(-1)


class Student:
    """One Full layer's indexer, in one pass over unpadded tokens."""

    def __init__(self, indexing: Indexing, selected: Tensor | None) -> None:
        """It learns about the `selected` keys [B,T,k], or about all that it sees."""
        self.indexing, self._selected = indexing, selected
        self.teachers: dict[int, Teacher] = {}  # by layer

    def examples(self) -> Iterator[Example]:
        """If the caller runs a backward pass on each, the gradients have reached the indexer's weights by the end."""
        indexing = self.indexing
        length = indexing.ends.shape[1]
        keys = _leaf(indexing.keys)
        for part in spans(length, _BACKWARD_TOKENS):
            query = indexing.queries(part)
            q, weights = _leaf(query.q), _leaf(query.weights)
            for local in spans(q.shape[1], self._queries_at_a_time()):
                span = slice(part.start + local.start, part.start + local.stop)
                scored, counted = self._keys_for(span)
                dots = _dots(q[:, local], keys, scored, rows_per_key=1)
                scores = indexing.scores_from(dots, weights[:, local])
                targets = [teacher.attention(span, scored, indexing.lists) for teacher in self.teachers.values()]
                yield Example(scores, counted, targets, share=(span.stop - span.start) / length)
            _pass_on([query.q, query.weights], [q, weights])
        _pass_on([indexing.keys], [keys])

    def _queries_at_a_time(self) -> int:
        teacher = next(iter(self.teachers.values()))
        batch, keys = self.indexing.keys.shape[:2]
        heads = max(self.indexing.heads, teacher.heads)
        per_query = keys * heads
        if self._selected is not None:
            per_query = self.indexing.keys_of(self._selected, slice(0, 1)).shape[-1] * (heads + teacher.row_width)
        return max(1, MAX_ELEMENTS // (batch * per_query * teacher.rows_per_key))

    def _keys_for(self, span: slice) -> tuple[Keys, Tensor]:
        if self._selected is not None:
            keys = self.indexing.keys_of(self._selected, span)
            return keys.clamp_min(0), keys >= 0
        ends = self.indexing.positions.ends[:, span] // self.indexing.tokens_per_key
        seen = max(1, span.stop // self.indexing.tokens_per_key)
        return seen, torch.arange(seen, device=ends.device) < ends[..., None, None]


def scaled_scores(example: Example, factor: Tensor | float) -> Tensor:
    """As `distillation_loss` takes them."""
    return (example.scores * factor).where(example.counted, -math.inf)


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().float().requires_grad_()


def _pass_on(outputs: list[Tensor], leaves: list[Tensor]) -> None:
    """Continues the backward pass from the leaves that stood in for the indexer's outputs."""
    reached = [
        (x, leaf.grad) for x, leaf in zip(outputs, leaves, strict=True) if x.requires_grad and leaf.grad is not None
    ]
    if reached:
        # One projection may give both the queries and the keys, so its graph must outlive this part.
        torch.autograd.backward([x for x, _ in reached], [gradient for _, gradient in reached], retain_graph=True)


def _dots(q: Tensor, rows: Tensor, keys: Keys, rows_per_key: int) -> Tensor:
    """[B,T,H,n * rows_per_key]: the products of `q` [B,T,H,D] with the `rows` [B,S,G,D] that the keys stand for."""
    rows = rows if rows.dim() == 4 else rows[:, :, None]
    batch, length, groups = rows.shape[:3]
    if isinstance(keys, int):
        by_group = q.unflatten(2, (groups, -1))
        return torch.einsum("btghd,bsgd->btghs", by_group, rows[:, : keys * rows_per_key]).flatten(2, 3)

    def numbers(count: int) -> Tensor:
        return torch.arange(count, device=q.device)

    own_rows = (keys.to(q.device)[..., None] * rows_per_key + numbers(rows_per_key)).flatten(3)
    places = (numbers(batch)[:, None, None, None] * length + own_rows) * groups + numbers(groups)[:, None]
    gathered = rows.flatten(0, 2).index_select(0, places.flatten()).unflatten(0, places.shape)
    return (q.unflatten(2, (places.shape[2], -1)) @ gathered.mT).flatten(2, 3)
