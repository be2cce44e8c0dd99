"""Shaping each op's launches for an architecture."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from indexcache.backends import gates
from indexcache.backends.blocks import fill_scores, scored_blocks
from indexcache.backends.interface import Indexer
from indexcache.backends.tiles import row_blocks
from indexcache.backends.triton import INTERPRETER, attention, scores, selection
from indexcache.backends.triton.tiles import tiles_for
from indexcache.cache import int8
from indexcache.cache.keys import Keys

SCRATCH_BYTES = 128 << 20  # for the scores of `select`, and for the segments of attention
_MOST_LANES = 8192
_TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.int8: tl.int8}


def index_scores(architecture: str, indexer: Indexer, out: Tensor) -> None:
    fill_scores(partial(_score, architecture), indexer, out, SCRATCH_BYTES)


def select(architecture: str, indexer: Indexer, best_first: bool, offset: int, out: Tensor) -> None:
    for found, part, indices in scored_blocks(partial(_score, architecture), indexer, out, SCRATCH_BYTES):
        topk(architecture, found, part.starts, part.ends, best_first, offset, indices, out.shape[1])


def topk(
    architecture: str,
    values: Tensor,
    starts: Tensor | None,
    ends: Tensor | None,
    best_first: bool,
    offset: int,
    out: Tensor,
    queries: int,
) -> None:
    """`queries` is the T of the whole call, by which gates know it."""
    (batch, length, keys), k = values.shape, out.shape[-1]
    rows, chosen = batch * length, torch.empty_like(out) if best_first else out
    pieces = count_pieces(architecture, rows, keys, gates.Work(("topk",), k, queries))
    lanes = _power_of_two(2 * k, least=1024)
    block = 4096 if architecture == INTERPRETER else 1024

    def run(candidates: Tensor | None, pieces: int, into: Tensor, shift: int) -> None:
        is_long = candidates is None and lanes <= _MOST_LANES and keys > 2 * lanes * pieces
        scratch = out.new_empty((rows * pieces, 2 * lanes)) if is_long else None
        tensors = _strided(values), _strided(starts), _strided(ends), candidates, scratch, into
        sizes = length, keys, pieces, 0 if candidates is None else candidates.shape[1], k, shift
        _launch(
            selection.select,
            rows * pieces,
            out,
            *tensors,
            *sizes,
            LANES=lanes * is_long,
            BLOCK=block,
            **_options(architecture, 8),
        )

    candidates = out.new_empty((rows, pieces * k)) if pieces > 1 else None
    if candidates is not None:
        run(None, pieces, candidates, 0)
    run(candidates, 1, chosen, 0 if best_first else offset)
    if best_first:
        mine, others = (512, 512) if architecture == INTERPRETER else (64, 64)
        arguments = _strided(values), chosen, out, length, k, offset
        _launch(
            selection.sort,
            rows * math.ceil(k / mine),
            out,
            *arguments,
            BLOCK=mine,
            OTHERS=others,
            **_options(architecture, 4),
        )


def count_pieces(architecture: str, rows: int, keys: int, work: gates.Work) -> int:
    """1 for one program a row. More for split-and-merge, which pays when a few long rows leave the device idle."""
    if gates.barred("triton.topk_split", architecture, work):
        return 1
    # The pieces are keys / n long and their winners n * k, at several times the cost for each.
    pieces = min(tiles_for(architecture).programs // rows, math.isqrt(keys // (4 * work.k)), keys // 16384)
    return max(pieces, 2 if gates.barred("triton.topk_row", architecture, work) else 1)


def sparse_attention(
    architecture: str, q: Tensor, kv: Keys, indices: Tensor, scale: float, sink: Tensor | None, out: Tensor, lse: Tensor
) -> None:
    (heads, size), v_dim, k = q.shape[2:], out.shape[-1], indices.shape[-1]
    tiles, operand = tiles_for(architecture), kv.operand(q)
    is_wide = operand == torch.float32 or size > 576
    tile = tiles.fp32 if is_wide else tiles.fp8_attention if kv.format else tiles.attention
    width = 512 if kv.format else _power_of_two(size // 2 + 1)
    split = size - 64 if kv.format else min(size, width)
    block_heads, segments = min(tile.heads, _power_of_two(heads)), math.ceil(k / attention.SEGMENT.value)
    constants = {"HEADS": heads, "V_DIM": v_dim}

    for rows in row_blocks(out, SCRATCH_BYTES // (segments * out[0, 0].nbytes) if segments > 1 else lse.numel()):
        keys, count = kv.part(*rows), math.prod(out[rows].shape[:2])
        results: tuple[Any, ...] = _strided(sink), out[rows], lse[rows]
        parts = results
        if segments > 1:
            parts = None, out.new_empty((count, segments, heads, v_dim)), lse.new_empty((count, segments, heads))
        _launch(
            attention.attend,
            count * segments * math.ceil(heads / block_heads),
            out,
            *map(_strided, (q[rows], indices[rows], keys.requests)),
            *_pages(keys),
            *parts,
            q[rows].shape[1],
            k,
            scale,
            **constants,
            **_coding(keys, operand, tiles.has_fp8),
            ALIGNED=(kv.pages.storage_offset() | kv.pages.stride(0)) % 4 == 0,
            KEYS=tile.keys,
            BLOCK_HEADS=block_heads,
            WIDTH=width,
            SPLIT=split,
            TAIL=_power_of_two(size - split) if size > split else 0,
            **_options(architecture, tile.warps),
            num_stages=tile.stages,
        )
        if segments > 1:
            each = block_heads if architecture == INTERPRETER else 4
            sizes = {"BLOCK_HEADS": each, "WIDTH": _power_of_two(v_dim), **_options(architecture, 4)}
            programs = count * math.ceil(heads / each)
            _launch(attention.merge, programs, out, *parts[1:], *results, segments, **constants, **sizes)


def _score(architecture: str, indexer: Indexer, out: Tensor) -> None:
    q, keys, weights, scales = indexer.q, indexer.keys, indexer.weights, None
    (batch, queries, heads, size), tiles = q.shape, tiles_for(architecture)
    if indexer.int8:
        q, weights, scales = int8.quantise_query(q, weights)
        scales = scales.contiguous()
    operand = torch.int8 if indexer.int8 else keys.operand(q)
    tile = tiles.fp32._replace(keys=4 * tiles.fp32.keys) if operand == torch.float32 else tiles.scores
    key_tiles = math.ceil(keys.length / tile.keys)
    # Larger groups decode each key less often, and smaller ones fill the device.
    group = max(1, min(scores.MOST_QUERIES.value, batch * queries * key_tiles // (4 * tiles.programs)))
    _launch(
        scores.score,
        batch * math.ceil(queries / group) * key_tiles,
        out,
        *map(_strided, (q, weights)),
        scales,
        *map(_strided, (indexer.starts, indexer.ends, keys.requests)),
        *_pages(keys),
        out,
        queries,
        group,
        key_tiles,
        HEADS=heads,
        **_coding(keys, operand, tiles.has_fp8),
        SHIFT=int8.dropped_bits(size),
        KEYS=tile.keys,
        BLOCK_HEADS=min(tile.heads, _power_of_two(heads)),
        WIDTH=min(128, _power_of_two(size, least=32)),
        **_options(architecture, tile.warps, fuse=not indexer.int8),
        num_stages=tile.stages if size <= 128 else 1,
    )


def _options(architecture: str, count: int, fuse: bool = True) -> dict[str, int]:
    """Left to itself, NVIDIA's assembler spills a few registers to fit one more block."""
    return {
        "num_warps": count,
        "enable_fp_fusion": fuse,
        **({"maxnreg": 255} if architecture.startswith("sm_") else {}),
    }


def _launch(kernel: Any, programs: int, like: Tensor, *arguments: Any, **options: Any) -> None:
    with torch.cuda.device(like.device) if like.is_cuda else _quiet_numpy():
        kernel[(programs,)](*arguments, **options)


@contextlib.contextmanager
def _quiet_numpy() -> Iterator[None]:
    """The interpreter computes in NumPy, which warns of the infinities that the kernels rely on."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def _strided(tensor: Tensor | None) -> tuple[Any, ...] | None:
    return None if tensor is None else (tensor, *tensor.stride())


def _pages(keys: Keys) -> tuple[Any, Any]:
    """As keys.py reads them."""
    pages, table = keys.pages, keys.table
    strides = pages.stride() if keys.format is None else (pages.stride(0), pages.shape[2] - keys.scale_bytes, 1)
    return (pages, *strides, len(pages), keys.length), None if table is None else (table, *table.stride(), len(table))


def _coding(keys: Keys, operand: torch.dtype, has_fp8: bool) -> dict[str, Any]:
    return {
        "SIZE": keys.head_dim,
        "FORMAT": keys.format,
        "PAGE": 0 if keys.table is None else keys.pages.shape[1],
        "SCALE_BYTES": keys.scale_bytes,
        "OPERAND": _TYPES[operand],
        "HAS_FP8": has_fp8,
    }


def _power_of_two(size: int, least: int = 16) -> int:
    return max(least, 1 << (size - 1).bit_length())
