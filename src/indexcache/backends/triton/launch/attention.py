"""Launching sparse attention."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from indexcache.backends.blocks import aligned_rows
from indexcache.backends.interface import Attention
from indexcache.backends.tiles import row_blocks
from indexcache.backends.triton import attention, runtime
from indexcache.backends.triton.candidates import Tile
from indexcache.backends.triton.runtime import Plan, power_of_two, strided
from indexcache.backends.triton.tiles import Tiles, tiles_for
from indexcache.cache.keys import Keys

_DECODED_TOGETHER = 64
_MAX_COLUMNS = 256


class _Sizes(NamedTuple):
    """All that the kernels are compiled for."""

    heads: int  # of a group
    groups: int
    head_dim: int
    v_dim: int
    operand: torch.dtype
    format: str | None
    scale_bytes: int
    page: int


class _Combining(NamedTuple):
    plan: Plan
    programs: int  # for each list of indices


class _Plans(NamedTuple):
    decode_cache: Plan
    weigh: Plan
    combine: _Combining
    combine_few: _Combining
    keys: int  # in a tile
    slots: int  # a group's heads, rounded up to whole blocks
    enough_programs: int


def sparse_attention(
    architecture: str, call: Attention, out: Tensor, lse: Tensor, max_logits: Tensor | None = None
) -> None:
    keys, k, groups, operand = call.keys, call.indices.shape[-1], call.keys.groups, call.operand
    (batch, queries, heads, head_dim), layout = call.q.shape, (keys.format, keys.scale_bytes, runtime.fixed_page(keys))
    sizes = _Sizes(heads // groups, groups, head_dim, out.shape[-1], operand, *layout)
    plans = _plans(architecture, tiles_for(architecture), sizes)

    decoded = None if keys.format is None else _decoded_cache(plans, sizes, keys, batch * queries * k)
    own_rows = head_dim if keys.format is not None and decoded is None else 0
    row_bytes = groups * max(k, plans.keys) * (8 + (plans.slots + own_rows) * operand.itemsize)
    if batch * queries * row_bytes <= runtime.SCRATCH_BYTES:
        _attend(plans, sizes, call, decoded, out, lse, max_logits)
        return
    for rows in row_blocks(out, aligned_rows(runtime.SCRATCH_BYTES // row_bytes)):
        # Without `requests`, a part's table begins at its first batch row.
        mine = decoded[rows[0]] if decoded is not None and keys.requests is None else decoded
        largest = None if max_logits is None else max_logits[rows]
        _attend(plans, sizes, call.part(*rows), mine, out[rows], lse[rows], largest)


def _decoded_cache(plans: _Plans, sizes: _Sizes, keys: Keys, selected: int) -> Tensor | None:
    """Every request's rows as floats, if those are far fewer than the rows selected, and fit."""
    assert keys.table is not None
    requests, length = keys.table.shape[0], keys.length
    size = requests * length * sizes.head_dim * sizes.operand.itemsize
    if 16 * requests * length > selected or size > 2 * runtime.SCRATCH_BYTES:
        return None
    decoded = keys.pages.new_empty(requests, length, sizes.head_dim, dtype=sizes.operand)
    programs = requests * math.ceil(length / _DECODED_TOGETHER)
    plans.decode_cache.launch(programs, decoded, *runtime.cache_arguments(keys)[1:], decoded)
    return decoded


def _attend(
    plans: _Plans,
    sizes: _Sizes,
    call: Attention,
    decoded: Tensor | None,
    out: Tensor,
    lse: Tensor,
    max_logits: Tensor | None,
) -> None:
    indices, is_decoded = call.indices, int(decoded is not None)
    (batch, queries, *_, k), strides = indices.shape, indices.stride()
    lists, tiles = batch * queries * sizes.groups, math.ceil(k / plans.keys)
    entries = lists * tiles * plans.keys
    places = lse.new_empty(entries, dtype=torch.int64)
    weights = lse.new_empty(entries * plans.slots, dtype=sizes.operand)
    sums = lse.new_empty(lists * tiles * 2 * plans.slots)
    if sizes.format is not None and decoded is None:
        decoded = weights.new_empty(entries * sizes.head_dim)

    listing = (indices, strides[-1]), strides[0], strides[1], strides[2] if len(strides) == 4 else 0
    inputs = strided(call.q), *listing, *runtime.cache_arguments(call.keys), decoded, is_decoded
    plans.weigh.launch(lists * tiles, out, *inputs, places, weights, sums, queries, k, call.scale)

    values = runtime.pages_argument(call.values) if decoded is None else (decoded, 0, sizes.head_dim, 0, 1)
    plan, programs = plans.combine if 4 * lists * plans.combine.programs >= plans.enough_programs else plans.combine_few
    plan.launch(lists * programs, out, values, places, weights, sums, strided(call.sink), out, lse, max_logits, tiles)


@functools.cache
def _plans(architecture: str, tiles: Tiles, sizes: _Sizes) -> _Plans:
    logits, values, few_values = tiles.logits, tiles.values, tiles.few_values
    if sizes.operand == torch.float32:
        logits, values, few_values = tiles.fp32, tiles.fp32._replace(keys=tiles.fp32.keys // 2), None
    block_heads = min(logits.heads, power_of_two(sizes.heads, minimum=8))
    slots = math.ceil(sizes.heads / block_heads) * block_heads
    shared: dict[str, Any] = {"HEADS": sizes.heads, "SLOTS": slots, "GROUPS": sizes.groups, "KEYS": logits.keys}
    layout: dict[str, Any] = {
        "HEAD_DIM": sizes.head_dim,
        "FORMAT": sizes.format,
        "PAGE": sizes.page,
        "SCALE_BYTES": sizes.scale_bytes,
        "HAS_FP8": tiles.has_fp8,
    }

    def combining(tile: Tile) -> _Combining:
        heads = min(tile.heads, block_heads)
        # What fewer heads leave of the registers goes to more columns, for which the weights are read only once.
        width = min(tile.columns * min(2, tile.heads // heads), _MAX_COLUMNS, power_of_two(sizes.v_dim, minimum=64))
        own: dict[str, Any] = {
            "V_DIM": sizes.v_dim,
            "STEP": min(values.keys, logits.keys),
            "BLOCK_HEADS": heads,
            "WIDTH": width,
        }
        warps = _warps(tile, rows=width)
        plan = Plan(attention.combine, architecture, warps=warps, stages=tile.stages, **shared, **own)
        return _Combining(plan, math.ceil(sizes.heads / heads) * math.ceil(sizes.v_dim / width))

    own: dict[str, Any] = {"BLOCK_HEADS": block_heads, "WIDTH": min(logits.columns, power_of_two(sizes.head_dim))}
    warps = _warps(logits, rows=logits.keys)
    return _Plans(
        decode_cache=Plan(attention.decode_cache, architecture, warps=4, KEYS=_DECODED_TOGETHER, **layout),
        weigh=Plan(attention.weigh, architecture, warps=warps, stages=logits.stages, **shared, **layout, **own),
        combine=combining(values),
        combine_few=combining(few_values or values),
        keys=logits.keys,
        slots=slots,
        enough_programs=tiles.programs,
    )


def _warps(tile: Tile, rows: int) -> int:
    """A matrix instruction takes 16 rows for each warp, and warps without rows of their own would repeat others'."""
    return min(tile.warps, max(4, rows // 16))
