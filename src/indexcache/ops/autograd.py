"""Gradients of `index_scores` and `sparse_attention`, for every back end.

Each backward is an op of its own, so that torch.compile does not unroll its loop over tiles.
"""

from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from indexcache.backends import gradients
from indexcache.backends.interface import Attention, Indexer
from indexcache.cache.keys import Keys
from indexcache.ops.attention import SparseAttention
from indexcache.ops.indexing import IndexScores
from indexcache.ops.library import LIBRARY, batched, batched_or_none, define

_ops = torch.ops.indexcache


def register() -> None:
    """An op's outputs are fixed, so each backward has an overload that adds the gradient of its optional input."""
    scores = "Tensor grad, Tensor scores, Tensor q, Tensor k, Tensor weights, Tensor? candidates"
    attention = "Tensor grad_out, Tensor grad_lse, Tensor q, Tensor kv, Tensor indices, float scale, Tensor? sink"
    three, four = "(Tensor, Tensor, Tensor)", "(Tensor, Tensor, Tensor, Tensor)"
    define(f"index_scores_backward({scores}=None) -> {three}", ScoresBackward)
    define(f"index_scores_backward.bias({scores}, Tensor bias) -> {four}", ScoresBackward)
    define(f"sparse_attention_backward({attention}) -> {three}", AttentionBackward)
    define(f"sparse_attention_backward.v({attention}, Tensor v) -> {four}", AttentionBackward)

    attach = torch.library.register_autograd
    attach("indexcache::index_scores", _scores_backward, setup_context=_save_scores, lib=LIBRARY)
    attach("indexcache::sparse_attention", _attention_backward, setup_context=_save_attention, lib=LIBRARY)
    for name, overload in (("index_scores_backward", "bias"), ("sparse_attention_backward", "v")):
        attach(f"indexcache::{name}", _refuse_second_order, lib=LIBRARY)
        attach(f"indexcache::{name}.{overload}", _refuse_second_order, lib=LIBRARY)


class ScoresBackward(NamedTuple):
    """Returns the gradients of `q`, `k`, `weights` and, if it is given, `bias`."""

    grad: Tensor
    scores: Tensor
    q: Tensor
    k: Tensor
    weights: Tensor
    candidates: Tensor | None = None
    bias: Tensor | None = None

    def allocate(self) -> tuple[Tensor, ...]:
        return tuple(x.new_empty(x.shape) for x in self._inputs())

    def run(self) -> tuple[Tensor, ...]:
        has_batch = self.q.dim() == 4
        grad, scores, q, k, weights = batched(has_batch, self.grad, self.scores, self.q, self.k, self.weights)
        bias, candidates = batched_or_none(has_batch, self.bias, self.candidates)
        indexer = Indexer(q, Keys(k), weights, starts=None, ends=None, int8=False, bias=bias, candidates=candidates)
        grads = gradients.index_scores(grad, scores, indexer)
        return tuple(g.view(x.shape).to(x.dtype) for g, x in zip(grads, self._inputs(), strict=False))

    def _inputs(self) -> list[Tensor]:
        return [x for x in (self.q, self.k, self.weights, self.bias) if x is not None]


class AttentionBackward(NamedTuple):
    """Returns the gradients of `q`, `kv`, `sink` (in fp32, even without one) and, if it is given, `v`."""

    grad_out: Tensor
    grad_lse: Tensor
    q: Tensor
    kv: Tensor
    indices: Tensor
    scale: float
    sink: Tensor | None
    v: Tensor | None = None

    def allocate(self) -> tuple[Tensor, ...]:
        q, kv, v = self.q, self.kv, self.v
        grads = q.new_empty(q.shape), kv.new_empty(kv.shape), self.grad_lse.new_empty(q.shape[-2])
        return grads if v is None else (*grads, v.new_empty(v.shape))

    def run(self) -> tuple[Tensor, ...]:
        has_batch = self.q.dim() == 4
        grad_out, grad_lse = batched(has_batch, self.grad_out, self.grad_lse)
        q, kv, indices = batched(has_batch, self.q, self.kv, self.indices)
        attention = Attention(q, Keys(kv), indices, self.scale, self.sink, *batched_or_none(has_batch, self.v))
        grad_q, grad_kv, grad_sink, grad_v = gradients.sparse_attention(grad_out, grad_lse, attention)
        grads = grad_q.view(self.q.shape), grad_kv.view(self.kv.shape).to(kv.dtype), grad_sink
        return grads if self.v is None else (*grads, grad_v.view(self.v.shape).to(self.v.dtype))


def _save_scores(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    call = IndexScores(*inputs)
    ctx.is_plain = call.block_table is None and not call.int8
    ctx.save_for_backward(output, call.q, call.k, call.weights, call.candidates, call.bias)


def _scores_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    _require_plain(ctx)
    *saved, bias = ctx.saved_tensors
    backward = _ops.index_scores_backward
    grads = backward.default(grad, *saved) if bias is None else backward.bias(grad, *saved, bias)
    return _for_each_input(ctx, IndexScores._fields, dict(zip(("q", "k", "weights", "bias"), grads, strict=False)))


def _save_attention(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    call = SparseAttention(*inputs)
    ctx.is_plain, ctx.scale = call.block_table is None, call.scale
    ctx.save_for_backward(call.q, call.kv, call.indices, call.sink, call.v)


def _attention_backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
    _require_plain(ctx)
    q, kv, indices, sink, v = ctx.saved_tensors
    inputs, backward = (grad_out, grad_lse, q, kv, indices, ctx.scale, sink), _ops.sparse_attention_backward
    found = backward.default(*inputs) if v is None else backward.v(*inputs, v)
    grads = dict(zip(("q", "kv", "sink", "v"), found, strict=False))
    grads["sink"] = None if sink is None else grads["sink"].to(sink.dtype)
    return _for_each_input(ctx, SparseAttention._fields, grads)


def _for_each_input(ctx: Any, names: tuple[str, ...], grads: dict[str, Tensor]) -> tuple[Tensor | None, ...]:
    """The dispatcher drops the last arguments where they have their defaults."""
    return tuple(grads.get(name) for name in names[: len(ctx.needs_input_grad)])


def _require_plain(ctx: Any) -> None:
    if not ctx.is_plain:
        raise RuntimeError("a PagedCache and the int8 mode have no gradient; train with plain tensors")


def _refuse_second_order(ctx: Any, *grads: Tensor) -> NoReturn:
    raise RuntimeError("the indexcache ops have no second derivative")
