# mypy: ignore-errors
"""Sparse attention, as two plain matrix products in two launches.

`weigh` multiplies a tile of a query's keys by all of its heads, and stores their softmax weights relative to the
tile's largest logit. `combine` multiplies the weights by some columns of the values, and scales each tile's part to
the query's largest logit. In one kernel, the sums of 512 columns would leave registers for only a few heads, and
Triton lays chained products out so that its warps repeat each other's work.

Heads lie along the columns of both products, of which a matrix instruction needs only eight. Prefill and decode are
cut into the same tiles, so a row's bits do not depend on its batch. A `list` is one query's indices for one group.
Fusion must be off: a logit that is rounded in its maximum but not in its weight could overflow that weight.
"""

import triton
import triton.language as tl

from indexcache.backends.triton.conversions import INF, LOWEST, convert, dot
from indexcache.backends.triton.key_loads import data_of, decode_rows, load_columns, locate, per_query, scales_of

_STRIDES = ["batch_stride", "query_stride", "group_stride", "table_stride"]


@triton.jit(do_not_specialize=["table_stride", "length"])
def decode_cache(
    pages,
    table,
    table_stride,
    length,
    decoded,  # [requests, length, HEAD_DIM]
    HEAD_DIM: tl.constexpr,
    FORMAT: tl.constexpr,
    PAGE: tl.constexpr,
    SCALE_BYTES: tl.constexpr,
    HAS_FP8: tl.constexpr,
    KEYS: tl.constexpr,
):
    """Decodes every row of every request, for a prefill that selects each of them many times."""
    tiles = tl.cdiv(length, KEYS)
    request, positions = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * KEYS + tl.arange(0, KEYS)
    page, token, exists = locate(table, table_stride, length, request, positions, PAGE)
    data, scales = data_of(pages, page, token), scales_of(pages, table, page, token, PAGE, SCALE_BYTES)
    decode_rows(data, scales, exists, decoded + (request * length + positions) * HEAD_DIM, FORMAT, HAS_FP8)


@triton.jit(do_not_specialize=[*_STRIDES, "length", "is_decoded", "queries", "k"])
def weigh(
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
    decoded,  # with a FORMAT: what `decode_cache` wrote, or else room for [lists, tiles, KEYS, HEAD_DIM]
    is_decoded,
    places,  # [lists, tiles, KEYS]: where each key's value lies, as page << 32 | token, or -1
    weights,  # [lists, tiles, KEYS, SLOTS]
    sums,  # [lists, tiles, 2, SLOTS]: the largest logit, and the sum of the weights
    queries,
    k,
    scale,
    HEADS: tl.constexpr,  # of a group
    SLOTS: tl.constexpr,  # those, rounded up to whole blocks
    GROUPS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    FORMAT: tl.constexpr,
    PAGE: tl.constexpr,
    SCALE_BYTES: tl.constexpr,
    HAS_FP8: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    operand: tl.constexpr = weights.dtype.element_ty
    tile, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(k, KEYS)
    row, group = tile // tiles // GROUPS, tile // tiles % GROUPS
    batch, query = row // queries, row % queries
    entries, mine = tile % tiles * KEYS + tl.arange(0, KEYS), tile * KEYS + tl.arange(0, KEYS)

    listed = indices[0] + batch * batch_stride + query * query_stride + group * group_stride
    positions = tl.load(listed + entries * indices[1], entries < k, -1)
    request = per_query(requests, batch, query, True, batch)
    page, token, exists = locate(table, table_stride, length, request, positions, PAGE)
    if FORMAT is None:
        data, stride = data_of(pages, page, token) + group * pages[3], pages[4]
        tl.store(places + mine, tl.where(exists, page << 32 | token, -1))
    else:
        number = tl.where(is_decoded != 0, request * length + positions, mine)
        data, stride = decoded + number * HEAD_DIM, 1
        tl.store(places + mine, tl.where(exists, number, -1))
        if is_decoded == 0:
            scales = scales_of(pages, table, page, token, PAGE, SCALE_BYTES)
            decode_rows(data_of(pages, page, token), scales, exists, data, FORMAT, HAS_FP8)
        tl.debug_barrier()  # other threads of this program read the rows
    columns = tl.max(exists.to(tl.int32)) * HEAD_DIM  # a short context leaves most tiles empty

    for first in range(0, SLOTS, BLOCK_HEADS):
        heads = first + tl.arange(0, BLOCK_HEADS)
        q_rows = q[0] + batch * q[1] + query * q[2] + (group * HEADS + heads) * q[3]
        logits = tl.zeros([KEYS, BLOCK_HEADS], tl.float32)
        for at in range(0, columns, WIDTH):
            keys = convert(load_columns(data, exists, stride, at, WIDTH, HEAD_DIM), operand)
            part = convert(load_columns(q_rows, heads < HEADS, q[4], at, WIDTH, HEAD_DIM), operand)
            logits = dot(keys, tl.trans(part), logits)
        logits = tl.where(exists[:, None], logits * scale, -INF)

        max_logit = tl.maximum(tl.max(logits, 0), LOWEST)
        relative = tl.exp(logits - max_logit)
        tl.store(weights + mine[:, None] * SLOTS + heads, convert(relative, operand))
        tl.store(sums + 2 * tile * SLOTS + heads, max_logit)
        tl.store(sums + (2 * tile + 1) * SLOTS + heads, tl.sum(relative, 0))


@triton.jit(do_not_specialize=["tiles"])
def combine(
    v,  # as `pages`
    places,
    weights,
    sums,
    sink,
    out,  # [lists, HEADS, V_DIM]
    lse,  # [lists, HEADS]
    max_logits,  # None, or as `lse`
    tiles,
    HEADS: tl.constexpr,
    SLOTS: tl.constexpr,
    GROUPS: tl.constexpr,
    V_DIM: tl.constexpr,
    KEYS: tl.constexpr,  # in a tile of `weigh`
    STEP: tl.constexpr,  # the keys in one product
    BLOCK_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
):
    """It adds nothing across threads, so its bits do not depend on BLOCK_HEADS or WIDTH."""
    blocks: tl.constexpr = (V_DIM + WIDTH - 1) // WIDTH
    head_blocks: tl.constexpr = (HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    first, program = tl.program_id(0) % blocks * WIDTH, tl.program_id(0) // blocks
    heads = program % head_blocks * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    which = (program // head_blocks).to(tl.int64)
    group, first_tile = which % GROUPS, which * tiles
    places, weights = places + first_tile * KEYS, weights + first_tile * (KEYS * SLOTS) + heads
    sums = sums + first_tile * (2 * SLOTS) + heads
    max_logit, columns = _largest_logit(sums, tiles, SLOTS), first + tl.arange(0, WIDTH)[:, None]

    total, values = tl.zeros([BLOCK_HEADS], tl.float32), tl.zeros([WIDTH, BLOCK_HEADS], tl.float32)
    for start in tl.range(0, _past_last_key(places, tiles * KEYS), STEP, num_stages=STAGES):
        entries = start + tl.arange(0, STEP)
        place = tl.load(places + entries)
        data = data_of(v, place >> 32, place & 0xFFFFFFFF) + group * v[3]
        # They are loaded already transposed. Through `tl.trans`, Ampere would prefetch them into registers.
        rows = tl.load(data + columns.to(tl.int64) * v[4], (place >= 0) & (columns < V_DIM), 0)
        relative = tl.load(weights + entries[:, None].to(tl.int64) * SLOTS)
        part = dot(convert(rows, relative.dtype), relative, tl.zeros([WIDTH, BLOCK_HEADS], tl.float32))

        of_tile = sums + start // KEYS * (2 * SLOTS)
        fade = tl.exp(tl.load(of_tile) - max_logit)
        values = tl.fma(part, tl.broadcast_to(fade[None, :], part.shape), values)
        total = tl.fma(tl.load(of_tile + SLOTS, start % KEYS == 0, 0), fade, total)

    denominator, is_head = total, heads < HEADS
    if sink is not None:
        sinks = tl.load(sink[0] + (group * HEADS + heads) * sink[1], is_head, 0)
        denominator += tl.exp(convert(sinks, tl.float32) - max_logit)
    values *= tl.where(total == 0, 0.0, 1.0 / denominator)
    results = which * HEADS + heads
    tl.store(out + results * V_DIM + columns, convert(values, out.dtype.element_ty), is_head & (columns < V_DIM))
    if first == 0:
        tl.store(lse + results, tl.where(total == 0, -INF, max_logit + tl.log(total)), is_head)
        if max_logits is not None:
            tl.store(max_logits + results, tl.where(total == 0, -INF, max_logit), is_head)


@triton.jit
def _largest_logit(sums, tiles, SLOTS: tl.constexpr):
    largest = tl.full([16, sums.shape[0]], LOWEST, tl.float32)
    for start in range(0, tiles, 16):
        numbers = start + tl.arange(0, 16)[:, None]
        largest = tl.maximum(largest, tl.load(sums + numbers * (2 * SLOTS), numbers < tiles, LOWEST))
    return tl.max(largest, 0)


@triton.jit
def _past_last_key(places, count):
    ends = tl.zeros([2048], tl.int32)
    for start in range(0, count, 2048):
        entries = start + tl.arange(0, 2048)
        ends = tl.where(tl.load(places + entries, entries < count, -1) >= 0, entries + 1, ends)
    return tl.max(ends)
