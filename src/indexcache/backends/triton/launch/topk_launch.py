"""Launching top-k, alone or after the scores."""

import functools
import math

import torch
from torch import Tensor

from indexcache.backends import gates, scoring_blocks
from indexcache.backends.interface import Indexer
from indexcache.backends.triton import runtime, topk_kernels
from indexcache.backends.triton.launch.score_launch import score
from indexcache.backends.triton.runtime import Plan, growing_rows, strided
from indexcache.backends.triton.tile_sizes import tiles_for

_MIN_PIECE = 2048
_LIST, _LIST_STRIDE = topk_kernels.LIST.value, topk_kernels.LIST_STRIDE.value
_MAX_PIECES = topk_kernels.MAX_PIECES.value
_NO_LABELS = None, 0, 0


def topk(
    architecture: str,
    scores: Tensor,
    starts: Tensor | None,
    ends: Tensor | None,
    best_first: bool,
    offset: int,
    out: Tensor,
) -> None:
    (batch, queries, keys), k = scores.shape, out.shape[-1]
    pieces = count_pieces(architecture, batch * queries, keys, gates.Work(("topk",), k, queries))
    scratch = _new_scratch(out, batch * queries, keys, pieces)
    if pieces > 1:
        scratch[: batch * queries].zero_()
    _select(architecture, scores, starts, ends, None, pieces, scratch, best_first, offset, out)


def select(architecture: str, indexer: Indexer, best_first: bool, offset: int, out: Tensor) -> None:
    (_, all_queries, k), columns = out.shape, indexer.columns
    work = gates.Work(("topk",), k, all_queries)
    for part, chosen in scoring_blocks.selection_blocks(indexer, columns, out, runtime.SCRATCH_BYTES):
        batch, queries, _ = chosen.shape
        pieces = count_pieces(architecture, batch * queries, columns, work)
        scores = out.new_empty(batch, queries, columns, dtype=torch.float32)
        scratch = _new_scratch(out, batch * queries, columns, pieces)
        score(architecture, part, scores, arrivals=scratch)
        starts, ends = (part.starts, part.ends) if part.candidates is None else (None, None)  # the scores know them
        _select(architecture, scores, starts, ends, part.candidates, pieces, scratch, best_first, offset, chosen)


def count_pieces(architecture: str, rows: int, keys: int, work: gates.Work) -> int:
    """The programs for each row. Several pay when a few long rows would leave the device idle."""
    if keys <= _LIST or gates.barred("triton.topk_split", architecture, work):
        return 1
    pieces = min(tiles_for(architecture).programs // rows, keys // _MIN_PIECE, _MAX_PIECES)
    return pieces if pieces > 1 else 2 if gates.barred("triton.topk_row", architecture, work) else 1


def _new_scratch(like: Tensor, rows: int, keys: int, pieces: int) -> Tensor:
    lists = 0 if keys <= _LIST else 1 if pieces == 1 else 1 + pieces
    return like.new_empty(rows + -rows % 32 + rows * lists * _LIST_STRIDE)


def _select(
    architecture: str,
    scores: Tensor,
    starts: Tensor | None,
    ends: Tensor | None,
    labels: Tensor | None,
    pieces: int,
    scratch: Tensor,
    best_first: bool,
    offset: int,
    out: Tensor,
) -> None:
    """`labels` is as `scores`, and holds what stands for each column in the result."""
    (batch, queries, keys), k = scores.shape, out.shape[-1]
    rows, source, names = batch * queries, growing_rows(scores), _NO_LABELS if labels is None else growing_rows(labels)
    plan = _selecting(architecture)
    inputs, sizes = (strided(starts), strided(ends), scratch), (queries, keys, pieces, k)
    if not best_first:
        plan.launch(rows * pieces, out, *source, *names, *inputs, out, *sizes, offset)
        return
    chosen, together = torch.empty_like(out), tiles_for(architecture).sorted_together
    plan.launch(rows * pieces, out, *source, *_NO_LABELS, *inputs, chosen, *sizes, 0)
    programs = rows * math.ceil(k / together)
    _sorting(architecture, together).launch(programs, out, *source, *names, chosen, out, queries, k, offset)


@functools.cache
def _selecting(architecture: str) -> Plan:
    return Plan(topk_kernels.select, architecture, warps=8)


@functools.cache
def _sorting(architecture: str, together: int) -> Plan:
    return Plan(topk_kernels.sort, architecture, warps=4, BLOCK=together)
