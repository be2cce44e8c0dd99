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
from indexcache.backends.blocks import fill_scores, select_in_blocks
from indexcache.backends.interface import Attention, Indexer
from indexcache.backends.tiles import row_blocks
from indexcache.backends.triton import INTERPRETER, attention, scores, selection
from indexcache.backends.triton.tiles import Tile, Tiles, tiles_for
from indexcache.cache import int8
from indexcache.cache.keys import Keys

SCRATCH_BYTES = 128 << 20  # for the scores of `select`, and for the segments of attention
_MAX_LANES = 8192
_MAX_VALUE_COLUMNS = 256  # for one program, whose registers hold their sums
_TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.int8: tl.int8}


def index_scores(architecture: str, indexer: Indexer, out: Tensor) -> None:
    fill_scores(partial(_score, architecture), indexer, out, SCRATCH_BYTES)


def select(architecture: str, indexer: Indexer, best_first: bool, offset: int, out: Tensor) -> None:
    score, choose = partial(_score, architecture), partial(topk, architecture, queries=out.shape[1])
    select_in_blocks(score, choose, indexer, best_first, offset, out, SCRATCH_BYTES)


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
    lanes = _power_of_two(2 * k, minimum=1024)
    block = 4096 if architecture == INTERPRETER else 1024

    def run(winners: Tensor | None, pieces: int, into: Tensor, shift: int) -> None:
        is_long = winners is None and lanes <= _MAX_LANES and keys > 2 * lanes * pieces
        scratch = out.new_empty((rows * pieces, 2 * lanes)) if is_long else None
        tensors = *_rows(values), _strided(starts), _strided(ends), winners, scratch, into
        sizes = length, keys, pieces, 0 if winners is None else winners.shape[1], k, shift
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

    winners = out.new_empty((rows, pieces * k)) if pieces > 1 else None
    if winners is not None:
        run(None, pieces, winners, 0)
    run(winners, 1, chosen, 0 if best_first else offset)
    if best_first:
        mine, others = (512, 512) if architecture == INTERPRETER else (64, 64)
        arguments = *_rows(values), chosen, out, length, k, offset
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


def sparse_attention(architecture: str, call: Attention, out: Tensor, lse: Tensor) -> None:
    heads, v_dim = out.shape[2:]
    segments = math.ceil(call.indices.shape[-1] / attention.SEGMENT.value)
    block_heads = min(64, _power_of_two(heads)) if architecture == INTERPRETER else 4

    for rows in row_blocks(out, SCRATCH_BYTES // (segments * out[0, 0].nbytes) if segments > 1 else lse.numel()):
        part, count = call.part(*rows), math.prod(out[rows].shape[:2])
        if segments == 1:
            _attend(architecture, part, out[rows], lse[rows])
            continue
        partial_results = out.new_empty((count, segments, heads, v_dim)), lse.new_empty((count, segments, heads))
        _attend(architecture, part._replace(sink=None), *partial_results)
        _launch(
            attention.merge,
            count * math.ceil(heads / block_heads),
            out,
            *partial_results,
            _strided(call.sink),
            out[rows],
            lse[rows],
            segments,
            HEADS=heads,
            V_DIM=v_dim,
            BLOCK_HEADS=block_heads,
            WIDTH=_power_of_two(v_dim),
            **_options(architecture, 4),
        )


def _attend(architecture: str, call: Attention, out: Tensor, lse: Tensor) -> None:
    """The first two axes of `out` and `lse` run over every segment of every row."""
    keys, tiles = call.keys, tiles_for(architecture)
    (_, queries, heads, head_dim), v_dim = call.q.shape, out.shape[-1]
    width = 512 if keys.format else _power_of_two(head_dim // 2 + 1)
    split = head_dim - 64 if keys.format else min(head_dim, width)
    v_width = width if call.v is None else min(_MAX_VALUE_COLUMNS, _power_of_two(v_dim))
    tile = _attention_tile(tiles, call, v_width)

    group_heads = heads // keys.groups
    block_heads = min(tile.heads, _power_of_two(group_heads))
    value_blocks = 1 if call.v is None else math.ceil(v_dim / v_width)
    indices = call.indices if call.indices.dim() == 4 else call.indices[:, :, None].expand(-1, -1, keys.groups, -1)
    _launch(
        attention.attend,
        math.prod(out.shape[:2]) * keys.groups * math.ceil(group_heads / block_heads) * value_blocks,
        out,
        _strided(call.q),
        *_rows(indices),
        *_cache(keys),
        None if call.v is None else _pages(call.values),
        _strided(call.sink),
        out,
        lse,
        queries,
        indices.shape[-1],
        call.scale,
        HEADS=heads,
        GROUPS=keys.groups,
        V_DIM=v_dim,
        **_layout(keys, call.operand),
        **_format(keys, tiles),
        ALIGNED=keys.format is not None and (keys.pages.storage_offset() | keys.pages.stride(0)) % 4 == 0,
        KEYS=tile.keys,
        BLOCK_HEADS=block_heads,
        WIDTH=width,
        SPLIT=split,
        TAIL=_power_of_two(head_dim - split) if head_dim > split else 0,
        V_WIDTH=v_width,
        **_options(architecture, tile.warps),
        num_stages=tile.stages,
    )


def _attention_tile(tiles: Tiles, call: Attention, v_width: int) -> Tile:
    head_dim = call.keys.head_dim
    if call.operand == torch.float32 or head_dim > 576:
        return tiles.fp32
    if call.v is None:
        return tiles.fp8_attention if call.keys.format else tiles.attention
    tile, columns = tiles.separate_values, _power_of_two(head_dim + v_width, minimum=256)
    return tile._replace(keys=tile.keys * 256 // columns)  # so that it takes the same shared memory


def _score(architecture: str, indexer: Indexer, out: Tensor) -> None:
    keys, tiles = indexer.keys, tiles_for(architecture)
    batch, queries, heads, head_dim = indexer.q.shape
    operand = torch.int8 if indexer.int8 else keys.operand(indexer.q)
    tile = tiles.scores if keys.groups == 1 else tiles.grouped_scores
    if operand == torch.float32:
        tile = tiles.fp32._replace(keys=4 * tiles.fp32.keys)
    key_tiles = math.ceil(indexer.columns / tile.keys)

    if keys.groups == 1:
        kernel, max_queries = scores.score, scores.MAX_QUERIES.value
        block_heads, constants = min(tile.heads, _power_of_two(heads)), _format(keys, tiles)
    else:
        block_heads = min(tile.heads, _power_of_two(heads // keys.groups, minimum=1))
        kernel, max_queries = scores.score_groups, tile.heads // block_heads
        constants = {"GROUPS": keys.groups, "QUERIES": max_queries}

    if indexer.candidates is not None:
        block_queries = 1
    elif keys.groups > 1 and keys.requests is None:
        block_queries = max_queries  # a product costs the same with fewer
    else:
        # Larger blocks decode each key less often, and smaller ones fill the device.
        block_queries = max(1, min(max_queries, batch * queries * key_tiles // (4 * tiles.programs)))
    _launch(
        kernel,
        batch * math.ceil(queries / block_queries) * key_tiles,
        out,
        *_queries(indexer),
        _strided(indexer.starts),
        _strided(indexer.ends),
        *((None, 0, 0) if indexer.candidates is None else _rows(indexer.candidates)),
        *_cache(keys),
        out,
        queries,
        indexer.columns,
        block_queries,
        HEADS=heads,
        **_layout(keys, operand),
        **constants,
        SHIFT=int8.dropped_bits(head_dim),
        MAX_DOT=float(int8.max_dot(head_dim)),
        KEYS=tile.keys,
        BLOCK_HEADS=block_heads,
        WIDTH=min(128, _power_of_two(head_dim, minimum=32)),
        **_options(architecture, tile.warps, fuse=not indexer.int8),
        num_stages=tile.stages if head_dim <= 128 or keys.groups > 1 else 1,
    )


def _queries(indexer: Indexer) -> tuple[Any, ...]:
    """The scoring kernels' `q`, `weights`, `bias`, `query_scales` and `offsets`."""
    q, weights, bias = indexer.q, indexer.weights, indexer.bias
    if not indexer.int8:
        return _strided(q), _strided(weights), _strided(bias), None, None
    query, steps, offsets = int8.quantise_query(q, weights), None, None
    if bias is not None:
        steps, offsets = (x.contiguous() for x in int8.quantise_bias(q, weights, bias))
    return _strided(query.codes), _strided(query.weights), _strided(steps), query.scale.contiguous(), offsets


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


def _rows(tensor: Tensor) -> tuple[Any, ...]:
    """For a tensor whose rows may grow with the context. keys.py says why their strides stay out of the tuple."""
    *outer, column = tensor.stride()
    return (tensor, column), *outer


def _cache(keys: Keys) -> tuple[Any, ...]:
    """The kernels' `requests`, `pages`, `table`, `table_stride` and `length`, as keys.py reads them."""
    table = keys.table
    lookup = (None, 0) if table is None else ((table, table.stride(1), len(table)), table.stride(0))
    return _strided(keys.requests), _pages(keys), *lookup, keys.length


def _pages(keys: Keys) -> tuple[Any, ...]:
    pages = keys.pages
    if keys.format is not None:
        return pages, pages.stride(0), pages.shape[2] - keys.scale_bytes, 0, 1, len(pages)
    group_stride = pages.stride(2) if keys.groups > 1 else 0
    return pages, pages.stride(0), pages.stride(1), group_stride, pages.stride(-1), len(pages)


def _layout(keys: Keys, operand: torch.dtype) -> dict[str, Any]:
    page = 0 if keys.table is None else keys.pages.shape[1]
    return {"HEAD_DIM": keys.head_dim, "PAGE": page, "OPERAND": _TYPES[operand]}


def _format(keys: Keys, tiles: Tiles) -> dict[str, Any]:
    return {"FORMAT": keys.format, "SCALE_BYTES": keys.scale_bytes, "HAS_FP8": tiles.has_fp8}


def _power_of_two(size: int, minimum: int = 16) -> int:
    return max(minimum, 1 << (size - 1).bit_length())
