"""Scoring a block of rows at a time, for the GPU back ends, whose scoring and top-k are separate kernels.

`score(indexer, out)` writes at least the scores that the queries see, and that of every candidate. It may copy the
queries as fp32, so those count towards `scratch_bytes` too.
"""

import math
from collections.abc import Callable, Iterable

from torch import Tensor

from indexcache.backends.interface import Indexer, Pooling
from indexcache.backends.tiles import row_blocks

# Pooled scores deal a row's tiles of keys, counted from its first key, to this many programs in turn. Nothing about
# the call may change the number, since it fixes the order of each head's sum.
POOLING_LANES = 64


def fill_scores(score: Callable[[Indexer, Tensor], None], indexer: Indexer, out: Tensor, scratch_bytes: int) -> None:
    if indexer.candidates is None and (indexer.starts is not None or indexer.ends is not None):
        out.fill_(-math.inf)
    for part, scores in _blocks(indexer, out, scratch_bytes // _query_bytes(indexer)):
        score(part, scores)


def fill_pooled_scores(
    pool: Callable[[Indexer, float, Tensor], None], pooling: Pooling, out: Tensor, scratch_bytes: int
) -> None:
    """`pool(indexer, scale, out)` fills in the indexer's weights and bias, and then scores with exp for ReLU.

    A head's bias is minus its largest logit, and its weight is one over its sum of exponentials. Joined as a
    log-sum-exp, the sum would be rounded away beside a large logit.
    """
    q, keys, scale, starts, ends = pooling
    indexer = Indexer(q, keys, out.new_empty(q.shape[:3]), starts, ends, int8=False, bias=out.new_empty(q.shape[:3]))
    row_bytes = _query_bytes(indexer) + 8 * POOLING_LANES * q.shape[2]
    out.fill_(-math.inf)
    for part, scores in _blocks(indexer, out, scratch_bytes // row_bytes):
        pool(part, scale, scores)


def selection_blocks(
    indexer: Indexer, columns: int, out: Tensor, scratch_bytes: int
) -> Iterable[tuple[Indexer, Tensor]]:
    """Parts of a call whose `columns` of scores fit in `scratch_bytes`, each with its rows of `out`."""
    return _blocks(indexer, out, scratch_bytes // max(4 * columns, _query_bytes(indexer)))


def aligned_rows(max_rows: int) -> int:
    """Triton compiles again when a block's inputs start at another alignment."""
    return max_rows - max_rows % 16 if max_rows > 16 else max_rows


def _blocks(indexer: Indexer, out: Tensor, max_rows: int) -> Iterable[tuple[Indexer, Tensor]]:
    batch, queries, _ = out.shape
    if batch * queries <= max_rows:
        return [(indexer, out)]  # slicing would take a decode step longer than its kernels do
    return ((indexer.part(*rows), out[rows]) for rows in row_blocks(out, aligned_rows(max_rows)))


def _query_bytes(indexer: Indexer) -> int:
    _, _, heads, head_dim = indexer.q.shape
    return 4 * heads * head_dim
