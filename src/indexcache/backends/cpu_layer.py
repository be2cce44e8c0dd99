"""The C++ kernels for the rest of a model's layer: packs each op's arguments as csrc/layer_ops.h declares them."""

import struct
from dataclasses import dataclass

import torch
from torch import Tensor

from indexcache.backends import native
from indexcache.backends.row_steps import RowSteps
from indexcache.cache.weights import QuantizedWeight

# ic::Number in csrc/layer_kernels.h
NUMBERS = {
    torch.float32: 0,
    torch.bfloat16: 1,
    "e4m3": 2,
    "int8": 3,
    "int4": 4,
    "e2m1": 5,
    "ue8m0": 6,
    torch.float16: 7,
}

_MATRIX = struct.Struct("=Q4q" + "Q5qd")  # ic::Matrix, which ends in its ic::Scales
_ROWS = struct.Struct("=5qd")  # the end of ic::NormRopeCall
_MIN_BLOCK = 16  # kMaxLanes


@dataclass(slots=True)
class Packed:
    """A kernel's call, which may be made any number of times. It keeps alive the tensors whose addresses it holds."""

    name: str
    arguments: bytes
    tensors: tuple[Tensor | None, ...]

    def __call__(self) -> None:
        native.call(self.name, self.arguments)


def pack_linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> Packed:
    """`weight` is [out,in] for `x` [...,in], or [H,out,in] for `x` [...,H,in]. ops/linear.py says what it takes."""
    return Packed("linear", native.describe(x, weight, bias, out), (x, weight, bias, out))


def pack_norm_rope(x: Tensor, steps: RowSteps, out: Tensor) -> Packed:
    return _pack_rows(x, steps, out, starts=None, is_cache=False, offset=0)


def append_rows(cache: Tensor, x: Tensor, steps: RowSteps, starts: Tensor | None, offset: int) -> None:
    _pack_rows(x, steps, cache, starts, is_cache=True, offset=offset)()


def reads_in_place(weight: QuantizedWeight) -> bool:
    """Whether `quantized_linear` takes these blocks: no vector of a row may span two."""
    columns = weight.block[1]
    return columns >= weight.columns or (columns >= _MIN_BLOCK and columns.bit_count() == 1)


def quantized_linear(x: Tensor, weight: QuantizedWeight, bias: Tensor | None, out: Tensor) -> None:
    """`x` has at most four axes."""
    native.call("quantized_linear", native.describe(x, bias, out) + _describe_matrix(weight))


def dequantize(weight: QuantizedWeight, out: Tensor) -> None:
    native.call("dequantize", native.describe(out) + _describe_matrix(weight))


def _pack_rows(x: Tensor, steps: RowSteps, out: Tensor, starts: Tensor | None, is_cache: bool, offset: int) -> Packed:
    tensors = x, steps.weight, steps.bias, steps.cos, steps.sin, out, starts
    numbers = _ROWS.pack(is_cache, offset, steps.rope_start, steps.rope_width, steps.interleaved, steps.eps)
    return Packed("norm_rope", native.describe(*tensors) + numbers, tensors)


def _describe_matrix(weight: QuantizedWeight) -> bytes:
    codes, scales = weight.codes, weight.scales
    row_stride, column_stride = scales.stride()
    return _MATRIX.pack(
        *(codes.data_ptr(), NUMBERS[weight.number], *weight.shape, codes.stride(0)),
        *(scales.data_ptr(), NUMBERS[weight.scale_number or scales.dtype]),
        *(row_stride * scales.itemsize, column_stride * scales.itemsize, *weight.block, weight.divisor),
    )
