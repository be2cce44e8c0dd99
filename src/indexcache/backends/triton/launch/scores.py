"""Launching the scoring kernels."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from indexcache.backends import blocks
from indexcache.backends.interface import Indexer
from indexcache.backends.triton import runtime, scores
from indexcache.backends.triton.launch.rows import quantise_queries
from indexcache.backends.triton.runtime import TYPES, Plan, growing_rows, power_of_two, strided
from indexcache.backends.triton.tiles import Tiles, tiles_for
from indexcache.cache import int8

_MIN_LANES = 64  # so that one long request among short ones is still spread out


class _Scoring(NamedTuple):
    plan: Plan
    keys: int  # in a tile
    max_queries: int  # for one program


def index_scores(architecture: str, indexer: Indexer, out: Tensor) -> None:
    blocks.fill_scores(functools.partial(score, architecture), indexer, out, runtime.SCRATCH_BYTES)


def score(architecture: str, indexer: Indexer, out: Tensor, arrivals: Tensor | None = None) -> None:
    """Writes at least the scores that the queries see, and zeroes `arrivals`."""
    q, keys, tiles = indexer.q, indexer.keys, tiles_for(architecture)
    (batch, queries, heads, head_dim), groups, columns = q.shape, keys.groups, out.shape[-1]
    if q.dtype == torch.float8_e4m3fn and not (tiles.has_fp8 and keys.format == "fp8"):
        q = q.bfloat16()
    if indexer.int8:
        operand, inputs = torch.int8, quantise_queries(architecture, q, indexer.weights, indexer.bias)
    else:
        operand, q = (q.dtype, q.view(torch.uint8)) if q.dtype == torch.float8_e4m3fn else (keys.operand(q), q)
        inputs = strided(q), strided(indexer.weights), strided(indexer.bias), None, None
    layout = keys.format, keys.scale_bytes, runtime.fixed_page(keys)
    plan, tile_keys, max_queries = _plan(architecture, tiles, heads, groups, head_dim, operand, *layout)

    key_tiles = math.ceil(columns / tile_keys)
    if indexer.candidates is not None:
        block_queries = 1
    elif groups > 1 and keys.requests is None:
        block_queries = max_queries  # a product costs the same with fewer
    else:
        # Larger blocks decode each key less often, and smaller ones fill the device.
        block_queries = max(1, min(max_queries, queries, batch * queries * key_tiles // (4 * tiles.programs)))
    query_blocks = batch * math.ceil(queries / block_queries)
    lanes = min(key_tiles, max(_MIN_LANES, 8 * tiles.programs // query_blocks))
    plan.launch(
        query_blocks * lanes,
        out,
        *inputs,
        strided(indexer.starts),
        strided(indexer.ends),
        *((None, 0, 0) if indexer.candidates is None else growing_rows(indexer.candidates)),
        *runtime.cache_arguments(keys),
        out,
        arrivals,
        queries,
        columns,
        block_queries,
        lanes,
    )


@functools.cache
def _plan(
    architecture: str,
    tiles: Tiles,
    heads: int,
    groups: int,
    head_dim: int,
    operand: torch.dtype,
    format: str | None,
    scale_bytes: int,
    page: int,
) -> _Scoring:
    tile = tiles.scores if groups == 1 else tiles.grouped_scores
    if operand == torch.float32:
        tile = tiles.fp32._replace(columns=tile.columns)
    if groups == 1:
        kernel, max_queries, block_heads = scores.score, scores.MAX_QUERIES.value, min(tile.heads, power_of_two(heads))
        constants = {"FORMAT": format, "SCALE_BYTES": scale_bytes, "HAS_FP8": tiles.has_fp8}
    else:
        block_heads = min(tile.heads, power_of_two(heads // groups, minimum=1))
        kernel, max_queries = scores.score_groups, tile.heads // block_heads
        constants = {"GROUPS": groups, "QUERIES": max_queries}
    plan = Plan(
        kernel,
        architecture,
        warps=tile.warps,
        stages=tile.stages if head_dim <= tile.columns or groups > 1 else 1,
        fuse=operand != torch.int8,
        HEADS=heads,
        HEAD_DIM=head_dim,
        PAGE=page,
        OPERAND=TYPES[operand],
        SHIFT=int8.dropped_bits(head_dim),
        MAX_DOT=float(int8.max_dot(head_dim)),
        KEYS=tile.keys,
        BLOCK_HEADS=block_heads,
        WIDTH=min(tile.columns, power_of_two(head_dim, minimum=32)),
        **constants,
    )
    return _Scoring(plan, tile.keys, max_queries)
