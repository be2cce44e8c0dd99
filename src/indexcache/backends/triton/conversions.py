"""Number types inside the kernels.

The interpreter is silently wrong for arithmetic on bf16, so there bf16 is only moved, and is converted by its bits.
"""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
INF = tl.constexpr(float("inf"))
LOWEST = tl.constexpr(-3.4028234663852886e38)  # a finite maximum keeps an empty tile from becoming NaN


@triton.jit
def from_bits(bits):
    return bits.to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def magnitude_bits(x):
    """Integers that order as the magnitudes of fp32 values do, with NaN the greatest."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def is_finite(x):
    return magnitude_bits(x) < 0x7F800000


@triton.jit
def convert(x, dtype: tl.constexpr):
    """Rounds to nearest even."""
    if x.dtype == dtype:
        result = x
    elif INTERPRETED and x.dtype == tl.bfloat16:
        result = from_bits(x.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(dtype)
    elif INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.float32).to(tl.int32, bitcast=True)
        rounded = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        result = rounded.to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(dtype)
    return result


@triton.jit
def round_to_integer(x):
    """To nearest even. Adding 2^23 pushes out the fraction, and larger numbers have none."""
    magnitude = tl.abs(x)
    rounded = tl.where(magnitude < 8388608.0, magnitude + 8388608.0 - 8388608.0, magnitude).to(tl.int32)
    return tl.where(x < 0, -rounded, rounded)


@triton.jit
def dot(a, b, total):
    if a.dtype == tl.float32 or (INTERPRETED and a.dtype != tl.int8):
        result = tl.dot(convert(a, tl.float32), convert(b, tl.float32), total, input_precision="ieee")
    else:
        result = tl.dot(a, b, total, out_dtype=total.dtype)
    return result


@triton.jit
def widen_e4m3(codes, HAS_FP8: tl.constexpr):
    if HAS_FP8:
        result = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32)
    else:
        # Moved into an fp16, an e4m3 reads as 1/256 of its value. Only its NaN carries into the exponent's top bit
        # when 1 is added, and setting that bit makes it fp16's NaN.
        bits = codes.to(tl.int8, bitcast=True).to(tl.int16) << 7
        result = (bits ^ ((bits + 0x80) & 0x4000)).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    return result


@triton.jit
def widen_e2m1(nibbles):
    """Moved into an fp16, an e2m1 reads as 2^-14 of its value."""
    bits = nibbles.to(tl.int16)
    return ((bits & 7) << 9 | (bits & 8) << 12).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0


@triton.jit
def widen_ue8m0(codes):
    return from_bits(tl.where(codes == 0, 1 << 22, tl.where(codes == 255, 0x7FC00000, codes.to(tl.int32) << 23)))


@triton.jit
def load_fp32(address, mask):
    """From a cache of bytes, whose pages' stride need not align it."""
    bits = tl.load(address, mask, 0).to(tl.int32)
    for i in tl.static_range(1, 4):
        bits |= tl.load(address + i, mask, 0).to(tl.int32) << (8 * i)
    return from_bits(bits)


@triton.jit
def quantise(values, amax_bits, levels, MIN_AMAX: tl.constexpr):
    """The int32 codes and the scale of cache/int8.py, given the largest `magnitude_bits`. Fusion must be off."""
    amax = tl.maximum(from_bits(amax_bits), MIN_AMAX)
    has_scale, most = amax_bits < 0x7F800000, tl.full(amax.shape, levels, tl.float32)
    codes = round_to_integer(tl.where(has_scale, values * tl.math.div_rn(most, amax), 0.0))
    return codes, tl.where(has_scale, tl.math.div_rn(amax, most), float("nan"))
