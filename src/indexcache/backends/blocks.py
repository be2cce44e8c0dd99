"""Scoring a block of rows at a time, for the GPU back ends, whose scoring and top-k are separate kernels.

`score(indexer, out)` writes at least the scores that the queries see, and that of every candidate. It may copy the
queries as fp32, so those count towards `scratch_bytes` too.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from indexcache.backends.interface import Indexer
from indexcache.backends.tiles import row_blocks

Score = Callable[[Indexer, Tensor], None]
Topk = Callable[[Tensor, Tensor | None, Tensor | None, bool, int, Tensor], None]  # as Backend.topk


def fill_scores(score: Score, indexer: Indexer, out: Tensor, scratch_bytes: int) -> None:
    if indexer.candidates is None and (indexer.starts is not None or indexer.ends is not None):
        out.fill_(-math.inf)
    for rows in row_blocks(out, scratch_bytes // (4 * indexer.q[0, 0].numel())):
        score(indexer.part(*rows), out[rows])


def select_in_blocks(
    score: Score, topk: Topk, indexer: Indexer, best_first: bool, offset: int, out: Tensor, scratch_bytes: int
) -> None:
    max_rows = scratch_bytes // (4 * max(indexer.columns, indexer.q[0, 0].numel()))
    if max_rows > 16:
        max_rows -= max_rows % 16  # Triton compiles again when a block's inputs start at another alignment
    for rows in row_blocks(out, max_rows):
        part, chosen = indexer.part(*rows), out[rows]
        scores = out.new_empty((*chosen.shape[:2], indexer.columns), dtype=torch.float32)
        score(part, scores)
        if part.candidates is None:
            topk(scores, part.starts, part.ends, best_first, offset, chosen)
        else:
            topk(scores, None, None, best_first, 0, chosen)  # places in the list, whose scores know the bounds
            columns = part.candidates.gather(-1, chosen.clamp_min(0).long())
            chosen.copy_((columns + offset).where(chosen >= 0, -1))
