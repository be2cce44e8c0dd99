"""Indexer scores.

With one group of keys, a program of `score` decodes a tile of them, keeps it, and streams queries past it. Each query
has a product of its own, with keys along the rows, so the sum over its heads stays almost wholly within a thread.

Several groups would not fit in registers, and have too few heads each to fill a product. So a program of
`score_groups` goes through the groups, and each product holds one group's heads of several queries. Heads lie along
the rows there, where a thread needs the weights of only a few, and they are summed across threads once, at the end.

A program goes on to further tiles until its queries' keys end, so a decode step's cost does not depend on the width of
its block table.

A tile's shape depends only on the model's sizes, and every query in it is summed in the same way. So a score has the
same bits in prefill, in decode and among candidates, where a program takes one query and gathers its keys.
"""

import triton
import triton.language as tl

from indexcache.backends.triton.conversions import INF, convert, dot, is_finite, round_to_integer
from indexcache.backends.triton.key_loads import (
    data_of,
    index_key_factors,
    load_columns,
    load_index_keys,
    locate,
    per_query,
    scales_of,
)
from indexcache.cache import int8

MAX_QUERIES = tl.constexpr(64)  # for one program of `score`
_MIN_KEY_SCALE = tl.constexpr(int8.MIN_KEY_SCALE)
_VARYING = ["list_batch", "list_query", "table_stride", "length", "queries", "columns", "block_queries", "lanes"]


@triton.jit(do_not_specialize=_VARYING)
def score(
    q,  # address and four strides
    weights,  # address and three strides
    bias,  # None, or as the weights; in the int8 mode, its steps
    query_scales,  # [rows] in the int8 mode, whose queries and weights are integers
    offsets,  # [rows] in the int8 mode with a bias
    starts,
    ends,
    candidates,  # None, or address and column stride
    list_batch,  # their other strides
    list_query,
    requests,
    pages,
    table,
    table_stride,
    length,
    out,  # [rows, columns]
    arrivals,  # None, or [rows]
    queries,
    columns,
    block_queries,
    lanes,  # the programs that share a block's tiles
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    FORMAT: tl.constexpr,
    PAGE: tl.constexpr,
    SCALE_BYTES: tl.constexpr,
    OPERAND: tl.constexpr,
    SHIFT: tl.constexpr,
    MAX_DOT: tl.constexpr,
    HAS_FP8: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Writes at least the scores that the queries see, and that of every candidate."""
    doubles: tl.constexpr = bias is None and FORMAT == "fp8"
    widens: tl.constexpr = FORMAT is not None and OPERAND.primitive_bitwidth == 16
    lane, block, blocks = tl.program_id(0) % lanes, tl.program_id(0) // lanes, tl.cdiv(queries, block_queries)
    batch, first = (block // blocks).to(tl.int64), block % blocks * block_queries
    members = first + tl.arange(0, MAX_QUERIES)
    is_member = members < tl.minimum(first + block_queries, queries)
    owners = per_query(requests, batch, members.to(tl.int64), is_member, batch)
    firsts, lasts = _columns_to_score(candidates, starts, ends, batch, members, is_member, columns)
    _clear(arrivals, batch * queries + members, is_member, lane)

    for tile in range(tl.min(firsts) // KEYS + lane, (tl.max(lasts) - 1) // KEYS + 1, lanes):
        places = tile * KEYS + tl.arange(0, KEYS)
        begin, end = _queries_to_score(members, firsts, lasts, tile * KEYS, KEYS)
        positions = _positions(candidates, list_batch, list_query, starts, ends, length, batch, first, places, columns)
        while begin < end:
            request, stop = _next_run(owners, members, begin, end)
            page, token, exists = locate(table, table_stride, length, request, positions, PAGE)
            data, scales = data_of(pages, page, token), scales_of(pages, table, page, token, PAGE, SCALE_BYTES)
            before, after = index_key_factors(data, scales, exists, pages[4], FORMAT, OPERAND, HEAD_DIM, WIDTH)
            # The test always holds. It hides that the keys were bytes, for which Triton would choose a layout that
            # makes it read the queries without matrix loads, and then shuffle them.
            keys = tl.zeros([KEYS, WIDTH], OPERAND)
            if not widens or begin < stop:
                keys = load_index_keys(
                    data, scales, exists, pages[4], before, 0, FORMAT, OPERAND, HEAD_DIM, WIDTH, HAS_FP8
                )
            after = tl.where(exists, after, float("nan"))

            for member in tl.range(begin, stop, num_stages=STAGES):  # said here, it prefetches the weights too
                query = tl.cast(member, tl.int64)
                total = tl.zeros([KEYS], tl.int32 if tl.int8 == OPERAND else tl.float32)
                for head in range(0, HEADS, BLOCK_HEADS):
                    heads = (head + tl.arange(0, BLOCK_HEADS)).to(tl.int64)
                    rows = q[0] + batch * q[1] + query * q[2] + heads * q[3]
                    part = convert(load_columns(rows, heads < HEADS, q[4], 0, WIDTH, HEAD_DIM), OPERAND)
                    dots = dot(keys, tl.trans(part), tl.zeros([KEYS, BLOCK_HEADS], total.dtype))
                    if HEAD_DIM > WIDTH:
                        for at in range(WIDTH, HEAD_DIM, WIDTH):
                            more = load_index_keys(
                                data, scales, exists, pages[4], before, at, FORMAT, OPERAND, HEAD_DIM, WIDTH, HAS_FP8
                            )
                            part = convert(load_columns(rows, heads < HEADS, q[4], at, WIDTH, HEAD_DIM), OPERAND)
                            dots = dot(more, tl.trans(part), dots)
                    entries = batch, query, heads, heads < HEADS
                    total += tl.sum(_terms(dots, after[:, None], weights, bias, entries, SHIFT, MAX_DOT, doubles), 1)

                row = batch * queries + query
                scores = total.to(tl.float32)
                if tl.int8 == OPERAND:
                    scores = scores * tl.load(query_scales + row) * after
                elif bias is None:
                    scores = (0.5 * scores if doubles else scores) * after
                if offsets is not None:
                    scores += tl.load(offsets + row)
                is_wanted = places < columns
                if candidates is None:
                    is_wanted &= _is_seen(starts, ends, length, batch, query, True, places)
                tl.store(out + row * columns + places, tl.where(is_finite(scores), scores, -INF), is_wanted)
            begin = stop


@triton.jit(do_not_specialize=_VARYING)
def score_groups(
    q,
    weights,
    bias,
    query_scales,  # with POOLS, the one scale of every logit
    offsets,
    starts,
    ends,
    candidates,
    list_batch,
    list_query,
    requests,
    pages,
    table,
    table_stride,
    length,
    out,
    arrivals,
    queries,
    columns,
    block_queries,
    lanes,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    POOLS: tl.constexpr,  # exp takes the place of ReLU
    HEAD_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    OPERAND: tl.constexpr,
    SHIFT: tl.constexpr,
    MAX_DOT: tl.constexpr,
    KEYS: tl.constexpr,
    QUERIES: tl.constexpr,  # in a product, with BLOCK_HEADS rows each
    BLOCK_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """As `score`. Neighbouring programs take the same keys, so that those come from memory once."""
    group_heads: tl.constexpr = HEADS // GROUPS
    blocks = tl.cdiv(queries, block_queries)
    first, run = tl.program_id(0) % blocks * block_queries, tl.program_id(0) // blocks
    batch, lane = (run // lanes).to(tl.int64), run % lanes
    members = first + tl.arange(0, QUERIES)
    is_member = members < tl.minimum(first + block_queries, queries)
    owners = per_query(requests, batch, members.to(tl.int64), is_member, batch)
    firsts, lasts = _columns_to_score(candidates, starts, ends, batch, members, is_member, columns)
    _clear(arrivals, batch * queries + members, is_member, lane)

    # The query and the head of each row of a product.
    lines = tl.arange(0, QUERIES * BLOCK_HEADS)
    line_queries, line_heads = (first + lines // BLOCK_HEADS).to(tl.int64), lines % BLOCK_HEADS
    queries_down = members.to(tl.int64)[:, None]
    rows = batch * queries + queries_down

    for tile in tl.range(tl.min(firsts) // KEYS + lane, (tl.max(lasts) - 1) // KEYS + 1, lanes, disable_licm=True):
        places = tile * KEYS + tl.arange(0, KEYS)
        begin, end = _queries_to_score(members, firsts, lasts, tile * KEYS, KEYS)
        positions = _positions(candidates, list_batch, list_query, starts, ends, length, batch, first, places, columns)
        is_written = ((members >= begin) & (members < end))[:, None]

        results = tl.zeros([QUERIES, KEYS], tl.float32)
        while begin < end:
            request, stop = _next_run(owners, members, begin, end)
            page, token, exists = locate(table, table_stride, length, request, positions, PAGE)
            in_run = ((members >= begin) & (members < stop))[:, None]
            scores = tl.zeros([QUERIES, KEYS], tl.float32)
            terms = tl.zeros([QUERIES * BLOCK_HEADS, KEYS], tl.int32 if tl.int8 == OPERAND else tl.float32)

            for group in range(GROUPS):
                data = data_of(pages, page, token) + tl.cast(group, tl.int64) * pages[3]
                before, after = index_key_factors(data, None, exists, pages[4], None, OPERAND, HEAD_DIM, WIDTH)
                for head in range(0, group_heads, BLOCK_HEADS):
                    heads = (group * group_heads + head + line_heads).to(tl.int64)
                    valid = (line_queries >= begin) & (line_queries < stop) & (head + line_heads < group_heads)
                    q_rows = q[0] + batch * q[1] + line_queries * q[2] + heads * q[3]
                    dots = tl.zeros(terms.shape, terms.dtype)
                    for at in range(0, HEAD_DIM, WIDTH):
                        keys = load_index_keys(
                            data, None, exists, pages[4], before, at, None, OPERAND, HEAD_DIM, WIDTH, False
                        )
                        part = convert(load_columns(q_rows, valid, q[4], at, WIDTH, HEAD_DIM), OPERAND)
                        dots = dot(part, tl.trans(keys), dots)
                    entries = batch, line_queries[:, None], heads[:, None], valid[:, None]
                    if POOLS:
                        logits = dots * query_scales
                        shares = tl.exp(logits + _per_head(bias, entries)) * _per_head(weights, entries)
                        terms += tl.where(is_finite(logits), shares, -INF)
                    else:
                        terms += _terms(dots, after[None, :], weights, bias, entries, SHIFT, MAX_DOT, False)
                if tl.int8 == OPERAND:  # each group's keys have their own scale
                    totals = _sum_heads(terms, BLOCK_HEADS).to(tl.float32)
                    scores += totals * tl.load(query_scales + rows, in_run, 0) * after
                    terms = tl.zeros(terms.shape, terms.dtype)

            if tl.int8 != OPERAND:
                scores = _sum_heads(terms, BLOCK_HEADS)
            results = tl.where(in_run, tl.where(exists, scores, -INF), results)
            begin = stop

        # Inside the loop over requests, the addresses of this store would be hoisted, and spill.
        if offsets is not None:
            results += tl.load(offsets + rows, is_written, 0)
        keep = _is_seen(starts, ends, length, batch, queries_down, is_written, positions)
        results = tl.where(keep & is_finite(results), results, -INF)
        tl.store(out + rows * columns + places, results, is_written & (places < columns))


@triton.jit
def _columns_to_score(candidates, starts, ends, batch, members, is_member, columns):
    """Each query's first column and one past its last, or an empty range that widens no other."""
    firsts, lasts = tl.zeros(members.shape, tl.int64), tl.zeros(members.shape, tl.int64) + columns
    if candidates is None:
        firsts = tl.maximum(per_query(starts, batch, members.to(tl.int64), is_member, 0), firsts)
        lasts = tl.minimum(per_query(ends, batch, members.to(tl.int64), is_member, columns), lasts)
    sees_keys = is_member & (firsts < lasts)
    return tl.where(sees_keys, firsts, 0x7FFFFFFF).to(tl.int32), tl.where(sees_keys, lasts, 0).to(tl.int32)


@triton.jit
def _clear(arrivals, rows, is_member, lane):
    """Zeroes the counters of the top-k that follows, which spares it a launch."""
    if arrivals is not None:  # noqa: SIM102 (this test is made by the compiler, and the next by the device)
        if lane == 0:
            tl.store(arrivals + rows, 0, is_member)


@triton.jit
def _queries_to_score(members, firsts, lasts, first_column, KEYS: tl.constexpr):
    """The first of the queries that need a tile, and one past the last."""
    needs = (firsts - KEYS < first_column) & (lasts > first_column)
    return tl.min(tl.where(needs, members, 0x7FFFFFFF)), tl.max(tl.where(needs, members + 1, 0))


@triton.jit
def _positions(candidates, list_batch, list_query, starts, ends, length, batch, member, places, columns):
    """The keys whose scores go at `places`. A candidate that the query does not see is -1."""
    positions = places
    if candidates is not None:
        query = member.to(tl.int64)
        listed = candidates[0] + batch * list_batch + query * list_query
        positions = tl.load(listed + places.to(tl.int64) * candidates[1], places < columns, -1)
        positions = tl.where(_is_seen(starts, ends, length, batch, query, True, positions), positions, -1)
    return positions


@triton.jit
def _is_seen(starts, ends, length, batch, query, mask, positions):
    after_start = positions >= per_query(starts, batch, query, mask, 0)
    return after_start & (positions < per_query(ends, batch, query, mask, length))


@triton.jit
def _next_run(owners, members, begin, end):
    """The request of query `begin`, and the end of the run of queries that share it."""
    request = tl.sum(tl.where(members == begin, owners, 0))
    return request, tl.min(tl.where((members > begin) & (members < end) & (owners != request), members, end))


@triton.jit
def _terms(dots, key_scales, weights, bias, entries, SHIFT: tl.constexpr, MAX_DOT: tl.constexpr, DOUBLES: tl.constexpr):
    """Each weighted ReLU. Only floats with a bias take in their key's scale here; the others leave it to the sum."""
    weight = _per_head(weights, entries)
    if dots.dtype == tl.int32:
        if bias is None:
            active = tl.maximum(dots, 0)
        else:
            per_step = tl.math.div_rn(tl.full(key_scales.shape, 1, tl.float32), tl.maximum(key_scales, _MIN_KEY_SCALE))
            exact = _per_head(bias, entries) * per_step
            codes = round_to_integer(tl.minimum(tl.maximum(exact, -MAX_DOT), MAX_DOT))
            active = tl.maximum(dots + codes, 0) - tl.maximum(codes, 0)
        result = (active >> SHIFT) * weight
    elif DOUBLES:
        # Twice the ReLU takes one instruction less. FP8 codes are far enough from overflowing for that.
        result = (dots + tl.abs(dots)) * convert(weight, tl.float32)
    else:
        if bias is not None:
            dots = dots * key_scales + convert(_per_head(bias, entries), tl.float32)
        # This ReLU is exact, and turns -inf into NaN where max would hide it.
        result = (0.5 * dots + 0.5 * tl.abs(dots)) * convert(weight, tl.float32)
    return result


@triton.jit
def _per_head(tensor, entries):
    batch, query, heads, valid = entries
    return tl.load(tensor[0] + batch * tensor[1] + query * tensor[2] + heads * tensor[3], valid, 0)


@triton.jit
def _sum_heads(terms, BLOCK_HEADS: tl.constexpr):
    return tl.sum(tl.reshape(terms, [terms.shape[0] // BLOCK_HEADS, BLOCK_HEADS, terms.shape[1]]), 1)
