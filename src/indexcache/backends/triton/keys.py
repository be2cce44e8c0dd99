"""Finding and decoding keys inside the kernels. cache/formats.py describes the bytes.

`pages` is (address, page stride, token stride, group stride, column stride, pages) and `table` is None or
(address, column stride, requests). PAGE is the tokens in a page, where there is a table.

Triton compiles a kernel again when an integer becomes 1 or a multiple of 16, and `do_not_specialize` does not reach
into a tuple. So a number that grows with the context, such as `length` or `table_stride`, is an argument of its own.
"""

import triton
import triton.language as tl

from indexcache.backends.triton.numbers import (
    convert,
    from_bits,
    load_fp32,
    magnitude_bits,
    widen_e2m1,
    widen_e4m3,
    widen_ue8m0,
)


@triton.jit
def per_query(tensor, batch, query, mask, default):
    """The entries of `tensor`, which is None or (address, batch stride, query stride), as int64."""
    if tensor is None:
        result = tl.zeros(query.shape, tl.int64) + default
    else:
        result = tl.load(tensor[0] + batch * tensor[1] + query * tensor[2], mask, 0).to(tl.int64)
    return result


@triton.jit
def locate(pages, table, table_stride, length, request, positions, PAGE: tl.constexpr):
    """Each key's page and its token there, and which keys exist."""
    exists = (positions >= 0) & (positions < length)
    if table is None:
        page, token = request, positions.to(tl.int64)
    else:
        each = tl.zeros(positions.shape, tl.int64) + request  # Triton 3.9's interpreter cannot broadcast a comparison
        exists &= (each >= 0) & (each < table[2])
        entry = tl.load(table[0] + request * table_stride + (positions // PAGE).to(tl.int64) * table[1], exists, -1)
        exists &= (entry >= 0) & (entry < pages[5])
        page, token = entry.to(tl.int64), (positions % PAGE).to(tl.int64)
    return page, token, exists


@triton.jit
def data_of(pages, page, token):
    """The address of each key's first group."""
    return pages[0] + page * pages[1] + token * pages[2]


@triton.jit
def scales_of(pages, page, token, PAGE: tl.constexpr, SCALE_BYTES: tl.constexpr):
    return pages[0] + page * pages[1] + PAGE * pages[2] + token * SCALE_BYTES


@triton.jit
def load_columns(data, exists, stride, first, WIDTH: tl.constexpr, END: tl.constexpr):
    """[keys, WIDTH], with zeros from column END on."""
    columns = first + tl.arange(0, WIDTH)
    return tl.load(data[:, None] + columns.to(tl.int64) * stride, exists[:, None] & (columns < END), 0)


@triton.jit
def scale_groups(values, scales):
    grouped = tl.reshape(values, [values.shape[0], scales.shape[1], values.shape[1] // scales.shape[1]])
    return tl.reshape(grouped * scales[:, :, None], values.shape)


@triton.jit
def load_mxfp4(data, scales, exists, first, WIDTH: tl.constexpr, HEAD_DIM: tl.constexpr):
    codes = load_columns(data, exists, 1, first // 2, WIDTH // 2, HEAD_DIM // 2)
    factors = widen_ue8m0(load_columns(scales, exists, 1, first // 32, WIDTH // 32, HEAD_DIM // 32))
    return scale_groups(widen_e2m1(tl.interleave(codes & 15, codes >> 4)), factors)


@triton.jit
def load_latent(data, scales, exists, FORMAT: tl.constexpr, HAS_FP8: tl.constexpr, ALIGNED: tl.constexpr):
    """The FP8 part of an attention row, in 512 columns."""
    if FORMAT == "fp8_v4":
        codes = load_columns(data, exists, 1, 0, 512, 448)
        factors = widen_ue8m0(tl.where(tl.arange(0, 8) < 7, load_columns(scales, exists, 1, 0, 8, 8), 0))
    else:
        codes = load_columns(data, exists, 1, 0, 512, 512)
        factors = load_fp32(data[:, None] + 512 + 4 * tl.arange(0, 4), exists[:, None], ALIGNED)
    return scale_groups(widen_e4m3(codes, HAS_FP8), factors)


@triton.jit
def load_rotary(data, exists, FORMAT: tl.constexpr, ALIGNED: tl.constexpr):
    """Its 64 bf16 columns."""
    data += 448 if FORMAT == "fp8_v4" else 528
    if ALIGNED:
        result = load_columns(data.to(tl.pointer_type(tl.bfloat16)), exists, 1, 0, 64, 64)
    else:
        low, high = tl.split(tl.reshape(load_columns(data, exists, 1, 0, 128, 128), [data.shape[0], 64, 2]))
        result = from_bits(low.to(tl.int32) << 16 | high.to(tl.int32) << 24)
    return result


@triton.jit
def index_key_factors(
    data,
    scales,
    exists,
    stride,
    FORMAT: tl.constexpr,
    OPERAND: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """For each of the indexer's keys, a factor of its elements and one of its score."""
    before = tl.full(exists.shape, 1, tl.float32)
    after = before
    if FORMAT == "fp8":
        # The codes are exact as operands. Only the scale's sign must pass through ReLU.
        scale = load_fp32(scales, exists)
        before, after = tl.where(scale < 0, -before, before), tl.abs(scale)
    elif FORMAT == "int8":
        after = load_fp32(scales, exists)
    elif tl.int8 == OPERAND:
        bits = tl.full(exists.shape, (127 - 30) << 23, tl.int32)  # the floor of cache/int8.py
        for at in tl.static_range(0, HEAD_DIM, WIDTH):
            values = convert(load_columns(data, exists, stride, at, WIDTH, HEAD_DIM), tl.float32)
            bits = tl.maximum(bits, tl.max(magnitude_bits(values), 1))
        # An infinite scale makes the score infinite or NaN, whatever the codes.
        amax, levels = from_bits(bits), 127.0 * before
        before, after = tl.math.div_rn(levels, amax), tl.math.div_rn(amax, levels)
    return before, after


@triton.jit
def load_index_keys(
    data,
    scales,
    exists,
    stride,
    factor,
    first,
    FORMAT: tl.constexpr,
    OPERAND: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    HAS_FP8: tl.constexpr,
):
    """The indexer's [keys, WIDTH] operands, from column `first` on."""
    if FORMAT == "mxfp4":
        result = convert(load_mxfp4(data, scales, exists, first, WIDTH, HEAD_DIM), OPERAND)
    else:
        stored = load_columns(data, exists, stride, first, WIDTH, HEAD_DIM)
        if FORMAT == "fp8":
            result = convert(widen_e4m3(stored, HAS_FP8) * factor[:, None], OPERAND)
        elif FORMAT == "int8":
            result = stored.to(tl.int8, bitcast=True)
        elif tl.int8 == OPERAND:
            # Adding 1.5 * 2^23 leaves the nearest integer in the low bits. Fusion is off, so the product is rounded.
            result = (convert(stored, tl.float32) * factor[:, None] + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
        else:
            result = convert(stored, OPERAND)
    return result
