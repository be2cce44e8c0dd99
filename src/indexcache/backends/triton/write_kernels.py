# mypy: ignore-errors
"""Writing rows into a cache, with the bytes that cache/formats.py gives. Fusion must be off.

Programs run in any order, so a row is skipped if a later one names its slot.
"""

import triton
import triton.language as tl

from indexcache.backends.triton.conversions import convert, from_bits, magnitude_bits, quantise, widen_e4m3, widen_ue8m0
from indexcache.backends.triton.key_loads import data_of, load_columns, scale_groups

_VARYING = ["count", "tokens", "page_count"]
_MIN_INT8_AMAX, _MIN_NORMAL = tl.constexpr(2.0**-30), tl.constexpr(2.0**-126)


@triton.jit(do_not_specialize=_VARYING)
def write_floats(
    pages,
    slots,  # address and stride
    values,  # address, and the strides of a row, a group and a column
    count,
    tokens,
    page_count,
    GROUPS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    rows, page, token, is_written = _destinations(slots, count, tokens, page_count, ROWS)
    for group in range(GROUPS):
        source = values[0] + rows * values[1] + tl.cast(group, tl.int64) * values[2]
        data = data_of(pages, page, token) + tl.cast(group, tl.int64) * pages[3]
        for at in range(0, HEAD_DIM, WIDTH):
            part = load_columns(source, is_written, values[3], at, WIDTH, HEAD_DIM)
            columns = at + tl.arange(0, WIDTH).to(tl.int64)
            exists = is_written[:, None] & (columns < HEAD_DIM)
            tl.store(data[:, None] + columns * pages[4], convert(part, data.dtype.element_ty), exists)


@triton.jit(do_not_specialize=_VARYING)
def write_codes(
    pages,
    slots,
    values,
    count,
    tokens,
    page_count,
    HEAD_DIM: tl.constexpr,
    FORMAT: tl.constexpr,
    SCALE_BYTES: tl.constexpr,
    UE8M0: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,  # a power of two that holds the quantised columns
):
    rows, page, token, is_written = _destinations(slots, count, tokens, page_count, ROWS)
    source, data = values[0] + rows * values[1], data_of(pages, page, token)
    after_page = pages[0] + page * pages[1] + tokens.to(tl.int64) * pages[2] + token * SCALE_BYTES
    has_rotary: tl.constexpr = FORMAT == "fp8_ds_mla" or FORMAT == "fp8_v4"
    size: tl.constexpr = HEAD_DIM - 64 if has_rotary else HEAD_DIM
    wide = convert(load_columns(source, is_written, values[3], 0, WIDTH, size), tl.float32)

    if FORMAT == "int8":
        codes, scales = quantise(wide, _amax_bits(wide, WIDTH), 127, _MIN_INT8_AMAX)
        _store(data, codes, is_written, size, 1)
        _store(after_page, scales.to(tl.int32, bitcast=True), is_written, 1, 4)
    elif FORMAT == "mxfp4":
        scales = _divide(from_bits(_amax_bits(wide, 32)), 6.0)
        exponents = _to_ue8m0(tl.where(scales < _MIN_NORMAL, _MIN_NORMAL, scales))
        _store(data, _to_e2m1_pairs(wide, widen_ue8m0(exponents)), is_written, size // 2, 1)
        _store(after_page, exponents, is_written, size // 32, 1)
    elif FORMAT == "nvfp4_v41":
        scales = _divide(from_bits(_amax_bits(wide, 16)), 6.0)
        scale_codes = _to_minifloat(tl.maximum(scales, 0.001953125), 4, 3, 448.0)
        scale_codes = tl.where(magnitude_bits(scales) < 0x7F800000, scale_codes, 0x7F)
        _store(data, _to_e2m1_pairs(wide, widen_e4m3(scale_codes.to(tl.uint8), False)), is_written, 256, 1)
        _store(data + 256, scale_codes, is_written, 32, 1)
    elif FORMAT == "fp8":
        scales = _store_e4m3(data, wide, is_written, size, WIDTH, UE8M0)
        _store(after_page, scales.to(tl.int32, bitcast=True), is_written, 1, 4)
    elif FORMAT == "fp8_ds_mla":
        scales = _store_e4m3(data, wide, is_written, size, 128, True)
        _store(data + 512, scales.to(tl.int32, bitcast=True), is_written, 4, 4)
    elif FORMAT == "fp8_v4":
        exponents = _to_ue8m0(_store_e4m3(data, wide, is_written, size, 64, True))
        _store(after_page, tl.where(tl.arange(0, 8) < 7, exponents, 0), is_written, 8, 1)
    else:
        _store(data + 512, _to_ue8m0(_store_e4m3(data, wide, is_written, size, 32, True)), is_written, 16, 1)

    if has_rotary:
        rotary = convert(load_columns(source, is_written, values[3], size, 64, HEAD_DIM), tl.float32)
        bits = convert(rotary, tl.bfloat16).to(tl.int16, bitcast=True).to(tl.int32)
        _store(data + (448 if FORMAT == "fp8_v4" else 528), bits, is_written, 64, 2)


@triton.jit
def _destinations(slots, count, tokens, page_count, ROWS: tl.constexpr):
    """This program's rows, their pages and tokens, and which of them are to be written."""
    first = tl.program_id(0) * ROWS
    rows = first + tl.arange(0, ROWS).to(tl.int64)
    mine = tl.load(slots[0] + rows * slots[1], rows < count, -1).to(tl.int64)
    repeats = tl.zeros([ROWS, 256], tl.int32)
    for start in range(first, count, 256):
        others = start + tl.arange(0, 256).to(tl.int64)
        theirs = tl.load(slots[0] + others * slots[1], others < count, -1).to(tl.int64)
        repeats |= ((theirs == mine[:, None]) & (others > rows[:, None])).to(tl.int32)
    page = mine // tokens
    return rows, page, mine % tokens, (mine >= 0) & (page < page_count) & (tl.max(repeats, 1) == 0)


@triton.jit
def _store_e4m3(data, wide, is_written, SIZE: tl.constexpr, GROUP: tl.constexpr, UE8M0: tl.constexpr):
    """Returns the scale of each GROUP of columns."""
    amax = from_bits(_amax_bits(wide, GROUP))
    scales = _divide(tl.where(amax < 1e-4, 1e-4, amax), 448.0)
    if UE8M0:
        scales = widen_ue8m0(_to_ue8m0(scales))
    else:
        scales = tl.where(magnitude_bits(scales) < 0x7F800000, scales, float("nan"))
    _store(data, _to_minifloat(_divide_groups(wide, scales), 4, 3, 448.0), is_written, SIZE, 1)
    return scales


@triton.jit
def _to_e2m1_pairs(wide, scales):
    codes = _to_minifloat(_divide_groups(wide, scales), 2, 1, 6.0)
    even, odd = tl.split(tl.reshape(codes, [wide.shape[0], wide.shape[1] // 2, 2]))
    return even | odd << 4


@triton.jit
def _to_minifloat(values, EXPONENT_BITS: tl.constexpr, MANTISSA_BITS: tl.constexpr, LARGEST: tl.constexpr):
    """`Minifloat.encode` of cache/numbers.py."""
    min_exponent: tl.constexpr = 129 - (1 << (EXPONENT_BITS - 1))
    values = tl.where(values == values, values, 0.0)
    magnitude = tl.minimum(tl.abs(values), LARGEST)
    exponent = tl.maximum(magnitude_bits(magnitude) >> 23, min_exponent)
    steps = (magnitude * from_bits((254 + MANTISSA_BITS - exponent) << 23) + 8388608.0).to(tl.int32, bitcast=True) & 255
    sign = (values.to(tl.int32, bitcast=True) < 0).to(tl.int32) << (EXPONENT_BITS + MANTISSA_BITS)
    return sign + steps + ((exponent - min_exponent) << MANTISSA_BITS)


@triton.jit
def _to_ue8m0(scales):
    bits = magnitude_bits(scales)
    return tl.where(bits < 0x7F800000, (bits + 0x7FFFFF) >> 23, 255)


@triton.jit
def _amax_bits(wide, GROUP: tl.constexpr):
    return tl.max(tl.reshape(magnitude_bits(wide), [wide.shape[0], wide.shape[1] // GROUP, GROUP]), 2)


@triton.jit
def _divide(a, B: tl.constexpr):
    return tl.math.div_rn(a, tl.full(a.shape, B, tl.float32))


@triton.jit
def _divide_groups(wide, scales):
    return tl.math.div_rn(wide, scale_groups(tl.full(wide.shape, 1, tl.float32), scales))


@triton.jit
def _store(addresses, words, is_written, COUNT: tl.constexpr, BYTES: tl.constexpr):
    """The low BYTES of each row's first COUNT words. They go a byte at a time, since nothing aligns them."""
    columns = tl.arange(0, words.shape[1])
    for byte in tl.static_range(BYTES):
        values = (words >> (8 * byte)).to(tl.uint8)
        tl.store(addresses[:, None] + columns * BYTES + byte, values, is_written[:, None] & (columns < COUNT))
