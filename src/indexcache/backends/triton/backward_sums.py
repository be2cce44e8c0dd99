# mypy: ignore-errors
"""The rest of both backward passes: from weights to the gradients of heads and rows.

Every element of a result belongs to one program, which adds its terms in a fixed order. A program takes WIDTH columns.
backward_lists.py describes the tensors.
"""

import triton
import triton.language as tl

from indexcache.backends.triton.backward_weights import load_rows
from indexcache.backends.triton.conversions import convert, dot
from indexcache.backends.triton.key_loads import load_columns


@triton.jit(do_not_specialize=["tiles"])
def sum_rows(
    weights,
    keys,
    positions,
    stops,
    grad_q,  # [readers, HEADS, COLUMNS]
    tiles,
    COLUMNS: tl.constexpr,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    PITCH: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """A head's gradient is the weighted sum of its reader's rows."""
    first, program = _strip(COLUMNS, WIDTH)
    reader = program // (PITCH // BLOCK_HEADS)
    heads = program % (PITCH // BLOCK_HEADS) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    sums = tl.zeros([WIDTH, BLOCK_HEADS], tl.float32)
    for start in range(0, tl.load(stops + reader), KEYS):
        entries = reader * tiles * KEYS + start + tl.arange(0, KEYS)
        listed = tl.load(positions + entries)
        rows = load_rows(keys, reader % GROUPS, listed, first, WIDTH, COLUMNS, weights.dtype.element_ty)
        sums = dot(tl.trans(rows), tl.load(weights + entries[:, None] * PITCH + heads), sums)
    columns = first + tl.arange(0, WIDTH)[:, None]
    places = grad_q + (reader * HEADS + heads) * COLUMNS + columns
    tl.store(places, convert(sums, grad_q.dtype.element_ty), (heads < HEADS) & (columns < COLUMNS))


@triton.jit(do_not_specialize=["tiles"])
def make_terms(
    weights,
    heads,
    more_weights,  # None, or a second set, whose heads have the first MORE_COLUMNS columns
    more_heads,
    stops,
    terms,  # [readers, listed, COLUMNS]
    tiles,
    COLUMNS: tl.constexpr,
    MORE_COLUMNS: tl.constexpr,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    PITCH: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """What each entry of each list adds to its row: the weighted sum of its reader's heads."""
    first, tile = _strip(COLUMNS, WIDTH)
    reader, entries = tile // tiles, tile * KEYS + tl.arange(0, KEYS)
    if tile % tiles * KEYS < tl.load(stops + reader):
        sums = tl.zeros([KEYS, WIDTH], tl.float32)
        sums = _add_heads(sums, weights, entries, heads, reader, first, COLUMNS, HEADS, PITCH, BLOCK_HEADS)
        if more_weights is not None:
            sums = _add_heads(
                sums, more_weights, entries, more_heads, reader, first, MORE_COLUMNS, HEADS, PITCH, BLOCK_HEADS
            )
        columns = first + tl.arange(0, WIDTH)
        tl.store(terms + entries[:, None] * COLUMNS + columns, sums, (columns < COLUMNS)[None, :])


@triton.jit
def add_terms(
    terms,
    order,  # the entries, sorted by row and then by number
    bounds,  # where each row's start in `order`
    gradient,  # [rows, COLUMNS]
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Adds to each of ROWS rows its terms, one at a time. `bounds` is padded to whole programs."""
    first, block = _strip(COLUMNS, WIDTH)
    rows, columns = block * ROWS + tl.arange(0, ROWS), first + tl.arange(0, WIDTH)
    start = tl.load(bounds + rows)
    counts = tl.load(bounds + rows + 1) - start
    places, is_touched = gradient + rows[:, None] * COLUMNS + columns, (counts > 0)[:, None] & (columns < COLUMNS)
    sums = tl.load(places, is_touched, 0)
    for number in range(tl.max(counts)):
        entries = tl.load(order + start + number, number < counts, 0)
        sums += load_columns(terms + entries * COLUMNS, number < counts, 1, first, WIDTH, COLUMNS)
    tl.store(places, sums, is_touched)


@triton.jit(do_not_specialize=["tiles", "queries", "length"])
def add_queries(
    weights,
    heads,
    stops,
    gradient,  # [length, GROUPS, COLUMNS]
    tiles,
    queries,
    length,
    COLUMNS: tl.constexpr,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    PITCH: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """As `make_terms` and `add_terms` together, for a full scan: entry s of every list is row s, or has no weight."""
    first, program = _strip(COLUMNS, WIDTH)
    group, start = program % GROUPS, program // GROUPS * KEYS
    sums = tl.zeros([KEYS, WIDTH], tl.float32)
    for query in range(queries):
        reader = query * GROUPS + group
        if start < tl.load(stops + reader):
            entries = reader * tiles * KEYS + start + tl.arange(0, KEYS)
            sums = _add_heads(sums, weights, entries, heads, reader, first, COLUMNS, HEADS, PITCH, BLOCK_HEADS)
    rows, columns = start + tl.arange(0, KEYS)[:, None], first + tl.arange(0, WIDTH)
    places, exists = gradient + (rows * GROUPS + group) * COLUMNS + columns, (rows < length) & (columns < COLUMNS)
    tl.store(places, tl.load(places, exists, 0) + sums, exists)


@triton.jit
def _strip(COLUMNS: tl.constexpr, WIDTH: tl.constexpr):
    """This program's first column, and its number among those that have the same."""
    strips: tl.constexpr = (COLUMNS + WIDTH - 1) // WIDTH
    return tl.program_id(0) % strips * WIDTH, (tl.program_id(0) // strips).to(tl.int64)


@triton.jit
def _add_heads(
    sums,
    weights,
    entries,
    heads,
    reader,
    first,
    COLUMNS: tl.constexpr,
    HEADS: tl.constexpr,
    PITCH: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
):
    for block in range(0, PITCH, BLOCK_HEADS):
        members = block + tl.arange(0, BLOCK_HEADS)
        rows = heads + (reader * HEADS + members) * COLUMNS
        own = load_columns(rows, members < HEADS, 1, first, sums.shape[1], COLUMNS)
        sums = dot(tl.load(weights + entries[:, None] * PITCH + members), own, sums)
    return sums
