"""Registering ops with torch.library.

Each op is a record of its arguments, in the order of its schema. An argument that is added later goes at the end
and has a default, because exported graphs call the ops by position.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from indexcache import backends
from indexcache.backends.gates import Work
from indexcache.ops import arguments

# Library.define and impl cost a quarter of custom_op's time for each call.
LIBRARY = torch.library.Library("indexcache", "DEF")

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_CPU = torch.device("cpu")
PAGING = "Tensor? block_table, Tensor? requests, str? format"


class Call(Protocol):
    def allocate(self) -> object:
        """Checks the arguments, and returns the outputs unfilled. It is also the op's fake, for tracing."""

    def run(self) -> object:
        """Returns the outputs."""


_Record = TypeVar("_Record", bound=type[Call])


def op(schema: str, *, no_grad: bool = False, rest: type | None = None) -> Callable[[_Record], _Record]:
    """Registers a record as an op. Autograd passes over one that has `no_grad`.

    `rest` is the type of the record's last field, where that gathers all of the remaining arguments.
    """
    name = schema.partition("(")[0]

    def register(record: _Record) -> _Record:
        make: Callable[..., Call] = record if rest is None else _gathering(record, rest)
        LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        LIBRARY.impl(name, lambda *arguments: make(*arguments).run(), "CompositeExplicitAutograd")
        torch.library.register_fake(f"indexcache::{name}", lambda *arguments: make(*arguments).allocate(), lib=LIBRARY)
        if no_grad:
            LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
        return record

    return register


def can_skip_dispatcher(*tensors: Tensor | None, or_cuda: bool = False) -> bool:
    """Whether the dispatcher would only pass the call on, so that its record may be run directly.

    The way through the dispatcher and back into Python costs more than a decode step's kernel does.
    The tensors must be on the CPU, unless the op has GPU kernels too and says `or_cuda`.
    """
    if torch.compiler.is_compiling() or _is_watched():
        return False
    needs_graph = torch.is_grad_enabled()
    for x in tensors:
        if x is None:
            continue
        if type(x) not in _PLAIN_TYPES or not (x.is_cpu or (or_cuda and x.is_cuda)) or x.is_neg() or x._is_zerotensor():
            return False
        if needs_graph and x.requires_grad:
            return False
    return True


def is_inference(*tensors: Tensor | None) -> bool:
    """Whether a kernel with no derivative may stand in for torch's ops: the tensors are plain, and nothing
    differentiates, transforms or compiles the call.
    """
    if torch.compiler.is_compiling() or torch._C._is_tracing() or torch._C._are_functorch_transforms_active():
        return False
    needs_graph = torch.is_grad_enabled()
    for x in tensors:
        if x is None:
            continue
        if type(x) not in _PLAIN_TYPES or x.layout != torch.strided or x.is_nested or (needs_graph and x.requires_grad):
            return False
    return not arguments.in_forward_mode()


def kernels_may_serve(backend: str | None, work: Work, *tensors: Tensor | None) -> bool:
    """Whether a C++ kernel may stand in for torch's ops, should it take the tensors' shapes."""
    if backend not in (None, "cpu") or not is_inference(*tensors) or torch.is_autocast_enabled("cpu"):
        return False
    return backends.refusal("cpu", _CPU, work) is None


def _gathering(record: Any, rest: type) -> Callable[..., Call]:
    own = len(record._fields) - 1
    return lambda *arguments: record(*arguments[:own], rest(*arguments[own:]))


def _is_watched() -> bool:
    """By a mode, a transform, a tracer or the profiler."""
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
    )


def batched(has_batch: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Views of the tensors that have a batch axis."""
    return tensors if has_batch else tuple([tensor.unsqueeze(0) for tensor in tensors])


def batched_or_none(has_batch: bool, *tensors: Tensor | None) -> tuple[Tensor | None, ...]:
    return tensors if has_batch else tuple([None if tensor is None else tensor.unsqueeze(0) for tensor in tensors])


def per_row(bound: Tensor | None, like: Tensor) -> Tensor | None:
    """`starts` or `ends` as [B,T]."""
    return bound if bound is None or bound.dim() == 2 else bound.expand(like.shape[:2])
