"""Linear layers on the CPU, where torch's are slow. Whatever our kernels do not serve is left to torch.

Once attention is sparse, a decode step is mostly reading weights, and torch's product of a matrix with a few
vectors reaches a third to a half of the memory's bandwidth. For a prompt, its bf16 product runs at a fifth of fp32's
rate on a CPU without bf16 instructions.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from indexcache import backends
from indexcache.backends import cpu_layer, widened
from indexcache.backends.gates import Work
from indexcache.ops import arguments
from indexcache.ops.library import can_skip_dispatcher, kernels_may_serve, op

MIN_WEIGHTS = 1 << 15  # for a smaller matrix, the call costs more than it saves
MAX_TOKENS = 4  # kMaxVectors in csrc/layer_kernels.h

_DTYPES = (torch.float32, torch.bfloat16)
_WORK = Work(("linear",))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, backend: str | None = None) -> Tensor:
    """As `torch.nn.functional.linear`: [...,out] from `x` [...,in], `weight` [out,in] and `bias` [out].

    The kernel takes up to four tokens in fp32 or bf16, with gradients off and at least `MIN_WEIGHTS` weights.
    In bf16 on a CPU without its instructions it takes sixteen, and for more the weight is widened a tile at a time.

    >>> import torch
    >>> from indexcache.ops.linear import linear
    >>> linear(torch.ones(1, 3), torch.ones(2, 3))
    tensor([[3., 3.]])
    """
    if _may_serve(x, weight, bias, backend, weight_axes=2):
        if _misfit(x, weight, bias) is None and _suits_kernel(x, weight.shape[1]):
            return _run(x, weight, bias)
        if _is_slow_in_torch(x, weight, bias) and x.shape[-1:] == weight.shape[1:]:
            out = _new_output(x, weight)
            widened.linear(x, widened.row_tiles(weight), lambda tile, wide: wide.copy_(tile), bias, out)
            return out
    return functional.linear(x, weight, bias)


def per_head(x: Tensor, matrices: Tensor, *, backend: str | None = None) -> Tensor:
    """[B,T,H,out] from `x` [B,T,H,in] and one matrix for each head, `matrices` [H,out,in].

    >>> import torch
    >>> from indexcache.ops.linear import per_head
    >>> per_head(torch.ones(1, 1, 4, 3), torch.ones(4, 2, 3)).shape
    torch.Size([1, 1, 4, 2])
    """
    may_serve = _may_serve(x, matrices, None, backend, weight_axes=3)
    if may_serve and _misfit(x, matrices, None) is None and _suits_kernel(x, x.shape[-2:].numel()):
        return _run(x, matrices, None)
    by_head = x.flatten(0, 1).transpose(0, 1)
    is_slow = may_serve and _is_slow_in_torch(x, matrices, None)
    products = widened.bmm(by_head, matrices.mT) if is_slow else torch.bmm(by_head, matrices.mT)
    return products.transpose(0, 1).unflatten(0, x.shape[:2])


def is_served(x: Tensor, weight: Tensor, backend: str | None) -> bool:
    """Whether `linear` does better than torch for tokens like `x`, and matrices like `weight` [...,out,in]."""
    if not _may_serve(x, weight, None, backend, weight.dim()) or x.dtype not in _DTYPES or x.dtype != weight.dtype:
        return False
    return x.is_cpu and (x.numel() <= MAX_TOKENS * x.shape[-1] or _is_slow_in_torch(x, weight, None))


@op("linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor", no_grad=True)
class Linear(NamedTuple):
    """The C++ kernel as an op. `weight` is [out,in] for `x` [...,in], or [H,out,in] for `x` [...,H,in]."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None

    def allocate(self) -> Tensor:
        if reason := _misfit(*self):
            raise ValueError(reason)
        return _new_output(self.x, self.weight)

    def run(self) -> Tensor:
        out = self.allocate()
        backends.choose("cpu", out.device, _WORK)  # raises if the kernel is switched off
        cpu_layer.pack_linear(*self, out)()
        return out


def _run(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For inputs that have been checked."""
    if not can_skip_dispatcher(x, weight, bias):
        return torch.ops.indexcache.linear.default(x, weight, bias)
    out = _new_output(x, weight)
    cpu_layer.pack_linear(x, weight, bias, out)()
    return out


def _new_output(x: Tensor, weight: Tensor) -> Tensor:
    *tokens, _ = x.shape
    return x.new_empty(*tokens, weight.shape[-2])


def _may_serve(x: Tensor, weight: Tensor, bias: Tensor | None, backend: str | None, weight_axes: int) -> bool:
    if torch.is_grad_enabled() or not kernels_may_serve(backend, _WORK, x, weight, bias):
        return False
    return weight.dim() == weight_axes and weight.numel() >= MIN_WEIGHTS


def _suits_kernel(x: Tensor, token_elements: int) -> bool:
    return x.numel() <= MAX_TOKENS * token_elements or widened.operand(x) != x.dtype


def _is_slow_in_torch(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    has_bias_of_its_kind = bias is None or (bias.dtype == x.dtype and bias.shape == weight.shape[:1])
    is_bf16 = x.dtype == weight.dtype == torch.bfloat16 and has_bias_of_its_kind
    return is_bf16 and weight.is_cpu and widened.operand(x) != x.dtype


def _misfit(x: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    """Why the op cannot take these tensors, or None if it can."""
    x_shape, shape, dtype = x.shape, weight.shape, x.dtype
    if dtype not in _DTYPES or weight.dtype != dtype or not (x.is_cpu and weight.is_cpu):
        return "x and weight must be on the CPU, and both fp32 or both bf16"
    if len(shape) not in (2, 3) or not 0 < weight.numel() <= arguments.INT32_MAX:
        return "weight must be [out,in] or [H,out,in], with at least one element and fewer than 2^31"
    if not len(shape) - 1 <= len(x_shape) <= 4:
        return "x must be [...,in] or [...,H,in], with at most four axes"
    if x_shape[-1] != shape[-1] or (len(shape) == 3 and x_shape[-2] != shape[0]):
        return "x must be [...,in] or [...,H,in] to match weight"
    token_elements = weight.numel() // shape[-2]
    if not 0 < x.numel() < widened.MIN_TOKENS * token_elements:
        return "x must hold one to sixteen tokens"
    if bias is not None and (bias.dtype != dtype or not bias.is_cpu or bias.shape != shape[-2:-1]):
        return "bias must be [out], with the dtype and device of x"
    if weight.stride(-1) != 1 and (weight.stride(-2) != 1 or bias is not None):
        return "weight must have contiguous rows, or contiguous columns and no bias"
    return None
