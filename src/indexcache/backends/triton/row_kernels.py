# mypy: ignore-errors
"""Kernels that transform rows one by one, with the bits that the PyTorch code gives. Fusion must be off in them."""

import triton
import triton.language as tl

from indexcache.backends.triton.conversions import convert, magnitude_bits, quantise
from indexcache.backends.triton.key_loads import load_columns
from indexcache.cache import int8

_MAX_BIAS_STEPS = tl.constexpr(int8.MAX_BIAS_STEPS)
_MIN_AMAX, _MIN_FACTOR_AMAX = tl.constexpr(2.0**-30), tl.constexpr(2.0**-60)


@triton.jit(do_not_specialize=["count"])
def hadamard(x, out, count, norm, HEAD_DIM: tl.constexpr, STAGES: tl.constexpr, ROWS: tl.constexpr):
    """Each stage pairs neighbours, and puts their sums before their differences."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    values = convert(load_columns(x[0] + rows * x[1], rows < count, x[2], 0, HEAD_DIM, HEAD_DIM), tl.float32)
    for _ in tl.static_range(STAGES):
        a, b = tl.split(tl.reshape(values, [ROWS, HEAD_DIM // 2, 2]))
        values = tl.reshape(tl.permute(tl.join(a + b, a - b), (0, 2, 1)), [ROWS, HEAD_DIM])
    addresses = out + rows[:, None] * HEAD_DIM + tl.arange(0, HEAD_DIM)
    tl.store(addresses, convert(values * norm, out.dtype.element_ty), (rows < count)[:, None])


@triton.jit(do_not_specialize=["queries"])
def quantise_queries(
    q,
    weights,
    bias,
    codes,  # int8 [rows, HEADS, HEAD_DIM]
    weight_codes,  # int32 [rows, HEADS]
    scales,  # [rows]
    steps,  # with a bias: [rows, HEADS]
    offsets,  # with a bias: [rows]
    queries,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    LEVELS: tl.constexpr,
    SHIFT: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """`quantise_query` and `quantise_bias` of cache/int8.py. A first pass finds the largest weight and lift."""
    row = tl.program_id(0).to(tl.int64)
    batch, query = row // queries, row % queries
    weight_bits, lift_bits = 0, 0
    for first in range(0, HEADS, BLOCK_HEADS):
        heads = first + tl.arange(0, BLOCK_HEADS).to(tl.int64)
        head_scales = _quantise_heads(q, batch, query, heads, HEADS, HEAD_DIM, WIDTH)[1]
        weight = _per_head(weights, batch, query, heads, HEADS)
        weight_bits = tl.maximum(weight_bits, tl.max(magnitude_bits(weight * head_scales)))
        if bias is not None:
            lifts = _lifts(weight, _per_head(bias, batch, query, heads, HEADS))
            lift_bits = tl.maximum(lift_bits, tl.max(magnitude_bits(lifts)))

    lifted = 0
    for first in range(0, HEADS, BLOCK_HEADS):
        heads, columns = first + tl.arange(0, BLOCK_HEADS).to(tl.int64), tl.arange(0, WIDTH)
        head_codes, head_scales = _quantise_heads(q, batch, query, heads, HEADS, HEAD_DIM, WIDTH)
        weight, results = _per_head(weights, batch, query, heads, HEADS), row * HEADS + heads
        exists = (heads < HEADS)[:, None] & (columns < HEAD_DIM)
        tl.store(codes + results[:, None] * HEAD_DIM + columns, head_codes.to(tl.int8), exists)
        levels = quantise(weight * head_scales, weight_bits, LEVELS, _MIN_FACTOR_AMAX)[0]
        tl.store(weight_codes + results, levels, heads < HEADS)
        if bias is not None:
            shifts = _per_head(bias, batch, query, heads, HEADS)
            exact = tl.math.div_rn(shifts, head_scales)
            exact = tl.where(exact == exact, exact, 0.0)
            tl.store(steps + results, tl.minimum(tl.maximum(exact, -_MAX_BIAS_STEPS), _MAX_BIAS_STEPS), heads < HEADS)
            lifted += tl.sum(quantise(_lifts(weight, shifts), lift_bits, 32767, _MIN_FACTOR_AMAX)[0])

    tl.store(scales + row, quantise(0.0, weight_bits, LEVELS, _MIN_FACTOR_AMAX)[1] * (1 << SHIFT))
    if bias is not None:
        tl.store(offsets + row, lifted.to(tl.float32) * quantise(0.0, lift_bits, 32767, _MIN_FACTOR_AMAX)[1])


@triton.jit
def _quantise_heads(q, batch, query, heads, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr):
    rows = q[0] + batch * q[1] + query * q[2] + heads * q[3]
    values = convert(load_columns(rows, heads < HEADS, q[4], 0, WIDTH, HEAD_DIM), tl.float32)
    codes, scales = quantise(values, tl.max(magnitude_bits(values), 1, keep_dims=True), 127, _MIN_AMAX)
    return codes, tl.reshape(scales, heads.shape)


@triton.jit
def _per_head(tensor, batch, query, heads, HEADS: tl.constexpr):
    addresses = tensor[0] + batch * tensor[1] + query * tensor[2] + heads * tensor[3]
    return convert(tl.load(addresses, heads < HEADS, 0), tl.float32)


@triton.jit
def _lifts(weight, bias):
    return tl.where(magnitude_bits(bias) < 0x7F800000, weight * tl.maximum(bias, 0.0), float("nan"))
