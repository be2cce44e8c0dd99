"""Which tokens each query sees, without a [T,S] mask.

A token's *slot* is its place in the cache, and its *position* its place among its row's valid tokens, so padding has
slots but no positions. Indexers select positions, and attention reads slots.

Both follow from `counts`: for each slot, the number of valid tokens before it, right-aligned and with one more entry
for the end. Negative entries in front stand for unused capacity. In a row of packed sequences, the counts jump where
a new one starts.
"""

import torch
from torch import Tensor


class Positions:
    """For the last `length` tokens of `counts` [B,W] or [W], which are the queries of one forward pass."""

    def __init__(self, counts: Tensor, length: int) -> None:
        if not isinstance(counts, Tensor) or counts.dim() > 2 or counts.dtype not in (torch.int32, torch.int64):
            raise ValueError("attention_mask must be the token counts that transformers' create_compression_mask makes")
        self.counts = torch.atleast_2d(counts).contiguous()
        self.length = length
        self.max_past = self.counts.shape[1] - 1 - length  # a bound that is known without waiting for the device

        edges = self.counts[:, -(length + 1) :]
        steps = edges.diff()
        self.past = edges[:, 0]  # [B]: the valid tokens before the first query
        self.valid = steps > 0  # [B,T]: False for padding
        # [B,T]: a query sees the positions from `starts` and before `ends`. A padding query sees none.
        self.starts = (edges[:, 1:] - 1).where(steps > 1, 0).cummax(1).values
        self.ends = edges[:, 1:].where(self.valid, 0)

    def to_slots(self, positions: Tensor) -> Tensor:
        """The slots of int32 `positions` [B,T,...], written over them. -1 stays -1."""
        width = self.counts.shape[1]
        if positions[0].numel() <= width:
            return positions.copy_(self._search(positions.flatten(1)).view_as(positions))
        # With more positions than tokens, it is faster to search once for each token.
        tables = self._search(torch.arange(-1, width, device=positions.device).repeat(len(self.counts), 1))
        for row, table in zip(positions, tables, strict=True):
            row.copy_(table.index_select(0, (row + 1).flatten()).view_as(row))
        return positions

    def _search(self, positions: Tensor) -> Tensor:
        entries = torch.searchsorted(self.counts, positions.to(self.counts.dtype), right=True, out_int32=True)
        unused_capacity = -self.counts[:, :1].int()
        return (entries - 1 - unused_capacity).where(positions >= 0, -1)
