"""Which tokens each query sees, without a [T,S] mask.

A token's *slot* is its place in the cache, and its *position* its place among its row's valid tokens, so padding has
slots but no positions. Indexers select positions, and attention reads slots.

Both follow from `counts`: for each slot, the number of valid tokens before it, right-aligned and with one more entry
for the end. Negative entries in front stand for unused capacity. In a row of packed sequences, the counts jump where
a new one starts.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor

_T = TypeVar("_T")


class _Arrangement(NamedTuple):
    is_packed: bool  # some row may hold several sequences
    is_contiguous: bool  # each row's valid tokens are one sequence, with no padding between them
    is_unpadded: bool  # every token's position is its slot


class Positions:
    """For the last `length` tokens of `counts` [B,W], [W] or [B,1,1,W], which are the queries of one forward pass."""

    def __init__(self, counts: Tensor, length: int) -> None:
        if isinstance(counts, Tensor) and counts.dim() == 4:
            counts = counts.flatten(0, 2)
        if not isinstance(counts, Tensor) or counts.dim() > 2 or counts.dtype not in (torch.int32, torch.int64):
            raise ValueError("attention_mask must be the token counts that transformers' create_compression_mask makes")
        self.counts = torch.atleast_2d(counts).contiguous()
        self.length = length
        self.max_past = self.counts.shape[1] - 1 - length  # a bound that is known without waiting for the device

        self.past = self.counts[:, self.max_past]  # [B]: the valid tokens before the first query
        self._known_arrangement: _Arrangement | None = None
        # [B,T]: a query sees the positions from `starts` and before `ends`. Padding is not `valid`, and sees none.
        self.ends = self.counts[:, -length:]
        if self._is_plainly_unpadded():
            self._known_arrangement = _Arrangement(is_packed=False, is_contiguous=True, is_unpadded=True)
            self.valid, self.starts = torch.ones_like(self.ends, dtype=torch.bool), torch.zeros_like(self.ends)
        else:
            steps = self.counts[:, self.max_past :].diff()
            self.valid = steps > 0
            self.starts = (self.ends - 1).where(steps > 1, 0).cummax(1).values
            self.ends = self.ends.where(self.valid, 0)
        self._made: dict[Hashable, object] = {}

    def once(self, key: Hashable, make: Callable[[], _T]) -> _T:
        """`make()`, which a decode step calls only for the first layer that asks. A prompt keeps nothing."""
        if self.length > 1 or torch.compiler.is_compiling():
            return make()
        if key not in self._made:
            self._made[key] = make()
        return cast(_T, self._made[key])

    def bound_before(self, stop: int) -> int:
        """At least the positions that the queries before `stop` see, and at most a quarter more.

        Temporaries that grew with every run of queries could never reuse each other's memory.
        """
        count = self.max_past + stop
        grain = 1 << max(0, count.bit_length() - 3)
        return -(-count // grain) * grain

    def to_slots(self, positions: Tensor) -> Tensor:
        """The slots of int32 `positions` [B,T,...], written over them. -1 stays -1."""
        if self._known_arrangement is not None and self._known_arrangement.is_unpadded:
            return positions
        width = self.counts.shape[1]
        if positions[0].numel() <= width:
            return positions.copy_(self._search(positions.flatten(1)).view_as(positions))
        # With more positions than tokens, it is faster to search once for each token.
        tables = self._search(torch.arange(-1, width, device=positions.device).repeat(len(self.counts), 1))
        for row, table in zip(positions, tables, strict=True):
            row.copy_(table.index_select(0, (row + 1).flatten()).view_as(row))
        return positions

    def first_slots(self) -> Tensor:
        """int32 [B,1]: that of each row's first valid token."""
        return self._search(self.counts.new_zeros((len(self.counts), 1)))

    def query_slots(self) -> Tensor:
        """[B,T]."""
        return self.counts[:, :1] + torch.arange(self.max_past, self.max_past + self.length, device=self.counts.device)

    def valid_slots(self, slots: int) -> Tensor:
        """bool [B,slots]: False for padding and for unused capacity."""
        steps = self.counts.diff()
        entries = torch.arange(slots, device=steps.device) - self.counts[:, :1]
        return (steps.gather(1, entries.clamp_max(steps.shape[1] - 1)) > 0) & (entries < steps.shape[1])

    def in_order(self, rows: Tensor) -> Tensor:
        """A cache's `rows` [B,S,...] in the order of their positions: a copy, unless they are so already."""
        if self.is_unpadded():
            return rows
        every = torch.arange(self.counts.shape[1] - 1, device=rows.device).repeat(len(rows), 1)
        slots = self._search(every).clamp_max(rows.shape[1] - 1)
        return rows[torch.arange(len(rows), device=rows.device)[:, None], slots]

    # Under a compiler or on an accelerator, these three read no counts. They give the answers that rule nothing out.

    def is_packed(self) -> bool:
        return self._arrangement().is_packed

    def is_contiguous(self) -> bool:
        return self._arrangement().is_contiguous

    def is_unpadded(self) -> bool:
        return self._arrangement().is_unpadded

    def _is_readable(self) -> bool:
        """Without waiting for a device, or breaking a compiler's graph."""
        return not torch.compiler.is_compiling() and type(self.counts) is Tensor and self.counts.is_cpu

    def _is_plainly_unpadded(self) -> bool:
        """For a decode step, where reading two counts of each row spares it some twenty ops.

        Padding leaves the counts short of the slots, and packing, which is never padded, takes them beyond.
        """
        if self.length != 1 or not self._is_readable():
            return False
        slots = self.counts.shape[1] - 1
        return all(last - first == slots for first, last in self.counts[:, ::slots].tolist())

    def _arrangement(self) -> _Arrangement:
        if self._known_arrangement is None and not self._is_readable():
            return _Arrangement(is_packed=True, is_contiguous=False, is_unpadded=False)
        if self._known_arrangement is None:
            steps = self.counts.clamp_min(0).diff()
            is_packed = (steps > 1).any()
            runs = (steps.diff(prepend=torch.zeros_like(steps[:, :1])) > 0).sum(1)
            used_slots = self.counts[:, 0] + steps.shape[1]
            facts = is_packed, ~is_packed & (runs <= 1).all(), ~is_packed & (self.counts[:, -1] == used_slots).all()
            self._known_arrangement = _Arrangement(*torch.stack(facts).tolist())
        return self._known_arrangement

    def _search(self, positions: Tensor) -> Tensor:
        entries = torch.searchsorted(self.counts, positions.to(self.counts.dtype), right=True, out_int32=True)
        unused_capacity = -self.counts[:, :1].int()
        return (entries - 1 - unused_capacity).where(positions >= 0, -1)
