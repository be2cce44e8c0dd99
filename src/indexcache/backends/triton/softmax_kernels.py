# mypy: ignore-errors
"""Each head's largest logit and its sum of exponentials, from which `score_groups` makes pooled scores.

Tiles begin at a row's first key, so left padding changes no bit, and a tile past its last key adds exactly nothing.
The logits must have the bits that they have in `score_groups`. So the product has the same shape, and fusion is off.
"""

import triton
import triton.language as tl

from indexcache.backends.triton.conversions import INF, LOWEST, convert, dot, is_finite
from indexcache.backends.triton.key_loads import data_of, load_columns, locate, per_query


@triton.jit(do_not_specialize=["table_stride", "length", "rows", "queries", "lanes"])
def sum_lanes(
    q,  # address and four strides
    scale,
    starts,
    ends,
    requests,
    pages,
    table,
    table_stride,
    length,
    sums,  # [rows, HEADS, lanes, 2]: the largest logit, and the sum relative to it
    rows,
    queries,
    lanes,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    OPERAND: tl.constexpr,
    KEYS: tl.constexpr,
    LINES: tl.constexpr,  # of a product: one group's heads, of consecutive queries
    WIDTH: tl.constexpr,
):
    group_heads: tl.constexpr = HEADS // GROUPS
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(tl.cast(rows, tl.int64) * group_heads, LINES)
    lines = program % blocks * LINES + tl.arange(0, LINES)
    group, lane = program // blocks % GROUPS, (program // blocks // GROUPS).to(tl.int32)
    row, heads = lines // group_heads, group * group_heads + lines % group_heads
    batch, query, valid = row // queries, row % queries, row < rows
    q_rows = q[0] + batch * q[1] + query * q[2] + heads * q[3]
    owners = per_query(requests, batch, query, valid, batch)
    firsts = tl.maximum(per_query(starts, batch, query, valid, 0), 0)
    lasts = tl.minimum(per_query(ends, batch, query, valid, length), length)

    largest, total = tl.full([LINES], LOWEST, tl.float32), tl.zeros([LINES], tl.float32)
    waiting = valid & (firsts < lasts)
    while tl.max(waiting.to(tl.int32)) > 0:  # lines share a product if they have the same request and first key
        is_leader = lines == tl.max(tl.where(waiting, lines, 0))
        request, first = tl.sum(tl.where(is_leader, owners, 0)), tl.sum(tl.where(is_leader, firsts, 0))
        together = waiting & (owners == request) & (firsts == first)
        counts = tl.where(together, lasts - first, 0).to(tl.int32)
        for tile in tl.range(lane, (tl.max(counts) - 1) // KEYS + 1, lanes, disable_licm=True):
            steps = tile * KEYS + tl.arange(0, KEYS)
            page, token, exists = locate(table, table_stride, length, request, first.to(tl.int32) + steps, PAGE)
            data, dots = data_of(pages, page, token) + group * pages[3], tl.zeros([LINES, KEYS], tl.float32)
            for at in range(0, HEAD_DIM, WIDTH):
                keys = convert(load_columns(data, exists, pages[4], at, WIDTH, HEAD_DIM), OPERAND)
                part = convert(load_columns(q_rows, valid, q[4], at, WIDTH, HEAD_DIM), OPERAND)
                dots = dot(part, tl.trans(keys), dots)
            logits = dots * scale
            logits = tl.where((steps < counts[:, None]) & exists & is_finite(logits), logits, -INF)
            raised = tl.maximum(largest, tl.max(logits, 1))
            total = total * tl.exp(largest - raised) + tl.sum(tl.exp(logits - raised[:, None]), 1)
            largest = raised
        waiting &= ~together

    mine = sums + 2 * ((row * HEADS + heads) * lanes + lane)
    tl.store(mine, largest, valid)
    tl.store(mine + 1, total, valid)


@triton.jit(do_not_specialize=["count", "lanes"])
def merge_lanes(sums, weights, bias, count, lanes, LANES: tl.constexpr, LINES: tl.constexpr):
    """Fills the `count` entries of `weights` and `bias`. The sum has LANES terms, however few lanes had keys."""
    lines, each = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES), tl.arange(0, LANES)
    parts, valid = sums + 2 * (lines[:, None] * lanes + each), (lines < count)[:, None] & (each < lanes)
    maxima = tl.load(parts, valid, LOWEST)
    largest = tl.max(maxima, 1)
    total = tl.sum(tl.load(parts + 1, valid, 0) * tl.exp(maxima - largest[:, None]), 1)
    tl.store(weights + lines, tl.math.div_rn(tl.full([LINES], 1, tl.float32), total), lines < count)
    tl.store(bias + lines, -largest, lines < count)
