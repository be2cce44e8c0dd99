"""The mean of the keys that each query sees, over a paged cache.

A running sum for each request would be lost when vLLM preempts it, and unknown after a cached prefix. So the sums
belong to the pages: that of a page is taken whenever its last slot is written, and goes wherever the page does.
"""

import functools
import itertools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from indexcache.engines.vllm.step import Step


class KeyMeans:
    def __init__(self) -> None:
        self._page_sums = torch.empty(0)  # [N,G*D], in float64 so that a mean does not depend on how it was added up

    def update(self, step: Step, pages: Tensor, new_keys: Tensor) -> Tensor:
        """fp32 [T,G,D], for the step's `new_keys` [T,G,D], which are in `pages` [N,P,G,D] already."""
        if len(self._page_sums) != len(pages):
            self._page_sums = pages.new_zeros((len(pages), pages[0, 0].numel()), dtype=torch.float64)
        past = _past(step)
        # First, since a request may have for its prefix the pages that another fills in this very step.
        if len(past.filled_pages):
            self._page_sums[past.filled_pages] = pages[past.filled_pages].sum(1, dtype=torch.float64).flatten(1)

        before = functional.embedding_bag(past.whole_pages, self._page_sums, past.whole_page_offsets, mode="sum")
        before.index_add_(0, past.tail_requests, pages[past.tail_pages, past.tail_places].flatten(1).double())
        sums = new_keys.flatten(1).double().index_add_(0, past.first_rows, before)
        for rows in past.long_runs:
            sums[rows].cumsum_(0)
        return sums.div_(step.ends[:, None]).float().view(new_keys.shape)


class _Past(NamedTuple):
    """Where the keys lie that each of a step's requests had before it."""

    whole_pages: Tensor  # those of all requests, one after another
    whole_page_offsets: Tensor  # [R]: where each request's start
    # The tokens after a request's last whole page, for all requests.
    tail_requests: Tensor
    tail_pages: Tensor
    tail_places: Tensor
    first_rows: Tensor  # [R]: each request's first among the step's tokens
    long_runs: list[slice]  # the rows of each request that has more than one
    filled_pages: Tensor  # those whose last slot this step writes


@functools.lru_cache(maxsize=1)  # the Full layers of a step all ask
def _past(step: Step) -> _Past:
    page_size = step.page_size
    runs = [slice(*edges) for edges in itertools.pairwise(step.query_starts.tolist())]
    requests = [request for request, rows in enumerate(runs) if rows.stop > rows.start]
    table, first_rows = step.block_table[requests].long(), step.query_starts[requests].long()
    lengths = (step.ends[first_rows] - 1).clamp_min(0)
    whole, tail = lengths // page_size, lengths % page_size

    def first(counts: Tensor, of: int) -> Tensor:
        return torch.arange(of, device=counts.device) < counts[:, None]

    tail_requests, tail_places = first(tail, of=page_size).nonzero(as_tuple=True)
    return _Past(
        whole_pages=table[first(whole, of=table.shape[1])],
        whole_page_offsets=whole.cumsum(0) - whole,
        tail_requests=tail_requests,
        tail_pages=table[tail_requests, whole[tail_requests]],
        tail_places=tail_places,
        first_rows=first_rows,
        long_runs=[rows for rows in runs if rows.stop - rows.start > 1],
        filled_pages=step.slots[(step.slots >= 0) & (step.slots % page_size == page_size - 1)] // page_size,
    )
