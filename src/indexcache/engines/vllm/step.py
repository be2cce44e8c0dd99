"""What the ops need to know of one of vLLM's steps. Imports no vLLM."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Step:
    """Prefill, decode and speculative rows are all alike: each has a request, and sees it up to its own token."""

    block_table: Tensor  # [R,pages]
    slots: Tensor  # [T]
    requests: Tensor  # [T]
    ends: Tensor  # [T]

    @classmethod
    def of(cls, block_table: Tensor, query_starts: Tensor, slots: Tensor, lengths: Tensor) -> "Step":
        """`query_starts` [R+1] divides the rows. `lengths` [R] counts each request's tokens, with this step's."""
        stops = query_starts[1:]
        rows = torch.arange(len(slots), dtype=stops.dtype, device=stops.device)
        requests = torch.searchsorted(stops, rows, right=True)  # a padding row gets a request that does not exist
        ends = (lengths - stops)[requests.clamp_max(len(lengths) - 1)] + rows + 1
        return cls(block_table, slots, requests, ends)
