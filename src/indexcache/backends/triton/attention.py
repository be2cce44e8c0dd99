"""Sparse attention. A program attends to one segment of a row's indices, and `merge` joins the segments in order.

Prefill and decode are cut in the same way, so a row's bits do not depend on its batch. Keys and value columns lie
along the rows of both products, which is the axis that Triton spreads over warps. A row is read in two parts, since
a tile's width is a power of two. A program's heads belong to one group of keys.
"""

import triton
import triton.language as tl

from indexcache.backends.triton.keys import (
    data_of,
    load_columns,
    load_latent,
    load_rotary,
    locate,
    per_query,
    scales_of,
)
from indexcache.backends.triton.numbers import INF, convert, dot

SEGMENT = tl.constexpr(512)
_LOWEST = tl.constexpr(-3.4e38)  # starting from a finite maximum keeps an empty tile from becoming NaN


@triton.jit(
    do_not_specialize=["batch_stride", "query_stride", "group_stride", "table_stride", "length", "queries", "k"]
)
def attend(
    q,  # address and four strides
    indices,  # address and column stride
    batch_stride,  # these three are of the indices
    query_stride,
    group_stride,
    requests,
    pages,
    table,
    table_stride,
    length,
    v,  # None, or as `pages`
    sink,
    out,  # [rows, segments, HEADS, V_DIM]
    lse,  # [rows, segments, HEADS]
    queries,
    k,
    scale,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    FORMAT: tl.constexpr,
    PAGE: tl.constexpr,
    SCALE_BYTES: tl.constexpr,
    OPERAND: tl.constexpr,
    HAS_FP8: tl.constexpr,
    ALIGNED: tl.constexpr,  # whether every page starts on a multiple of four bytes
    KEYS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLIT: tl.constexpr,  # the column at which the second part starts
    TAIL: tl.constexpr,  # its width, or 0
    V_WIDTH: tl.constexpr,  # the columns of `v` that one program takes; WIDTH without `v`
):
    group_heads: tl.constexpr = HEADS // GROUPS
    head_blocks: tl.constexpr = (group_heads + BLOCK_HEADS - 1) // BLOCK_HEADS
    value_blocks: tl.constexpr = 1 if v is None else (V_DIM + V_WIDTH - 1) // V_WIDTH
    has_tail_values: tl.constexpr = v is None and V_DIM > SPLIT

    program = tl.program_id(0).to(tl.int64)
    first_value, program = program % value_blocks * V_WIDTH, program // value_blocks
    members, program = program % head_blocks * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS), program // head_blocks
    group, part = program % GROUPS, program // GROUPS
    row, first = part // tl.cdiv(k, SEGMENT), (part % tl.cdiv(k, SEGMENT) * SEGMENT).to(tl.int32)
    batch, query = row // queries, row % queries
    heads, is_head = group * group_heads + members, members < group_heads

    request = per_query(requests, batch, query, True, batch)
    chosen = indices[0] + batch * batch_stride + query * query_stride + group * group_stride
    places = first + tl.arange(0, SEGMENT)
    stop = tl.max(tl.where(tl.load(chosen + places.to(tl.int64) * indices[1], places < k, -1) >= 0, places + 1, 0))

    q_rows = q[0] + batch * q[1] + query * q[2] + heads * q[3]
    q_main = tl.trans(convert(load_columns(q_rows, is_head, q[4], 0, WIDTH, SPLIT), OPERAND))
    if TAIL > 0:
        q_tail = tl.trans(convert(load_columns(q_rows, is_head, q[4], SPLIT, TAIL, HEAD_DIM), OPERAND))
    max_logit, total = tl.full([BLOCK_HEADS], _LOWEST, tl.float32), tl.zeros([BLOCK_HEADS], tl.float32)
    values = tl.zeros([V_WIDTH, BLOCK_HEADS], tl.float32)
    tail_values = tl.zeros([TAIL if has_tail_values else 1, BLOCK_HEADS], tl.float32)

    for start in range(first, stop, KEYS):
        slots = start + tl.arange(0, KEYS)
        positions = tl.load(chosen + slots.to(tl.int64) * indices[1], slots < stop, -1)
        page, token, exists = locate(pages, table, table_stride, length, request, positions, PAGE)
        data = data_of(pages, page, token) + group * pages[3]
        if FORMAT is None:
            main = convert(load_columns(data, exists, pages[4], 0, WIDTH, SPLIT), OPERAND)
        else:
            scales = scales_of(pages, page, token, PAGE, SCALE_BYTES)
            main = convert(load_latent(data, scales, exists, FORMAT, HAS_FP8, ALIGNED), OPERAND)
        logits = dot(main, q_main, tl.zeros([KEYS, BLOCK_HEADS], tl.float32))
        if TAIL > 0:
            if FORMAT is None:
                tail = convert(load_columns(data, exists, pages[4], SPLIT, TAIL, HEAD_DIM), OPERAND)
            else:
                tail = convert(load_rotary(data, exists, FORMAT, ALIGNED), OPERAND)
            logits = dot(tail, q_tail, logits)
        logits = tl.where(exists[:, None], logits * scale, -INF)

        new_max = tl.maximum(max_logit, tl.max(logits, 0))
        weights, fade = tl.exp(logits - new_max), tl.exp(max_logit - new_max)
        max_logit, total = new_max, total * fade + tl.sum(weights, 0)
        if v is None:
            value_rows = main
        else:
            value_data = data_of(v, page, token) + group * v[3]
            value_rows = convert(load_columns(value_data, exists, v[4], first_value, V_WIDTH, V_DIM), OPERAND)
        values = dot(tl.trans(value_rows), convert(weights, OPERAND), values * fade)
        if has_tail_values:
            tail_values = dot(tl.trans(tail), convert(weights, OPERAND), tail_values * fade)

    _store_lse(lse + part * HEADS + heads, max_logit, total, tl.where(first_value == 0, is_head, False))
    factor = _reciprocal(max_logit, total, sink, heads, is_head)
    rows = out + (part * HEADS + heads) * V_DIM
    _store(rows, values * factor, is_head, first_value, SPLIT if has_tail_values else V_DIM)
    if has_tail_values:
        _store(rows, tail_values * factor, is_head, SPLIT, V_DIM)


@triton.jit(do_not_specialize=["segments"])
def merge(
    parts,
    part_lse,
    sink,
    out,
    lse,
    segments,
    HEADS: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    blocks: tl.constexpr = (HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    row = tl.program_id(0).to(tl.int64) // blocks
    heads = tl.program_id(0) % blocks * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    max_logit, total = tl.full([BLOCK_HEADS], _LOWEST, tl.float32), tl.zeros([BLOCK_HEADS], tl.float32)
    values = tl.zeros([WIDTH, BLOCK_HEADS], tl.float32)
    for segment in range(segments):
        places = (row * segments + segment) * HEADS + heads
        log_total = tl.load(part_lse + places, heads < HEADS, 0)
        part = convert(load_columns(parts + places * V_DIM, heads < HEADS, 1, 0, WIDTH, V_DIM), tl.float32)
        new_max = tl.maximum(max_logit, log_total)
        weight, fade = tl.exp(log_total - new_max), tl.exp(max_logit - new_max)
        max_logit, total, values = new_max, total * fade + weight, values * fade + tl.trans(part) * weight
    _store_lse(lse + row * HEADS + heads, max_logit, total, heads < HEADS)
    factor = _reciprocal(max_logit, total, sink, heads, heads < HEADS)
    _store(out + (row * HEADS + heads) * V_DIM, values * factor, heads < HEADS, 0, V_DIM)


@triton.jit
def _store_lse(addresses, max_logit, total, valid):
    tl.store(addresses, tl.where(total == 0, -INF, max_logit + tl.log(total)), valid)


@triton.jit
def _reciprocal(max_logit, total, sink, heads, valid):
    """Of the softmax's denominator."""
    denominator = total
    if sink is not None:
        denominator += tl.exp(convert(tl.load(sink[0] + heads * sink[1], valid, 0), tl.float32) - max_logit)
    return tl.where(total == 0, 0.0, 1.0 / denominator)


@triton.jit
def _store(rows, values, valid, first, end):
    columns = first + tl.arange(0, values.shape[0])[:, None]
    tl.store(rows + columns, convert(values, rows.dtype.element_ty), valid & (columns < end))
