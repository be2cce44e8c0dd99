"""Launching the scoring kernels."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from indexcache.backends import scoring_blocks
from indexcache.backends.interface import Indexer, Pooling
from indexcache.backends.triton import runtime, score_kernels, softmax_kernels
from indexcache.backends.triton.launch.row_launch import quantise_queries
from indexcache.backends.triton.runtime import TYPES, KeyLayout, Plan, growing_rows, power_of_two, strided
from indexcache.backends.triton.tile_sizes import Tiles, tiles_for
from indexcache.cache import int8

_MIN_LANES = 64  # so that one long request among short ones is still spread out


class _Scoring(NamedTuple):
    plan: Plan
    keys: int  # in a tile
    max_queries: int  # for one program


def index_scores(architecture: str, indexer: Indexer, out: Tensor) -> None:
    scoring_blocks.fill_scores(functools.partial(score, architecture), indexer, out, runtime.SCRATCH_BYTES)


def pooled_scores(architecture: str, pooling: Pooling, out: Tensor) -> None:
    scoring_blocks.fill_pooled_scores(functools.partial(_pool, architecture), pooling, out, runtime.SCRATCH_BYTES)


def score(
    architecture: str, indexer: Indexer, out: Tensor, arrivals: Tensor | None = None, scale: float | None = None
) -> None:
    """Writes at least the scores that the queries see, and zeroes one of `arrivals` for each row. `scale` pools."""
    q, keys, weights, starts, ends, in_int8, bias, candidates = indexer
    (layout, cache), tiles, columns = runtime.cache_arguments(keys), tiles_for(architecture), out.shape[-1]
    if q.dtype == torch.float8_e4m3fn and not (tiles.has_fp8 and layout.format == "fp8"):
        q = q.bfloat16()
    if in_int8:
        operand, inputs = torch.int8, quantise_queries(architecture, q, weights, bias)
    else:
        operand = q.dtype if q.dtype == torch.float8_e4m3fn else keys.operand(q)
        inputs = strided(q), strided(weights), strided(bias), scale, None

    kinds = candidates is not None, keys.requests is not None, scale is not None
    plan, programs, sizes = _schedule(architecture, tiles, layout, operand, q.shape, columns, *kinds)
    listed = (None, 0, 0) if candidates is None else growing_rows(candidates)
    plan.launch(programs, out, *inputs, strided(starts), strided(ends), *listed, *cache, out, arrivals, *sizes)


def _pool(architecture: str, indexer: Indexer, scale: float, out: Tensor) -> None:
    q, keys = indexer.q, indexer.keys
    (batch, queries, heads, head_dim), (layout, cache) = q.shape, runtime.cache_arguments(keys)
    summing, merging = _softmax_plans(architecture, tiles_for(architecture), layout, keys.operand(q), heads, head_dim)
    rows, lines = batch * queries, summing.options["LINES"]
    lanes = min(scoring_blocks.POOLING_LANES, math.ceil(keys.length / summing.options["KEYS"]))
    sums, bounds = out.new_empty((rows, heads, lanes, 2)), (strided(indexer.starts), strided(indexer.ends))
    programs = lanes * keys.groups * math.ceil(rows * heads // keys.groups / lines)
    summing.launch(programs, out, strided(q), scale, *bounds, *cache, sums, rows, queries, lanes)
    merging.launch(math.ceil(rows * heads / lines), out, sums, indexer.weights, indexer.bias, rows * heads, lanes)
    score(architecture, indexer, out, scale=scale)


@functools.cache
def _softmax_plans(
    architecture: str, tiles: Tiles, layout: KeyLayout, operand: torch.dtype, heads: int, head_dim: int
) -> tuple[Plan, Plan]:
    scorer = _plan(architecture, tiles, layout, operand, heads, head_dim, True).plan.options
    lines, warps, stages = scorer["QUERIES"] * scorer["BLOCK_HEADS"], scorer["num_warps"], scorer["num_stages"]
    sizes = {name: scorer[name] for name in ("HEADS", "GROUPS", "HEAD_DIM", "PAGE", "OPERAND", "KEYS", "WIDTH")}
    return (
        Plan(softmax_kernels.sum_lanes, architecture, warps=warps, stages=stages, fuse=False, LINES=lines, **sizes),
        Plan(softmax_kernels.merge_lanes, architecture, warps=warps, LINES=lines, LANES=scoring_blocks.POOLING_LANES),
    )


@functools.lru_cache(256)
def _schedule(
    architecture: str,
    tiles: Tiles,
    layout: KeyLayout,
    operand: torch.dtype,
    shape: torch.Size,
    columns: int,
    has_candidates: bool,
    has_requests: bool,
    pools: bool,
) -> tuple[Plan, int, tuple[int, ...]]:
    """The plan, its programs, and the kernels' `queries`, `columns`, `block_queries` and `lanes`."""
    batch, queries, heads, head_dim = shape
    plan, tile_keys, max_queries = _plan(architecture, tiles, layout, operand, heads, head_dim, pools)
    key_tiles = math.ceil(columns / tile_keys)
    if has_candidates:
        block_queries = 1
    elif (layout.groups > 1 or pools) and not has_requests:
        block_queries = max_queries  # a product costs the same with fewer
    else:
        # Larger blocks decode each key less often, and smaller ones fill the device.
        block_queries = max(1, min(max_queries, queries, batch * queries * key_tiles // (4 * tiles.programs)))
    query_blocks = batch * math.ceil(queries / block_queries)
    lanes = min(key_tiles, max(_MIN_LANES, 8 * tiles.programs // query_blocks))
    return plan, query_blocks * lanes, (queries, columns, block_queries, lanes)


@functools.cache
def _plan(
    architecture: str, tiles: Tiles, layout: KeyLayout, operand: torch.dtype, heads: int, head_dim: int, pools: bool
) -> _Scoring:
    groups, format, scale_bytes, page = layout
    is_grouped = groups > 1 or pools
    tile = tiles.grouped_scores if is_grouped else tiles.scores
    if operand == torch.float32:
        tile = tiles.fp32._replace(columns=tile.columns)
    elif operand == torch.int8 and groups > 1:
        tile = tile._replace(keys=tile.keys // 2)  # quantising the keys takes registers
    if pools:
        tile = tile._replace(columns=tile.columns // 2)  # or the exponentials would spill registers
    stages = tile.stages if head_dim <= tile.columns or is_grouped else 1
    if not is_grouped:
        block_heads = min(tile.heads, power_of_two(heads))
        kernel, max_queries = score_kernels.score, score_kernels.MAX_QUERIES.value
        constants = {"FORMAT": format, "SCALE_BYTES": scale_bytes, "HAS_FP8": tiles.has_fp8, "STAGES": stages}
    else:
        block_heads = min(tile.heads, power_of_two(heads // groups, minimum=1))
        kernel, max_queries = score_kernels.score_groups, tile.heads // block_heads
        constants = {"GROUPS": groups, "POOLS": pools, "QUERIES": max_queries}
    plan = Plan(
        kernel,
        architecture,
        warps=tile.warps,
        stages=stages,
        fuse=operand != torch.int8 and not pools,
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
