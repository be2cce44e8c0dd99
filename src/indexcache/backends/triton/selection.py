"""Exact top-k for any k. No program waits for another.

A program selects from a run of a row, or from a list of its positions. Long runs are first cut down to a list: the
k-th best of the maxima of some lanes is a floor that at least k scores reach. If the list would overflow, the program
selects from the whole run instead, so the floor affects only speed.
"""

import triton
import triton.language as tl

from indexcache.backends.triton.keys import per_query
from indexcache.backends.triton.numbers import convert, magnitude_bits

_NONE = tl.constexpr(-0x7F800000)  # the sort key of a score that cannot be chosen
_ROW_STRIDES = ("batch_stride", "query_stride")


@triton.jit(do_not_specialize=["queries", "keys", "pieces", "offset", "listed", *_ROW_STRIDES])
def select(
    scores,  # address and column stride
    batch_stride,
    query_stride,
    starts,
    ends,
    winners,  # None, or [rows, listed] positions that the pieces chose, in order, with -1 anywhere
    scratch,  # None, or [programs, 2 * LANES]
    out,  # [rows, pieces, k]
    queries,
    keys,
    pieces,
    listed,
    k,
    offset,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    program = tl.program_id(0).to(tl.int64)
    row = program // pieces
    batch, query = row // queries, row % queries
    source, out = (scores[0] + batch * batch_stride + query * query_stride, scores[1]), out + program * k
    if winners is not None:
        _select(source, winners + row * listed, 0, listed, k, offset, out, BLOCK)
    else:
        begin = tl.minimum(tl.maximum(per_query(starts, batch, query, True, 0), 0), keys)
        end = tl.minimum(tl.maximum(per_query(ends, batch, query, True, keys), begin), keys)
        size = tl.cdiv(end - begin, pieces)
        begin = tl.minimum(begin + program % pieces * size, end)
        first, count = begin.to(tl.int32), tl.minimum(size, end - begin).to(tl.int32)
        if scratch is None:
            _select(source, None, first, count, k, offset, out, BLOCK)
        else:
            shortlist, kept = scratch + program * (2 * LANES), 2 * LANES + 1
            if count > 2 * LANES:
                kept = _shortlist(source, first, count, k, shortlist, LANES, BLOCK)
            tl.debug_barrier()  # other threads of this program read the list
            if kept <= 2 * LANES:
                _select(source, shortlist, 0, kept, k, offset, out, BLOCK)
            else:
                _select(source, None, first, count, k, offset, out, BLOCK)


@triton.jit(do_not_specialize=["queries", "offset", *_ROW_STRIDES])
def sort(
    scores, batch_stride, query_stride, chosen, out, queries, k, offset, BLOCK: tl.constexpr, OTHERS: tl.constexpr
):
    """Orders rows of `chosen` best first. An entry's place is the number of entries that come before it."""
    row, mine = tl.program_id(0).to(tl.int64) // tl.cdiv(k, BLOCK), tl.program_id(0) % tl.cdiv(k, BLOCK) * BLOCK
    source = (scores[0] + row // queries * batch_stride + row % queries * query_stride, scores[1])
    positions, sort_keys = _load(source, chosen + row * k, 0, mine, k, BLOCK)
    places, ahead = mine + tl.arange(0, BLOCK), tl.zeros([BLOCK, OTHERS], tl.int32)
    for start in range(0, k, OTHERS):
        others = _load(source, chosen + row * k, 0, start, k, OTHERS)[1]
        earlier = (start + tl.arange(0, OTHERS)) < places[:, None]
        ahead += (others + earlier.to(tl.int32) > sort_keys[:, None]).to(tl.int32)
    tl.store(out + row * k + tl.sum(ahead, 1), tl.where(positions >= 0, positions + offset, -1), places < k)


@triton.jit
def _load(source, listed, first, start, count, BLOCK: tl.constexpr):
    """Positions, and their sort keys: integers that order as their scores do, with -0 equal to +0."""
    places = start + tl.arange(0, BLOCK)
    if listed is None:
        positions, valid = first + places, places < count
    else:
        positions = tl.load(listed + places, places < count, -1)
        valid = positions >= 0
    values = convert(tl.load(source[0] + positions.to(tl.int64) * source[1], valid, 0), tl.float32)
    size = magnitude_bits(values)
    sort_keys = tl.where(values.to(tl.int32, bitcast=True) < 0, -size, size)
    return positions, tl.where(valid & (size < 0x7F800000), sort_keys, _NONE)


@triton.jit
def _shortlist(source, first, count, k, out, LANES: tl.constexpr, BLOCK: tl.constexpr):
    """Lists the positions that reach the floor, as far as they fit, and returns how many there are."""
    maxima = tl.full([LANES], _NONE, tl.int32)
    for start in range(0, count, LANES):
        maxima = tl.maximum(maxima, _load(source, None, first, start, count, LANES)[1])
    floor = tl.full([], -0x80000000, tl.int32)
    for bit in range(32):
        higher = floor ^ (tl.full([], 1, tl.int32) << (31 - bit))  # the sign bit is set first, by clearing it
        floor = tl.where(tl.sum((maxima >= higher).to(tl.int32)) >= k, higher, floor)

    kept = 0
    for start in range(0, count, BLOCK):
        positions, sort_keys = _load(source, None, first, start, count, BLOCK)
        keep = ((sort_keys >= floor) & (sort_keys > _NONE)).to(tl.int32)
        places = kept + tl.cumsum(keep, 0) - 1
        tl.store(out + places, positions, (keep > 0) & (places < 2 * LANES))
        kept += tl.sum(keep)
    return kept


@triton.jit
def _select(source, listed, first, count, k, offset, out, BLOCK: tl.constexpr):
    """Finds the k-th best sort key a byte at a time, then writes those above it and the first that tie with it."""
    cut, ties, digits = tl.full([], _NONE, tl.int32), k + tl.zeros([], tl.int32), tl.arange(0, 256)
    if count > k:
        cut = tl.zeros([], tl.int32)  # with the sign bit flipped, so that its bytes order it
        for step in range(4):
            shift, counts = 24 - 8 * step, tl.zeros([256], tl.int32)
            for start in range(0, count, BLOCK):
                bits = _load(source, listed, first, start, count, BLOCK)[1] ^ -0x80000000
                counts += tl.histogram((bits >> shift) & 255, 256, (step == 0) | ((bits ^ cut) >> shift >> 8 == 0))
            reached = tl.sum(counts) - tl.cumsum(counts, 0) + counts >= ties
            digit = tl.max(tl.where(reached, digits, 0))
            ties -= tl.sum(tl.where(digits > digit, counts, 0))
            cut |= digit << shift
        cut ^= -0x80000000
    ties = tl.where(cut > _NONE, ties, 0)

    above, tied = 0, 0
    for start in range(0, count, BLOCK):
        positions, sort_keys = _load(source, listed, first, start, count, BLOCK)
        marks = (sort_keys > cut).to(tl.int32) + ((sort_keys == cut).to(tl.int32) << 16)  # one scan counts both
        before, total = tl.cumsum(marks, 0) - marks, tl.sum(marks)
        places = above + (before & 0xFFFF) + tl.minimum(tied + (before >> 16), ties)
        is_chosen = (sort_keys > cut) | ((sort_keys == cut) & (tied + (before >> 16) < ties))
        tl.store(out + places, positions + offset, is_chosen)
        above, tied = above + (total & 0xFFFF), tl.minimum(tied + (total >> 16), ties)
    for start in range(above + tied, k, BLOCK):
        tl.store(out + start + tl.arange(0, BLOCK), -1, start + tl.arange(0, BLOCK) < k)
