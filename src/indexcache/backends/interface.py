"""What a back end provides. The ops have checked its inputs, and reference.py says what it computes.

Inputs have a batch axis and no empty axis, but any strides. A group axis is there only if G is above 1.
Head h reads group h // (H / G).
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from indexcache.cache.keys import Keys

UNVALIDATED = "not validated on this hardware, so please run `indexcache check`"


class BuildError(RuntimeError):
    """A kernel could not be compiled, loaded or launched, so another back end may still serve the call."""

    @staticmethod
    def describe(what: str, error: BaseException) -> str:
        """One line. A compiler's message begins with pages of source, and ends with the cause."""
        while error.__cause__ is not None:
            error = error.__cause__
        lines = str(error).strip().splitlines() or [""]
        return f"{what} failed with {type(error).__name__}: {' '.join(lines)[-400:]}"


class Indexer(NamedTuple):
    """With `candidates`, score c of a row is that of key `candidates[b,t,c]`, to which the bounds apply.

    Only on the CPU have their values been checked. Any entry outside [0, S) scores -inf and is never read, and
    `select` takes the others in the order of the list.
    """

    q: Tensor  # [B,T,H,D]; for Triton it may be e4m3
    keys: Keys
    weights: Tensor  # [B,T,H]
    starts: Tensor | None  # [B,T]
    ends: Tensor | None
    int8: bool
    bias: Tensor | None = None  # [B,T,H]
    candidates: Tensor | None = None  # [B,T,C]

    @property
    def columns(self) -> int:
        """The scores in a row: S, or C."""
        return self.keys.length if self.candidates is None else self.candidates.shape[-1]

    def part(self, batches: slice, queries: slice) -> "Indexer":
        """The same call for some of its rows."""
        keys, rows = self.keys.part(batches, queries), (batches, queries)
        optional = self.starts, self.ends, self.bias, self.candidates
        starts, ends, bias, candidates = (None if x is None else x[rows] for x in optional)
        return Indexer(self.q[rows], keys, self.weights[rows], starts, ends, self.int8, bias, candidates)


class Pooling(NamedTuple):
    q: Tensor  # [B,T,H,D]
    keys: Keys  # floats
    scale: float
    starts: Tensor | None  # [B,T]
    ends: Tensor | None


class Attention(NamedTuple):
    """The values are the first columns of `v`, or else of the keys: as many as the output has."""

    q: Tensor  # [B,T,H,D]
    keys: Keys
    indices: Tensor  # [B,T,K] for all heads, or [B,T,G,K]
    scale: float
    sink: Tensor | None  # [H]
    v: Tensor | None = None  # floats, in the shape of keys.pages but for the last size, and found by the same table

    @property
    def values(self) -> Keys:
        return self.keys if self.v is None else self.keys._replace(pages=self.v)

    @property
    def operand(self) -> torch.dtype:
        """The narrowest type that holds the queries, the keys and the values."""
        own = self.keys.operand(self.q)
        return own if self.v is None or self.v.dtype == own else torch.float32

    def part(self, batches: slice, queries: slice) -> "Attention":
        """The same call for some of its rows."""
        keys, rows = self.keys.part(batches, queries), (batches, queries)
        v = None if self.v is None else self.values.part(batches, queries).pages
        return Attention(self.q[rows], keys, self.indices[rows], self.scale, self.sink, v)

    def group(self, number: int) -> "Attention":
        """The ungrouped call of one group's heads."""
        heads = self.keys.heads_of(number, self.q.shape[2])
        indices = self.indices if self.indices.dim() == 3 else self.indices[:, :, number]
        sink = None if self.sink is None else self.sink[heads]
        v = None if self.v is None else self.values.group(number).pages
        return Attention(self.q[:, :, heads], self.keys.group(number), indices, self.scale, sink, v)


class Backend(Protocol):
    """Each op fills its outputs, which are contiguous."""

    def refusal(self, device: torch.device) -> str | None:
        """Why this back end cannot serve tensors on `device`, or None if it can."""

    def architecture(self, device: torch.device) -> str:
        """The name by which gates.py knows the device."""

    def summary(self, device: torch.device) -> str:
        """What would run, for `indexcache info`."""

    def index_scores(self, indexer: Indexer, out: Tensor) -> None: ...

    def pooled_scores(self, pooling: Pooling, out: Tensor) -> None: ...

    def topk(
        self, scores: Tensor, starts: Tensor | None, ends: Tensor | None, best_first: bool, offset: int, out: Tensor
    ) -> None: ...

    def select(self, indexer: Indexer, best_first: bool, offset: int, out: Tensor) -> None: ...

    def sparse_attention(
        self, attention: Attention, out: Tensor, lse: Tensor, max_logits: Tensor | None = None
    ) -> None:
        """`max_logits` is as `lse`, and gets each head's largest logit, or -inf."""
