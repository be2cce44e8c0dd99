"""Working on a run of tokens at a time, which keeps a layer's temporaries small whatever the length."""

from collections.abc import Callable
from dataclasses import dataclass, fields

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from indexcache.attention.rope import Rope
from indexcache.backends.tiles import spans

# About 300 GLM-5 tokens: enough rows for fast matrix products, and few enough for the allocator to reuse
# the memory rather than map it afresh.
CHUNK_ELEMENTS = 12 << 20


@dataclass(slots=True)
class Tokens:
    """What a layer knows of each token. `tokens[span]` is the same for a run of them."""

    hidden: Tensor  # [B,T,width]
    rope: Rope | None = None
    q_resid: Tensor | None = None  # [B,T,R]: the low-rank query
    position_ids: Tensor | None = None  # [...,T]
    query_scale: Tensor | None = None  # [B,T,1,1]
    query: Tensor | None = None  # [B,T,H,D], where it has been made already

    def __getitem__(self, span: slice) -> "Tokens":
        if span.stop - span.start == self.hidden.shape[1]:
            return self

        def part(values: Tensor | None) -> Tensor | None:
            return None if values is None else values[:, span]

        return Tokens(
            hidden=self.hidden[:, span],
            rope=None if self.rope is None else self.rope.part(span),
            q_resid=part(self.q_resid),
            position_ids=None if self.position_ids is None else self.position_ids[..., span],
            query_scale=part(self.query_scale),
            query=part(self.query),
        )


pytree.register_pytree_node(
    Tokens,
    flatten_fn=lambda tokens: ([getattr(tokens, field.name) for field in fields(tokens)], None),
    unflatten_fn=lambda values, context: Tokens(*values),
)


def tokens_in(x: Tensor, span: slice) -> Tensor:
    """`x[:, span]`. A decode step has one span, and is spared the op."""
    return x if span.stop - span.start == x.shape[1] else x[:, span]


def token_spans(batch: int, length: int, elements_per_token: int, first: int = 0) -> list[slice]:
    """Runs that cover the tokens from `first` to `length`."""
    step = max(16, CHUNK_ELEMENTS // max(1, batch * elements_per_token) // 16 * 16)
    return [slice(first + span.start, first + span.stop) for span in spans(length - first, step)]


def by_chunks(like: Tensor, elements_per_token: int, compute: Callable[[slice], Tensor]) -> Tensor:
    """`compute(span)` [B,span,...] over all the tokens of `like` [B,T,...], joined along their axis."""
    batch, length = like.shape[:2]
    if length == 1:  # spares a decode step the arithmetic
        return compute(slice(0, 1))
    first_span, *later_spans = token_spans(batch, length, elements_per_token)
    first = compute(first_span)
    if not later_spans:
        return first
    if first.requires_grad:  # the backward pass of each write into one buffer would copy all of it
        return torch.cat([first, *map(compute, later_spans)], 1)
    whole = first.new_empty((batch, length, *first.shape[2:]))
    whole[:, first_span] = first
    for span in later_spans:
        whole[:, span] = compute(span)
    return whole


def only_selected(indices: Tensor, *tables: Tensor) -> tuple[Tensor, ...]:
    """`indices` [B,T,k] and tables [B,S,...], cut down to the selected rows when those are fewer.

    Rows that must be joined or rounded before attention then cost a decoded token nothing for its long context.
    """
    batch, length, width = indices.shape
    rows = tables[0].shape[1]
    if length * width >= rows:
        return indices, *tables
    valid = (indices >= 0) & (indices < rows)
    chosen = indices.where(valid, 0).flatten(1)
    places = torch.arange(length * width, dtype=torch.int32, device=indices.device).view(length, width)
    batches = torch.arange(batch, device=indices.device)[:, None]
    return places.where(valid, -1), *(table[batches, chosen] for table in tables)
