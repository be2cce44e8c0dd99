"""What the ops need to know of one of vLLM's steps. Imports no vLLM."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from indexcache.attention.positions import Positions


@dataclass(frozen=True, eq=False)
class Step:
    """Prefill, decode and speculative rows are all alike: each has a request, and sees it up to its own token."""

    block_table: Tensor  # [R,pages]
    page_size: int
    query_starts: Tensor  # [R+1]: where each request's rows start, and where the last one's stop
    slots: Tensor  # [T]
    requests: Tensor  # [T]
    ends: Tensor  # [T]

    @classmethod
    def of(cls, block_table: Tensor, page_size: int, query_starts: Tensor, slots: Tensor, lengths: Tensor) -> "Step":
        """`lengths` [R] counts each request's tokens, with those of this step."""
        stops = query_starts[1:]
        rows = torch.arange(len(slots), dtype=stops.dtype, device=stops.device)
        requests = torch.searchsorted(stops, rows, right=True)  # a padding row gets a request that does not exist
        ends = (lengths - stops)[requests.clamp_max(len(lengths) - 1)] + rows + 1
        return cls(block_table, page_size, query_starts, slots, requests, ends)

    @cached_property
    def positions(self) -> Positions:
        """The rows as one batch row, in which each query counts from the start of its own request."""
        positions = Positions(functional.pad(self.ends, (1, 0)), len(self.ends))
        positions.starts, positions.ends = torch.zeros_like(self.ends)[None], self.ends[None]
        return positions
