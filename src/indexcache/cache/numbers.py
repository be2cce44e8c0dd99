"""The narrow number types, as bytes. They are converted by arithmetic, since not every device has their dtypes."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Minifloat:
    exponent_bits: int
    mantissa_bits: int
    largest: float

    @property
    def _min_exponent(self) -> int:
        """That of the smallest normal number, with fp32's bias."""
        return 129 - (1 << self.exponent_bits - 1)

    def encode(self, values: Tensor) -> Tensor:
        """uint8 codes of fp32 values, rounded to nearest even and saturated. NaN becomes 0."""
        values = values.nan_to_num(0)
        magnitude = values.abs().clamp_max(self.largest)
        exponent = (magnitude.view(torch.int32) >> 23).clamp_min(self._min_exponent)
        steps = (magnitude * _power_of_two(254 + self.mantissa_bits - exponent)).round().int()
        sign = values.signbit().int() << self.exponent_bits + self.mantissa_bits
        return (sign + steps + (exponent - self._min_exponent << self.mantissa_bits)).to(torch.uint8)

    def decode(self, codes: Tensor) -> Tensor:
        codes, one = codes.int(), 1 << self.mantissa_bits
        field = (codes >> self.mantissa_bits) & (1 << self.exponent_bits) - 1
        steps = (codes & one - 1) + one * (field > 0)
        magnitude = steps * _power_of_two(field.clamp_min(1) + (self._min_exponent - 1 - self.mantissa_bits))
        magnitude = magnitude.where(magnitude <= self.largest, math.nan)
        return magnitude.where(codes < one << self.exponent_bits, -magnitude)


E4M3 = Minifloat(4, 3, 448.0)
E2M1 = Minifloat(2, 1, 6.0)


def encode_ue8m0(scales: Tensor) -> Tensor:
    """The least power of two that is no smaller. A scale that is not finite becomes NaN."""
    return (scales.view(torch.int32) + 0x7FFFFF >> 23).where(scales.isfinite(), 255).to(torch.uint8)


def decode_ue8m0(codes: Tensor) -> Tensor:
    return _power_of_two(codes.int()).clamp_min(2.0**-127).where(codes < 255, math.nan)


def divide(a: Tensor, b: float) -> Tensor:
    """The correctly rounded quotient. On CUDA, `a / b` multiplies by the reciprocal."""
    return a / torch.full_like(a, b)


def _power_of_two(biased_exponent: Tensor) -> Tensor:
    return (biased_exponent << 23).view(torch.float32)
