# mypy: ignore-errors
"""The first step of both backward passes: from dot products to a weight for each listed row and head.

A reader is one group of one query, and a program takes KEYS rows of its list and BLOCK_HEADS of its heads.
backward_lists.py describes the tensors.
"""

import triton
import triton.language as tl

from indexcache.backends.triton.conversions import convert, dot
from indexcache.backends.triton.key_loads import load_columns


@triton.jit(do_not_specialize=["tiles"])
def weigh_for_attention(
    q,
    grad_out,
    keys,
    values,
    positions,
    stops,
    lse,  # these three are [readers, HEADS]; csrc/backward_kernels.h explains them
    share,
    offset,
    grad_logits,  # these two are the results
    weights,
    tiles,
    scale,
    HEAD_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    PITCH: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    reader, tile, heads = _task(tiles, PITCH, BLOCK_HEADS)
    if tile * KEYS < tl.load(stops + reader):
        entries = (reader * tiles + tile) * KEYS + tl.arange(0, KEYS)
        listed = tl.load(positions + entries)
        own_heads, is_head = reader * HEADS + heads, heads < HEADS
        dots = _dots(q, own_heads, is_head, keys, reader % GROUPS, listed, HEAD_DIM, WIDTH)
        grad_weights = _dots(grad_out, own_heads, is_head, values, reader % GROUPS, listed, V_DIM, WIDTH)

        # The forward pass may have added in another order, which can leave a huge logit above its own lse.
        exponent = dots * scale - tl.load(lse + own_heads, is_head, 0)
        softmax = tl.exp(tl.where(exponent > 0, 0.0, exponent))
        own_share = tl.load(share + own_heads, is_head, 0)
        gradient = softmax * (grad_weights * own_share + tl.load(offset + own_heads, is_head, 0)) * scale
        counts, places = (listed >= 0)[:, None] & is_head, entries[:, None] * PITCH + heads
        tl.store(grad_logits + places, convert(tl.where(counts, gradient, 0.0), q.dtype.element_ty))
        tl.store(weights + places, convert(tl.where(counts, softmax * own_share, 0.0), q.dtype.element_ty))


@triton.jit(do_not_specialize=["tiles"])
def weigh_for_scores(
    q,
    keys,
    positions,
    stops,
    upstream,  # the scores' gradients, laid out as the positions
    weights,  # these two are [readers, HEADS]
    bias,
    grad_dots,  # the result
    grad_weights,  # these two are [readers, tiles, HEADS], and get each tile's part
    grad_bias,
    tiles,
    HEAD_DIM: tl.constexpr,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    PITCH: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    reader, tile, heads = _task(tiles, PITCH, BLOCK_HEADS)
    if tile * KEYS < tl.load(stops + reader):
        entries = (reader * tiles + tile) * KEYS + tl.arange(0, KEYS)
        listed = tl.load(positions + entries)
        own_heads, is_head = reader * HEADS + heads, heads < HEADS
        biased = _dots(q, own_heads, is_head, keys, reader % GROUPS, listed, HEAD_DIM, WIDTH)
        biased += tl.load(bias + own_heads, is_head, 0)

        passes = (listed >= 0)[:, None] & (biased > 0)
        gradient = tl.load(upstream + entries)[:, None]
        result = tl.where(passes, gradient * tl.load(weights + own_heads, is_head, 0), 0.0)
        tl.store(grad_dots + entries[:, None] * PITCH + heads, convert(result, q.dtype.element_ty))
        parts = (reader * tiles + tile) * HEADS + heads
        tl.store(grad_weights + parts, tl.sum(tl.where(passes, gradient * biased, 0.0), 0), is_head)
        tl.store(grad_bias + parts, tl.sum(result, 0), is_head)


@triton.jit
def load_rows(source, group, listed, first, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, DTYPE: tl.constexpr):
    """[keys, WIDTH], from column `first` on, with zeros for a position of -1."""
    rows = source[0] + listed.to(tl.int64) * source[1] + group * source[2]
    return convert(load_columns(rows, listed >= 0, source[3], first, WIDTH, COLUMNS), DTYPE)


@triton.jit
def _task(tiles, PITCH: tl.constexpr, BLOCK_HEADS: tl.constexpr):
    program = tl.program_id(0).to(tl.int64)
    block, tile = program % (PITCH // BLOCK_HEADS), program // (PITCH // BLOCK_HEADS)
    return tile // tiles, tile % tiles, block * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)


@triton.jit
def _dots(heads, own_heads, is_head, source, group, listed, COLUMNS: tl.constexpr, WIDTH: tl.constexpr):
    """[keys, heads], a few columns at a time, so that a row of any size fits."""
    dots = tl.zeros([listed.shape[0], own_heads.shape[0]], tl.float32)
    for first in range(0, COLUMNS, WIDTH):
        rows = load_rows(source, group, listed, first, WIDTH, COLUMNS, heads.dtype.element_ty)
        dots = dot(rows, tl.trans(load_columns(heads + own_heads * COLUMNS, is_head, 1, first, WIDTH, COLUMNS)), dots)
    return dots
