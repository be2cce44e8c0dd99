"""The backward passes as torch.library knows them, and the step from each to a back end.

Each is an op of its own, so that torch.compile neither unrolls its loops nor looks inside its kernels.
"""

import importlib
from typing import NamedTuple

import torch
from torch import Tensor

from indexcache import backends
from indexcache.backends import fallback, gradients
from indexcache.backends.gates import Work
from indexcache.backends.gradients import AttentionGradients, Kernels, Outputs
from indexcache.backends.interface import Attention, Indexer
from indexcache.cache.keys import Keys
from indexcache.ops import arguments, shapes
from indexcache.ops.attention import SparseAttention
from indexcache.ops.library import batched, batched_or_none, op

_MODULES = {"cpu": "cpu_backward", "triton": "triton.backward_launch"}  # by name, since the second imports Triton
_SCORES = "Tensor grad, Tensor scores, Tensor q, Tensor k, Tensor weights"
_ATTENTION = "Tensor grad_out, Tensor grad_lse, Tensor q, Tensor kv, Tensor indices, float scale, Tensor? sink"
# An op's outputs are fixed, so each backward has an overload that adds the gradient of its optional input.
_THREE, _FOUR = "(Tensor, Tensor, Tensor)", "(Tensor, Tensor, Tensor, Tensor)"


@op(f"index_scores_backward.bias({_SCORES}, Tensor? candidates, str? backend, Tensor bias) -> {_FOUR}")
@op(f"index_scores_backward({_SCORES}, Tensor? candidates=None, str? backend=None) -> {_THREE}")
class ScoresBackward(NamedTuple):
    """Returns the gradients of `q`, `k`, `weights` and, if it is given, `bias`."""

    grad: Tensor
    scores: Tensor
    q: Tensor
    k: Tensor
    weights: Tensor
    candidates: Tensor | None = None
    backend: str | None = None
    bias: Tensor | None = None

    def allocate(self) -> tuple[Tensor, ...]:
        self._check()
        return tuple(x.new_empty(x.shape) for x in self._inputs())

    def run(self) -> tuple[Tensor, ...]:
        self._check()
        has_batch = self.q.dim() == 4
        grad, scores, q, weights = batched(has_batch, self.grad, self.scores, self.q, self.weights)
        bias, candidates = batched_or_none(has_batch, self.bias, self.candidates)
        keys = Keys(self.k).normalised(q, has_batch)
        indexer = Indexer(q, keys, weights, starts=None, ends=None, int8=False, bias=bias, candidates=candidates)
        work = Work(("backward",), queries=q.shape[1], row_bytes=q.shape[-1] * keys.operand(q).itemsize)
        is_empty = not scores.numel() or keys.is_empty
        kernels = gradients if is_empty else kernels_for(self.backend, q.device, work)
        return tuple(map(_like, self._inputs(), kernels.index_scores(grad, scores, indexer)))

    def _inputs(self) -> list[Tensor]:
        return [x for x in (self.q, self.k, self.weights, self.bias) if x is not None]

    def _check(self) -> None:
        q, candidates = self.q, self.candidates
        keys = shapes.check_indexer(Indexer(q, Keys(self.k), self.weights, None, None, False, self.bias, candidates))
        shape = (*q.shape[:-2], keys if candidates is None else candidates.shape[-1])
        _check_outputs(shape, torch.float32, q.device, grad=self.grad, scores=self.scores)


@op(f"sparse_attention_backward.v({_ATTENTION}, Tensor? out, Tensor? lse, str? backend, Tensor v) -> {_FOUR}")
@op(f"sparse_attention_backward({_ATTENTION}, Tensor? out=None, Tensor? lse=None, str? backend=None) -> {_THREE}")
class AttentionBackward(NamedTuple):
    """Returns the gradients of `q`, `kv`, `sink` (in fp32, even without one) and, if it is given, `v`.

    A graph that was exported without `out` and `lse` gets the PyTorch backward, which recomputes them.
    """

    grad_out: Tensor
    grad_lse: Tensor
    q: Tensor
    kv: Tensor
    indices: Tensor
    scale: float
    sink: Tensor | None
    out: Tensor | None = None
    lse: Tensor | None = None
    backend: str | None = None
    v: Tensor | None = None

    def allocate(self) -> tuple[Tensor, ...]:
        self._check()
        q, kv, v = self.q, self.kv, self.v
        grads = q.new_empty(q.shape), kv.new_empty(kv.shape), self.grad_lse.new_empty(q.shape[-2])
        return grads if v is None else (*grads, v.new_empty(v.shape))

    def run(self) -> tuple[Tensor, ...]:
        self._check()
        found = self._differentiate()
        grad_sink = self.grad_lse.new_zeros(self.q.shape[-2]) if found.sink is None else found.sink
        grads = _like(self.q, found.q), _like(self.kv, found.kv), grad_sink
        return grads if self.v is None or found.v is None else (*grads, _like(self.v, found.v))

    def _differentiate(self) -> AttentionGradients:
        forward = SparseAttention(self.q, self.kv, self.indices, self.scale, None, self.sink, self.backend, v=self.v)
        attention, has_batch = forward.for_backend(), self.q.dim() == 4
        q, keys, indices = attention.q, attention.keys, attention.indices
        grads = Outputs(*batched(has_batch, self.grad_out, self.grad_lse))
        if self.out is None or self.lse is None or not indices.numel() or keys.is_empty:
            return gradients.sparse_attention(grads, None, attention)

        width = max(q.shape[-1], grads.out.shape[-1])
        work = Work(("backward",), indices.shape[-1], q.shape[1], width * attention.operand.itemsize)
        saved = Outputs(*batched(has_batch, self.out, self.lse))
        return kernels_for(self.backend, q.device, work).sparse_attention(grads, saved, attention)

    def _check(self) -> None:
        q = self.q
        given = Attention(q, Keys(self.kv), self.indices, self.scale, self.sink, self.v)
        v_dim = shapes.check_attention(given, self.grad_out.shape[-1] if self.grad_out.dim() else None)
        _check_outputs((*q.shape[:-1], v_dim), q.dtype, q.device, grad_out=self.grad_out, out=self.out)
        _check_outputs(tuple(q.shape[:-1]), torch.float32, q.device, grad_lse=self.grad_lse, lse=self.lse)


def kernels_for(backend: str | None, device: torch.device, work: Work) -> Kernels:
    """PyTorch's, where the back end has none or a gate bars them. One that is named does not fall back to those."""
    name = backend or backends.automatic(device, work)
    if backends.refusal(name, device, work) or name not in _MODULES:
        return gradients
    own = importlib.import_module(f"indexcache.backends.{_MODULES[name]}")
    return own if backend else fallback.WithFallback(name, own, gradients, device.type)


def _like(given: Tensor, gradient: Tensor) -> Tensor:
    return gradient.view(given.shape).to(given.dtype)


def _check_outputs(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, **named: Tensor | None) -> None:
    """Those of a forward pass, or their gradients."""
    for name, tensor in named.items():
        if tensor is None:
            continue
        arguments.tensors(**{name: tensor})
        if tensor.dtype != dtype:
            raise TypeError(f"{name} must have dtype {dtype}, not {tensor.dtype}")
        if tensor.shape != shape or tensor.device != device:
            found = f"{list(tensor.shape)} on {tensor.device}"
            raise ValueError(f"{name} must have shape {list(shape)} on {device} to match the inputs, not {found}")
