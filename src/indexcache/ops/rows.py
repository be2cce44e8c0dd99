"""A norm, RoPE and a cache's append in one pass over each row. As torch ops they take some twenty calls."""

from typing import NamedTuple

import torch
from torch import Tensor

from indexcache import backends
from indexcache.backends import cpu_layer
from indexcache.backends.gates import Work
from indexcache.backends.row_steps import RowSteps
from indexcache.ops.arguments import INT32_MAX
from indexcache.ops.library import can_skip_dispatcher, kernels_may_serve, op

_DTYPES = (torch.float32, torch.bfloat16)
_WORK = Work(("layer",))
_NORM = "Tensor? weight, Tensor? bias, float eps"
_STEPS = f"{_NORM}, Tensor? cos, Tensor? sin, int rope_start, int rope_width, bool interleaved"
_PLACES = "Tensor? starts, SymInt offset"


def is_served(x: Tensor, steps: RowSteps, backend: str | None) -> bool:
    """Whether the kernel can take these: on the CPU, all fp32 or all bf16, with no gradient to find."""
    may_serve = kernels_may_serve(backend, _WORK, x, steps.weight, steps.bias, steps.cos, steps.sin)
    return may_serve and _misfit(x, steps) is None


def norm_rope(x: Tensor, steps: RowSteps, *, backend: str | None = None) -> Tensor:
    """`steps.apply(x)`, by the kernel if it serves."""
    if not is_served(x, steps, backend):
        return steps.apply(x)
    if not can_skip_dispatcher(x, steps.weight, steps.bias, steps.cos, steps.sin):
        return torch.ops.indexcache.norm_rope.default(x, *steps)
    out = x.new_empty(*x.shape)
    cpu_layer.pack_norm_rope(x, steps, out)()
    return out


def append_rows(cache: Tensor, x: Tensor, steps: RowSteps, *, starts: Tensor | None = None, offset: int = 0) -> None:
    """Stores `steps.apply(x)` in `cache` [B,S,D] or [B,H,S,D], for inputs that are served.

    Token t of row b goes to place `starts[b] + offset + t`, or nowhere if the cache has no such place.
    """
    if can_skip_dispatcher(cache, x, starts, steps.weight, steps.bias, steps.cos, steps.sin):
        AppendRows(cache, x, starts, offset, steps).run()
    else:
        torch.ops.indexcache.append_rows.default(cache, x, starts, offset, *steps)


@op(f"norm_rope(Tensor x, {_STEPS}) -> Tensor", no_grad=True, rest=RowSteps)
class NormRope(NamedTuple):
    x: Tensor
    steps: RowSteps

    def allocate(self) -> Tensor:
        if reason := _misfit(self.x, self.steps):
            raise ValueError(reason)
        return self.x.new_empty(*self.x.shape)

    def run(self) -> Tensor:
        out = self.allocate()
        backends.choose("cpu", out.device, _WORK)  # raises if the kernel is switched off
        cpu_layer.pack_norm_rope(self.x, self.steps, out)()
        return out


@op(f"append_rows(Tensor(a!) cache, Tensor x, {_PLACES}, {_STEPS}) -> ()", rest=RowSteps)
class AppendRows(NamedTuple):
    cache: Tensor
    x: Tensor
    starts: Tensor | None
    offset: int
    steps: RowSteps

    def allocate(self) -> None:
        cache, x, starts, offset, steps = self
        if reason := _misfit(x, steps):
            raise ValueError(reason)
        heads = (1,) if cache.dim() == 4 and x.dim() == 3 else x.shape[2:-1]
        if cache.dim() < 3 or (*cache.shape[:-2], cache.shape[-1]) != (x.shape[0], *heads, x.shape[-1]):
            raise ValueError(f"cache must be [B,S,D] or [B,H,S,D] to match x, not {list(cache.shape)}")
        if cache.dtype != x.dtype or not cache.is_cpu or cache.stride(-1) != 1 or not cache.numel():
            raise ValueError("cache must have contiguous rows, at least one, and the dtype and device of x")
        if starts is not None and not (starts.is_cpu and starts.dtype == torch.int64 and starts.shape == x.shape[:1]):
            raise ValueError("starts must be int64 [B], on the CPU")
        if abs(offset) > INT32_MAX:
            raise ValueError(f"offset must fit in int32, not {offset}")

    def run(self) -> None:
        self.allocate()
        backends.choose("cpu", self.x.device, _WORK)  # raises if the kernel is switched off
        cpu_layer.append_rows(self.cache, self.x, self.steps, self.starts, self.offset)
        torch.autograd.graph.increment_version(self.cache)


def _misfit(x: Tensor, steps: RowSteps) -> str | None:
    """Why the ops cannot take these tensors, or None if they can."""
    weight, bias, _, cos, sin, rope_start, rope_width, _ = steps
    shape, dtype = x.shape, x.dtype
    if dtype not in _DTYPES or not x.is_cpu or len(shape) not in (3, 4) or not 0 < x.numel() <= INT32_MAX:
        return "x must be fp32 or bf16 [B,T,D] or [B,T,H,D] on the CPU, with at least one element and fewer than 2^31"
    for tensor in (weight, bias, cos, sin):
        if tensor is not None and (tensor.dtype != dtype or not tensor.is_cpu):
            return "weight, bias, cos and sin must have the dtype and device of x"
    if weight is not None and not (weight.dim() == 1 and 0 < weight.shape[0] <= shape[-1]):
        return "weight must be [n], for at most all columns of x"
    if bias is not None and (weight is None or bias.shape != weight.shape):
        return "bias must have the shape of weight"
    if not rope_width:
        return None
    if rope_width % 2 or not 0 <= rope_start < rope_start + rope_width <= shape[-1]:
        return "RoPE must take an even number of the columns of x"
    for angles in (cos, sin):
        found = () if angles is None else angles.shape
        if len(found) != 3 or found[0] not in (1, shape[0]) or found[1] != shape[1] or 2 * found[2] < rope_width:
            return "cos and sin must be [B,T,*] or [1,T,*], with a column for each pair"
    return None
