"""Ops that are checked once, and then run many times on the same tensors.

A small model's decode step spends longer in Python, checking and packing arguments, than in its kernels.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from indexcache.backends import cpu_layer
from indexcache.backends.gates import Work
from indexcache.backends.row_steps import RowSteps
from indexcache.ops.library import can_skip_dispatcher, kernels_may_serve
from indexcache.ops.linear import Linear
from indexcache.ops.rows import NormRope

_WORK = Work(("linear", "layer"))


def may_run(backend: str | None, *inputs: Tensor) -> bool:
    """Whether prepared ops may serve now. They bypass the dispatcher, so nothing may be watching it."""
    return not torch.is_grad_enabled() and can_skip_dispatcher(*inputs) and kernels_may_serve(backend, _WORK)


class Prepared:
    """A sequence of C++ kernels. Each method adds one, and returns its output, which is filled at every `run`.

    A method raises ValueError if its kernel does not take the arguments.
    """

    def __init__(self) -> None:
        self._calls: list[Callable[[], None]] = []

    def run(self) -> None:
        for call in self._calls:
            call()

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        out = Linear(x, weight, bias).allocate()
        self._calls.append(cpu_layer.pack_linear(x, weight, bias, out))
        return out

    def norm_rope(self, x: Tensor, steps: RowSteps) -> Tensor:
        out = NormRope(x, steps).allocate()
        self._calls.append(cpu_layer.pack_norm_rope(x, steps, out))
        return out
