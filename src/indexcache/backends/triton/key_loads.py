"""Finding and decoding keys inside the kernels. cache/formats.py describes the bytes.

`pages` is (address, page stride, token stride, group stride, column stride). `table` is None, or (address, column
stride, requests, pages, tokens in a page). PAGE repeats the last of those if it is a usual number, and is otherwise 0.

Triton compiles a kernel again when an integer becomes 1 or a multiple of 16, and `do_not_specialize` does not reach
into a tuple. So a number that grows with the context, such as `length` or `table_stride`, is an argument of its own,
and the table's three counts are passed as 2n + 1, which is neither.
"""

import triton
import triton.language as tl

from indexcache.backends.triton.conversions import (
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
def locate(table, table_stride, length, request, positions, PAGE: tl.constexpr):
    """Each key's page and its token there, and which keys exist."""
    exists = (positions >= 0) & (positions < length)
    if table is None:
        page, token = request, positions.to(tl.int64)
    else:
        each = tl.zeros(positions.shape, tl.int64) + request  # Triton 3.9's interpreter cannot broadcast a comparison
        exists &= (each >= 0) & (each < table[2] >> 1)
        tokens = PAGE if PAGE > 0 else table[4] >> 1
        entry = tl.load(table[0] + request * table_stride + (positions // tokens).to(tl.int64) * table[1], exists, -1)
        exists &= (entry >= 0) & (entry < table[3] >> 1)
        page, token = entry.to(tl.int64), (positions % tokens).to(tl.int64)
    return page, token, exists


@triton.jit
def data_of(pages, page, token):
    """The address of each key's first group."""
    return pages[0] + page * pages[1] + token * pages[2]


@triton.jit
def scales_of(pages, table, page, token, PAGE: tl.constexpr, SCALE_BYTES: tl.constexpr):
    """The address of the scales that follow a page's data, in a format that has such."""
    tokens = PAGE if PAGE > 0 or table is None else (table[4] >> 1).to(tl.int64)
    return pages[0] + page * pages[1] + tokens * pages[2] + token * SCALE_BYTES


@triton.jit
def load_columns(data, exists, stride, first, WIDTH: tl.constexpr, END: tl.constexpr):
    """[keys, WIDTH], with zeros from column END on."""
    columns = first + tl.arange(0, WIDTH)
    zero: tl.constexpr = 0.0 if data.dtype.element_ty.is_floating() else 0  # an integer does not convert to FP8
    return tl.load(data[:, None] + columns.to(tl.int64) * stride, exists[:, None] & (columns < END), zero)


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
def decode_rows(data, scales, exists, out, FORMAT: tl.constexpr, HAS_FP8: tl.constexpr):
    """Stores attention rows as floats, at the addresses `out`."""
    dtype: tl.constexpr = out.dtype.element_ty
    codes: tl.constexpr = 448 if FORMAT == "fp8_v4" else 512
    out = out[:, None] + tl.arange(0, 64)
    for at in tl.range(0, codes, 64, num_stages=3):
        tl.store(out + at, convert(_scaled_codes(data, scales, exists, at, FORMAT, HAS_FP8), dtype), exists[:, None])
    if FORMAT == "fp8_ds_mla" or FORMAT == "fp8_v4":
        rotary = load_columns(data + (448 if FORMAT == "fp8_v4" else 528), exists, 1, 0, 128, 128)
        low, high = tl.split(tl.reshape(rotary, [data.shape[0], 64, 2]))
        values = from_bits(low.to(tl.int32) << 16 | high.to(tl.int32) << 24)
        tl.store(out + codes, convert(values, dtype), exists[:, None])


@triton.jit
def _scaled_codes(data, scales, exists, first, FORMAT: tl.constexpr, HAS_FP8: tl.constexpr):
    """64 columns of attention rows."""
    if FORMAT == "nvfp4_v41":
        pairs = load_columns(data, exists, 1, first // 2, 32, 256)
        factors = widen_e4m3(load_columns(data + 256, exists, 1, first // 16, 4, 32), HAS_FP8)
        result = scale_groups(widen_e2m1(tl.interleave(pairs & 15, pairs >> 4)), factors)
    else:
        values = widen_e4m3(load_columns(data, exists, 1, first, 64, 512), HAS_FP8)
        if FORMAT == "fp8_v41":
            result = scale_groups(values, widen_ue8m0(load_columns(data + 512, exists, 1, first // 32, 2, 16)))
        elif FORMAT == "fp8_v4":
            result = values * widen_ue8m0(tl.load(scales + first // 64, exists, 0))[:, None]
        else:
            result = values * load_fp32(data + 512 + first // 128 * 4, exists)[:, None]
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
        if tl.float8e4nv == OPERAND:
            result = tl.where(factor[:, None] < 0, stored ^ 0x80, stored).to(OPERAND, bitcast=True)
        elif FORMAT == "fp8":
            result = convert(widen_e4m3(stored, HAS_FP8) * factor[:, None], OPERAND)
        elif FORMAT == "int8":
            result = stored.to(tl.int8, bitcast=True)
        elif tl.int8 == OPERAND:
            # Adding 1.5 * 2^23 leaves the nearest integer in the low bits. Fusion is off, so the product is rounded.
            result = (convert(stored, tl.float32) * factor[:, None] + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
        else:
            result = convert(stored, OPERAND)
    return result
