"""Launching top-k, alone or after the scores."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from indexcache.backends import blocks, gates
from indexcache.backends.interface import Indexer
from indexcache.backends.triton import runtime, selection
from indexcache.backends.triton.launch.scores import score
from indexcache.backends.triton.runtime import Plan, growing_rows, strided
from indexcache.backends.triton.tiles import tiles_for

_MIN_PIECE = 2048
_LIST, _LIST_STRIDE, _MAX_PIECES = selection.LIST.value, selection.LIST_STRIDE.value, selection.MAX_PIECES.value


class _Rows(NamedTuple):
    scores: Tensor  # [B,T,S]
    starts: Tensor | None
    ends: Tensor | None
    labels: Tensor | None  # [B,T,S]: what stands for each column in the result
    pieces: int
    arrivals: Tensor  # int32 [B*T], zero if there are several pieces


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
    arrivals = out.new_zeros(batch * queries) if pieces > 1 else out.new_empty(1)
    _select(architecture, _Rows(scores, starts, ends, None, pieces, arrivals), best_first, offset, out)


def select(architecture: str, indexer: Indexer, best_first: bool, offset: int, out: Tensor) -> None:
    columns, work = indexer.columns, gates.Work(("topk",), out.shape[-1], out.shape[1])
    for part, chosen in blocks.selection_blocks(indexer, out, runtime.SCRATCH_BYTES):
        batch, queries, _ = chosen.shape
        scores, arrivals = out.new_empty(batch, queries, columns, dtype=torch.float32), out.new_empty(batch * queries)
        score(architecture, part, scores, arrivals)
        bounds = (part.starts, part.ends) if part.candidates is None else (None, None)  # candidates' scores know them
        pieces = count_pieces(architecture, batch * queries, columns, work)
        _select(architecture, _Rows(scores, *bounds, part.candidates, pieces, arrivals), best_first, offset, chosen)


def count_pieces(architecture: str, rows: int, keys: int, work: gates.Work) -> int:
    """The programs for each row. Several pay when a few long rows would leave the device idle."""
    if keys <= _LIST or gates.barred("triton.topk_split", architecture, work):
        return 1
    pieces = min(tiles_for(architecture).programs // rows, keys // _MIN_PIECE, _MAX_PIECES)
    return pieces if pieces > 1 else 2 if gates.barred("triton.topk_row", architecture, work) else 1


def _select(architecture: str, rows: _Rows, best_first: bool, offset: int, out: Tensor) -> None:
    (batch, queries, keys), k, pieces = rows.scores.shape, out.shape[-1], rows.pieces
    count = batch * queries
    lists = out.new_empty(count * (pieces + (pieces > 1)) * _LIST_STRIDE) if keys > _LIST else rows.arrivals
    source, no_labels = growing_rows(rows.scores), (None, 0, 0)
    labels = no_labels if rows.labels is None else growing_rows(rows.labels)
    chosen = torch.empty_like(out) if best_first else out
    _selecting(architecture).launch(
        count * pieces,
        out,
        *source,
        *(no_labels if best_first else labels),
        strided(rows.starts),
        strided(rows.ends),
        lists,
        rows.arrivals,
        chosen,
        queries,
        keys,
        pieces,
        k,
        0 if best_first else offset,
    )
    if best_first:
        together = tiles_for(architecture).sorted_together
        _sorting(architecture, together).launch(
            count * math.ceil(k / together), out, *source, *labels, chosen, out, queries, k, offset
        )


@functools.cache
def _selecting(architecture: str) -> Plan:
    return Plan(selection.select, architecture, warps=8)


@functools.cache
def _sorting(architecture: str, together: int) -> Plan:
    return Plan(selection.sort, architecture, warps=4, BLOCK=together)
