"""Launching sparse attention."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from indexcache.backends.interface import Attention
from indexcache.backends.scoring_blocks import aligned_rows
from indexcache.backends.tiles import row_blocks
from indexcache.backends.triton import attention_kernels, runtime
from indexcache.backends.triton.candidates import Tile
from indexcache.backends.triton.runtime import Arguments, KeyLayout, Plan, power_of_two, strided
from indexcache.backends.triton.tile_sizes import Tiles, tiles_for
from indexcache.cache.keys import Keys

_DECODED_TOGETHER = 64
_MAX_COLUMNS = 256
_MIN_REUSE = 16  # selections of each row, from which the whole cache is decoded beforehand


class _Combining(NamedTuple):
    plan: Plan
    programs: int  # for each list of indices


class _Plans(NamedTuple):
    decode_cache: Plan
    weigh: Plan
    combine: _Combining
    combine_few: _Combining
    operand: torch.dtype
    groups: int
    keys: int  # in a tile
    slots: int  # a group's heads, rounded up to whole blocks
    enough_programs: int


def sparse_attention(
    architecture: str, call: Attention, out: Tensor, lse: Tensor, max_logits: Tensor | None = None
) -> None:
    (batch, queries, heads, head_dim), k = call.q.shape, call.indices.shape[-1]
    layout, cache = runtime.cache_arguments(call.keys)
    plans = _plans(architecture, tiles_for(architecture), layout, call.operand, heads, head_dim, out.shape[-1])

    # A decode step's queries select few rows, so each tile of keys decodes its own.
    decoded = None
    if layout.format is not None and (selected := batch * queries * k) >= _MIN_REUSE * cache[-1]:
        decoded = _decoded_cache(plans, call.keys, cache, selected)
    own_rows = head_dim if layout.format is not None and decoded is None else 0
    row_bytes = plans.groups * max(k, plans.keys) * (8 + (plans.slots + own_rows) * plans.operand.itemsize)
    if batch * queries * row_bytes <= runtime.SCRATCH_BYTES:
        _attend(plans, call, cache, decoded, out, lse, max_logits)
        return
    for rows in row_blocks(out, aligned_rows(runtime.SCRATCH_BYTES // row_bytes)):
        part, largest = call.part(*rows), None if max_logits is None else max_logits[rows]
        # Without `requests`, a part's table begins at its first batch row.
        mine = decoded[rows[0]] if decoded is not None and call.keys.requests is None else decoded
        _attend(plans, part, runtime.cache_arguments(part.keys)[1], mine, out[rows], lse[rows], largest)


def _decoded_cache(plans: _Plans, keys: Keys, cache: Arguments, selected: int) -> Tensor | None:
    """Every request's rows as floats, if those are far fewer than the rows selected, and fit."""
    assert keys.table is not None
    requests, length = len(keys.table), keys.length
    size = requests * length * keys.head_dim * plans.operand.itemsize
    if selected < _MIN_REUSE * requests * length or size > 2 * runtime.SCRATCH_BYTES:
        return None
    decoded = keys.pages.new_empty(requests, length, keys.head_dim, dtype=plans.operand)
    plans.decode_cache.launch(requests * math.ceil(length / _DECODED_TOGETHER), decoded, *cache[1:], decoded)
    return decoded


def _attend(
    plans: _Plans,
    call: Attention,
    cache: Arguments,
    decoded: Tensor | None,
    out: Tensor,
    lse: Tensor,
    max_logits: Tensor | None,
) -> None:
    q, keys, indices, scale, sink, v = call
    (batch, queries, _, head_dim), k, strides = q.shape, indices.shape[-1], indices.stride()
    lists, tiles, is_decoded = batch * queries * plans.groups, math.ceil(k / plans.keys), int(decoded is not None)
    entries = lists * tiles * plans.keys
    places = lse.new_empty(entries, dtype=torch.int64)
    weights = lse.new_empty(entries * plans.slots, dtype=plans.operand)
    sums = lse.new_empty(lists * tiles * 2 * plans.slots)
    if keys.format is None:
        values = cache[1] if v is None else runtime.pages_argument(v)[1]
    else:
        decoded = weights.new_empty(entries * head_dim) if decoded is None else decoded
        values = decoded, 0, head_dim, 0, 1

    listing = (indices, strides[-1]), strides[0], strides[1], strides[2] if len(strides) == 4 else 0
    between = places, weights, sums
    plans.weigh.launch(
        lists * tiles, out, strided(q), *listing, *cache, decoded, is_decoded, *between, queries, k, scale
    )
    plan, programs = plans.combine if 4 * lists * plans.combine.programs >= plans.enough_programs else plans.combine_few
    plan.launch(lists * programs, out, values, *between, strided(sink), out, lse, max_logits, tiles)


@functools.cache
def _plans(
    architecture: str, tiles: Tiles, layout: KeyLayout, operand: torch.dtype, all_heads: int, head_dim: int, v_dim: int
) -> _Plans:
    group_heads = all_heads // layout.groups
    logits, values, few_values = tiles.logits, tiles.values, tiles.few_values
    if operand == torch.float32:
        logits, values, few_values = tiles.fp32, tiles.fp32._replace(keys=tiles.fp32.keys // 2), None
    block_heads = min(logits.heads, power_of_two(group_heads, minimum=8))
    slots = math.ceil(group_heads / block_heads) * block_heads
    shared: dict[str, Any] = {"HEADS": group_heads, "SLOTS": slots, "GROUPS": layout.groups, "KEYS": logits.keys}
    rows: dict[str, Any] = {
        "HEAD_DIM": head_dim,
        "FORMAT": layout.format,
        "PAGE": layout.page,
        "SCALE_BYTES": layout.scale_bytes,
        "HAS_FP8": tiles.has_fp8,
    }

    def combining(tile: Tile) -> _Combining:
        heads = min(tile.heads, block_heads)
        # What fewer heads leave of the registers goes to more columns, for which the weights are read only once.
        width = min(tile.columns * min(2, tile.heads // heads), _MAX_COLUMNS, power_of_two(v_dim, minimum=64))
        plan = Plan(
            attention_kernels.combine,
            architecture,
            warps=_warps(tile, rows=width),
            stages=tile.stages,
            fuse=False,
            V_DIM=v_dim,
            STEP=min(values.keys, logits.keys),
            BLOCK_HEADS=heads,
            WIDTH=width,
            STAGES=tile.stages,
            **shared,
        )
        return _Combining(plan, math.ceil(group_heads / heads) * math.ceil(v_dim / width))

    own: dict[str, Any] = {
        "fuse": False,
        "BLOCK_HEADS": block_heads,
        "WIDTH": min(logits.columns, power_of_two(head_dim)),
    }
    warps = _warps(logits, rows=logits.keys)
    return _Plans(
        decode_cache=Plan(attention_kernels.decode_cache, architecture, warps=4, KEYS=_DECODED_TOGETHER, **rows),
        weigh=Plan(attention_kernels.weigh, architecture, warps=warps, stages=logits.stages, **shared, **rows, **own),
        combine=combining(values),
        combine_few=combining(few_values or values),
        operand=operand,
        groups=layout.groups,
        keys=logits.keys,
        slots=slots,
        enough_programs=tiles.programs,
    )


def _warps(tile: Tile, rows: int) -> int:
    """A matrix instruction takes 16 rows for each warp, and warps without rows of their own would repeat others'."""
    return min(tile.warps, max(4, rows // 16))
