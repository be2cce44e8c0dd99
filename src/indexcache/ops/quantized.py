"""Linear layers whose weights stay quantised in memory.

A few tokens are multiplied by the codes where they lie. For more, the matrix is widened a tile at a time.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from indexcache import backends
from indexcache.backends import cpu_layer, widened
from indexcache.backends.gates import Work
from indexcache.cache.weights import QuantizedWeight
from indexcache.ops import arguments, shapes
from indexcache.ops.library import LIBRARY, can_skip_dispatcher, op

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_WORK = Work(("linear",))
# Without the C++ kernels, each tile costs some launches, so there are few. One takes up to 640 MiB while it is widened.
_LARGE_TILE = 1 << 26
_WEIGHT = "Tensor codes, str number, int columns, Tensor scales, int[] block, str? scale_number, float divisor"


def dequantize(weight: QuantizedWeight, dtype: torch.dtype, *, backend: str | None = None) -> Tensor:
    """The [out,in] matrix, with the bits of `weight.decode().to(dtype)`, but for which NaN a NaN is."""
    arguments.tensors(codes=weight.codes, scales=weight.scales)
    if can_skip_dispatcher(weight.codes, weight.scales):
        return Dequantize(dtype, backend, weight).run()
    return torch.ops.indexcache.dequantize.default(dtype, backend, *weight._replace(scales=weight.scales.detach()))


def quantized_linear(
    x: Tensor, weight: QuantizedWeight, bias: Tensor | None = None, *, backend: str | None = None
) -> Tensor:
    """[...,out] from `x` [...,in], in the dtype of `x` or of autocast. Differentiable in `x` and `bias`.

    Sums are taken in fp32 or wider. A weight may or may not be rounded to the dtype of `x` first.
    """
    arguments.differentiable(x=x)
    if bias is not None:
        arguments.differentiable(bias=bias)
    if torch._C._is_any_autocast_enabled() and x.dtype in _FLOATS and torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
        x, bias = x.to(dtype), None if bias is None else bias.to(dtype)
    if can_skip_dispatcher(x, bias, weight.codes, weight.scales):
        return QuantizedLinear(x, bias, backend, weight).run()
    return torch.ops.indexcache.quantized_linear.default(x, bias, backend, *weight)


@op(f"dequantize(ScalarType dtype, str? backend, {_WEIGHT}) -> Tensor", rest=QuantizedWeight)
class Dequantize(NamedTuple):
    dtype: torch.dtype
    backend: str | None
    weight: QuantizedWeight

    def allocate(self) -> Tensor:
        shapes.check_quantized(self.weight)
        if not self.dtype.is_floating_point:
            raise TypeError(f"dtype must be a floating one, not {self.dtype}")
        return self.weight.codes.new_empty(self.weight.shape, dtype=self.dtype)

    def run(self) -> Tensor:
        out = self.allocate()
        if _is_native(self.backend, self.weight, self.dtype):
            cpu_layer.dequantize(self.weight, out)
        else:
            for rows, tile in self.weight.tiles(_LARGE_TILE):
                out[rows] = tile.decode()
        return out


@op(f"quantized_linear(Tensor x, Tensor? bias, str? backend, {_WEIGHT}) -> Tensor", rest=QuantizedWeight)
class QuantizedLinear(NamedTuple):
    x: Tensor
    bias: Tensor | None
    backend: str | None
    weight: QuantizedWeight

    def allocate(self) -> Tensor:
        x, bias, _, weight = self
        shapes.check_quantized(weight)
        shapes.check_linear(x, weight.shape, bias, like=weight.codes)
        return x.new_empty(*x.shape[:-1], weight.codes.shape[0])

    def run(self) -> Tensor:
        out = self.allocate()
        x, bias, backend, weight = self
        is_native = _is_native(backend, weight, x.dtype)
        if is_native and 0 < x.numel() < widened.MIN_TOKENS * weight.columns and cpu_layer.reads_in_place(weight):
            cpu_layer.quantized_linear(x if x.dim() <= 4 else x.flatten(0, -2), weight, bias, out.view(-1))
        elif out.numel():
            widen, elements = (cpu_layer.dequantize, widened.TILE_ELEMENTS) if is_native else (_decode, _LARGE_TILE)
            widened.linear(x, weight.tiles(elements), widen, bias, out)
        return out


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, _, ctx.backend, *weight = inputs
    ctx.weight = QuantizedWeight(*weight)
    ctx.save_for_backward(ctx.weight.codes, ctx.weight.scales)  # so that a change to them is noticed


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    codes, scales = ctx.saved_tensors
    weight = ctx.weight._replace(codes=codes, scales=scales)
    by_token = grad.reshape(grad.shape[:-1].numel(), grad.shape[-1])
    grad_x = None
    if ctx.needs_input_grad[0]:
        operand = widened.operand(grad)
        total = grad.new_zeros(len(by_token), weight.columns, dtype=torch.promote_types(grad.dtype, torch.float32))
        for rows, tile in weight.tiles(widened.TILE_ELEMENTS if grad.is_cpu else _LARGE_TILE):
            total = total + by_token[:, rows].to(operand) @ dequantize(tile, operand, backend=ctx.backend)
        grad_x = total.to(grad.dtype).view(*grad.shape[:-1], weight.columns)
    grad_bias = by_token.sum(0) if ctx.needs_input_grad[1] else None
    return grad_x, grad_bias, *[None] * (len(ctx.needs_input_grad) - 2)


torch.library.register_autograd("indexcache::quantized_linear", _backward, setup_context=_save, lib=LIBRARY)


def _is_native(backend: str | None, weight: QuantizedWeight, dtype: torch.dtype) -> bool:
    """What the kernels do not serve goes by the specification, on any device."""
    codes = weight.codes
    if backend is None:
        backend = backends.automatic(codes.device, _WORK)
    else:
        backends.choose(backend, codes.device, _WORK)
    has_numbers = dtype in _FLOATS and (weight.scale_number is not None or weight.scales.dtype in _FLOATS)
    return backend == "cpu" and has_numbers and codes.numel() > 0 and weight.columns > 0


def _decode(tile: QuantizedWeight, out: Tensor) -> None:
    out.copy_(tile.decode())
