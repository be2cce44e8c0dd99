# mypy: ignore-errors
"""Exact top-k for any k, in one launch. No program waits for another.

A program selects from up to LIST scores in its registers. A longer row is first cut down to a list of the scores that
reach a floor. A row that is split takes its floor from a sample: each program lists one piece, and the one that
finishes last joins the lists. A whole row takes it from the maxima of LIST lanes, of which k reach it. When a floor
proves too high or too low, the next slower way takes over, so floors affect only speed.

A `cut` is a sort key and a position. A score reaches it with a greater key, or with an equal one at no later position.
"""

import triton
import triton.language as tl

from indexcache.backends.triton.conversions import convert, magnitude_bits
from indexcache.backends.triton.key_loads import per_query

LIST = tl.constexpr(8192)
LIST_STRIDE = tl.constexpr(8192 + 32)  # a piece's list is followed by its length
MAX_PIECES = tl.constexpr(64)
_BLOCK = tl.constexpr(2048)
_NONE = tl.constexpr(-0x80000000)  # the sort key of a score that cannot be chosen
_UNLISTED = tl.constexpr(8192 + 1)
_STRIDES = ["batch_stride", "query_stride", "label_batch", "label_query"]


@triton.jit(do_not_specialize=[*_STRIDES, "queries", "keys", "pieces", "k", "offset"])
def select(
    scores,  # address and column stride
    batch_stride,
    query_stride,
    labels,  # None, or as the scores: what to write for each column, in place of its number
    label_batch,  # its other strides
    label_query,
    starts,
    ends,
    # First a counter of arrivals for each row, zero if it has several pieces, in a multiple of 32 entries. Then, with
    # over LIST keys, [rows, lists, LIST_STRIDE]: a list for each row, and one for each piece if they are several.
    scratch,
    out,  # [rows, k]
    queries,
    keys,
    pieces,
    k,
    offset,
):
    row, piece = (tl.program_id(0) // pieces).to(tl.int64), tl.program_id(0) % pieces
    batch, query = row // queries, row % queries
    source = (scores[0] + batch * batch_stride + query * query_stride, scores[1])
    begin = tl.minimum(tl.maximum(per_query(starts, batch, query, True, 0), 0), keys)
    end = tl.minimum(tl.maximum(per_query(ends, batch, query, True, keys), begin), keys)
    first, count = begin.to(tl.int32), (end - begin).to(tl.int32)
    counters = tl.cdiv(tl.num_programs(0) // pieces, 32) * 32  # aligned lists are read four entries at a time
    lists = scratch + counters + row * tl.where(pieces > 1, pieces + 1, 1) * LIST_STRIDE
    needs_list = (count > LIST) & (2 * k.to(tl.int64) <= LIST)

    is_mine, listed = piece == 0, tl.where(count > LIST, _UNLISTED, count)
    if needs_list & (pieces > 1):
        floor = _sampled_floor(source, first, count, k)
        size = (count - 1) // pieces + 1
        skipped = tl.minimum(piece.to(tl.int64) * size, count).to(tl.int32)
        own = lists + (1 + piece) * LIST_STRIDE
        tl.store(own + LIST, _shortlist(source, first + skipped, tl.minimum(size, count - skipped), floor, own))
        tl.debug_barrier()  # every thread's entries are stored before one thread announces them
        is_mine = tl.atomic_add(scratch + row, 1, sem="acq_rel") == pieces - 1
        if is_mine:
            listed = _join(lists, pieces)
            listed = tl.where((listed < k) & (floor[0] > _NONE + 1), _UNLISTED, listed)

    if is_mine:
        if needs_list & (listed > LIST):
            tl.debug_barrier()  # this list replaces a joined one
            listed = _shortlist(source, first, count, _lane_floor(source, first, count, k), lists)
        tl.debug_barrier()  # other threads of this program read the list
        names = None if labels is None else (labels[0] + batch * label_batch + query * label_query, labels[1])
        if listed <= LIST:
            written = _select_in_registers(source, lists, first, count, listed, k, names, offset, out + row * k)
        else:
            written = _select_by_radix(source, first, count, k, names, offset, out + row * k)
        for start in range(written, k, _BLOCK):
            rest = start + tl.arange(0, _BLOCK).to(tl.int64)
            tl.store(out + row * k + rest, -1, rest < k)


@triton.jit(do_not_specialize=[*_STRIDES, "queries", "k", "offset"])
def sort(
    scores,
    batch_stride,
    query_stride,
    labels,
    label_batch,
    label_query,
    chosen,  # [rows, k] columns, ascending
    out,
    queries,
    k,
    offset,
    BLOCK: tl.constexpr,
):
    """Orders rows of `chosen` best first. An entry's place is the number of entries that come before it."""
    row = tl.program_id(0).to(tl.int64) // tl.cdiv(k, BLOCK)
    batch, query = row // queries, row % queries
    source = (scores[0] + batch * batch_stride + query * query_stride, scores[1])
    places = tl.program_id(0) % tl.cdiv(k, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    positions = tl.load(chosen + row * k + places, places < k, -1)
    sort_keys, ahead = _sort_keys(source, positions, positions >= 0), tl.zeros([BLOCK, BLOCK], tl.int32)
    for start in range(0, k, BLOCK):
        others = start + tl.arange(0, BLOCK)
        theirs = tl.load(chosen + row * k + others, others < k, -1)
        earlier = (others < places[:, None]).to(tl.int32)
        ahead += (_sort_keys(source, theirs, theirs >= 0) + earlier > sort_keys[:, None]).to(tl.int32)
    names = None if labels is None else (labels[0] + batch * label_batch + query * label_query, labels[1])
    indices = tl.where(positions >= 0, _named(names, positions, positions >= 0) + offset, -1)
    tl.store(out + row * k + tl.sum(ahead, 1), indices, places < k)


@triton.jit
def _sampled_floor(source, first, count, k):
    """A cut that k scores very likely reach. The sample is runs of eight, which is what memory delivers anyway."""
    numbers = tl.arange(0, LIST)
    positions = first + numbers // 8 * (count // (LIST // 8)) + numbers % 8
    expected = k.to(tl.float32) * LIST / count.to(tl.float32)
    wanted = (expected + 4 * tl.sqrt(expected)).to(tl.int32) + 4
    return _cut(_sort_keys(source, positions, numbers >= 0), positions, wanted, wanted // 8)


@triton.jit
def _lane_floor(source, first, count, k):
    """A cut that k scores certainly reach, or every one that can be chosen."""
    maxima, best = tl.full([LIST], _NONE, tl.int32), tl.zeros([LIST], tl.int32)
    for block in range((count - 1) // LIST + 1):
        positions, sort_keys = _load_run(source, first, count, block, LIST)
        maxima, best = tl.maximum(maxima, sort_keys), tl.where(sort_keys > maxima, positions, best)
    return _cut(maxima, best, k, k // 8)


@triton.jit
def _shortlist(source, first, count, floor, out):
    """Lists the positions that reach the floor, as far as they fit, and returns how many there are."""
    kept = 0
    for block in range((count - 1) // _BLOCK + 1):
        positions, sort_keys = _load_run(source, first, count, block, _BLOCK)
        keep = _reaches(sort_keys, positions, floor)
        places = kept + tl.cumsum(keep.to(tl.int32), 0) - 1
        tl.store(out + places, positions, keep & (places < LIST))
        kept += tl.sum(keep.to(tl.int32))
    return kept


@triton.jit
def _join(lists, pieces):
    """Copies the pieces' lists into the first, if they fit, and returns their length. It reads past the L1 cache."""
    numbers = tl.arange(0, MAX_PIECES)
    theirs = lists + (1 + numbers) * LIST_STRIDE
    lengths = tl.load(theirs + LIST, numbers < pieces, 0, cache_modifier=".cg")
    total, targets = tl.sum(lengths), lists + (tl.cumsum(lengths, 0) - lengths)
    for start in range(0, tl.where(total <= LIST, tl.max(lengths), 0), 64):
        entries = start + tl.arange(0, 64)
        valid = entries < lengths[:, None]
        tl.store(targets[:, None] + entries, tl.load(theirs[:, None] + entries, valid, 0, cache_modifier=".cg"), valid)
    return total


@triton.jit
def _select_in_registers(source, shortlist, first, count, listed, k, names, offset, out):
    """From the list, or from a run so short that it has none. Returns how many indices it wrote."""
    numbers = tl.arange(0, LIST)
    is_listed = count > tl.full([LIST], LIST, tl.int32)
    positions = tl.where(is_listed, tl.load(shortlist + numbers, is_listed & (numbers < listed), 0), first + numbers)
    sort_keys = _sort_keys(source, positions, numbers < listed)
    keep = _reaches(sort_keys, positions, _cut(sort_keys, positions, k, 0))
    tl.store(out + tl.cumsum(keep.to(tl.int32), 0) - 1, _named(names, positions, keep) + offset, keep)
    return tl.sum(keep.to(tl.int32))


@triton.jit
def _select_by_radix(source, first, count, k, names, offset, out):
    """Finds the k-th best sort key a byte at a time, then writes those above it and the first that tie with it."""
    blocks, digits = (count - 1) // _BLOCK + 1, tl.arange(0, 256)
    cut, ties = tl.zeros([], tl.int32), tl.minimum(k, count)  # the cut's sign bit is flipped, so that bytes order it
    for step in range(4):
        shift, counts = 24 - 8 * step, tl.zeros([256], tl.int32)
        for block in range(blocks):
            bits = _load_run(source, first, count, block, _BLOCK)[1] ^ _NONE
            counts += tl.histogram((bits >> shift) & 255, 256, (step == 0) | ((bits ^ cut) >> shift >> 8 == 0))
        reached = tl.sum(counts) - tl.cumsum(counts, 0) + counts >= ties
        digit = tl.max(tl.where(reached, digits, 0))
        ties -= tl.sum(tl.where(digits > digit, counts, 0))
        cut |= digit << shift
    cut ^= _NONE
    ties = tl.where(cut > _NONE, ties, 0)

    above, tied = 0, 0
    for block in range(blocks):
        positions, sort_keys = _load_run(source, first, count, block, _BLOCK)
        marks = (sort_keys > cut).to(tl.int32) + ((sort_keys == cut).to(tl.int32) << 16)  # one scan counts both
        before, total = tl.cumsum(marks, 0) - marks, tl.sum(marks)
        places = above + (before & 0xFFFF) + tl.minimum(tied + (before >> 16), ties)
        keep = (sort_keys > cut) | ((sort_keys == cut) & (tied + (before >> 16) < ties))
        tl.store(out + places, _named(names, positions, keep) + offset, keep)
        above, tied = above + (total & 0xFFFF), tl.minimum(tied + (total >> 16), ties)
    return above + tied


@triton.jit
def _cut(sort_keys, positions, wanted, slack):
    """One that `wanted` of these scores reach, and at most `slack` more. If they are too few, any score reaches it."""
    key, reached = _bisect(sort_keys, wanted, slack)
    last = tl.full([], 0x7FFFFFFF, tl.int32)
    if reached > wanted + slack:
        ties = wanted - tl.sum((sort_keys > key).to(tl.int32))
        last = -_bisect(tl.where(sort_keys == key, -positions, _NONE), ties, slack)[0]
    return key, last


@triton.jit
def _bisect(values, wanted, slack):
    """A value that at least `wanted` reach, and how many do. Only ties can make those over `wanted + slack`."""
    low, reached = tl.full([], _NONE + 1, tl.int32), tl.sum((values > _NONE).to(tl.int32))
    if reached > wanted + slack:
        low, high = tl.min(tl.where(values > _NONE, values, 0x7FFFFFFF)), tl.max(values)
        while (reached > wanted + slack) & (low < high):
            middle = (low >> 1) + (high >> 1) + ((low | high) & 1)  # the mean, rounded up, without overflow
            count = tl.sum((values >= middle).to(tl.int32))
            low, reached = tl.where(count >= wanted, middle, low), tl.where(count >= wanted, count, reached)
            high = tl.where(count >= wanted, high, middle - 1)
    return low, reached


@triton.jit
def _reaches(sort_keys, positions, cut):
    return (sort_keys > cut[0]) | ((sort_keys == cut[0]) & (positions <= cut[1]))


@triton.jit
def _load_run(source, first, count, block, SIZE: tl.constexpr):
    """Positions and sort keys. From one address for the block, its loads need no registers for their own."""
    start, places = first + block * SIZE, tl.arange(0, SIZE)
    shifted = source[0] + start.to(tl.int64) * source[1], source[1]
    return start + places, _sort_keys(shifted, places, places < count - block * SIZE)


@triton.jit
def _sort_keys(source, positions, valid):
    """Integers that order as the scores at `positions` do, with -0 equal to +0."""
    values = convert(tl.load(source[0] + positions.to(tl.int64) * source[1], valid, 0), tl.float32)
    size = magnitude_bits(values)
    sort_keys = tl.where(values.to(tl.int32, bitcast=True) < 0, -size, size)
    return tl.where(valid & (size < 0x7F800000), sort_keys, _NONE)


@triton.jit
def _named(names, positions, valid):
    indices = positions
    if names is not None:
        indices = tl.load(names[0] + positions.to(tl.int64) * names[1], valid, 0).to(tl.int32)
    return indices
