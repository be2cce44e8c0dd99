"""Joins `index_scores` and `sparse_attention` to their backward ops, for autograd and for `torch.func`."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd.function import _SingleLevelFunction

from indexcache.ops import backward  # noqa: F401 (it registers the backward ops)
from indexcache.ops.attention import SparseAttention
from indexcache.ops.indexer_ops import IndexScores
from indexcache.ops.library import LIBRARY

_ops = torch.ops.indexcache

Save = Callable[[Any, tuple[Any, ...], Any], None]  # of a context, the op's arguments and its result
Differentiate = Callable[..., dict[str, Tensor]]  # of that context and the result's gradients; by argument name


def attach(op: Any, save: Save, differentiate: Differentiate) -> None:
    """As `torch.library.register_autograd`, whose ops `torch.func.grad` refuses.

    A transform calls an op's autograd kernel once for each of its levels, as it does for torch's own ops. So the node
    must belong to one level, which an ordinary `autograd.Function` does not.
    """
    names = [argument.name for argument in op._schema.arguments]

    def below_autograd(keyset: Any, *arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keyset & torch._C._after_autograd_keyset, *arguments)

    def forward(ctx: Any, keyset: Any, *arguments: Any) -> Any:
        # `apply` has switched gradients off, but the levels further out must record the call too.
        with torch.set_grad_enabled(torch._C._are_functorch_transforms_active()):
            result = below_autograd(keyset, *arguments)
        save(ctx, arguments, result)
        return result

    def backward_pass(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        found = differentiate(ctx, *grads)
        # The dispatcher drops the last arguments where they have their defaults.
        return None, *(found.get(name) for name in names[: len(ctx.needs_input_grad) - 1])

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward_pass)}
    node: Any = type(op.__name__.partition(".")[0].title().replace("_", ""), (_SingleLevelFunction,), methods)

    def kernel(keyset: Any, *arguments: Any) -> Any:
        if not (torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)):
            return below_autograd(keyset, *arguments)
        with enable_single_level_autograd_function():
            return node.apply(keyset, *arguments)

    LIBRARY.impl(op, kernel, "Autograd", with_keyset=True)


def _save_scores(ctx: Any, arguments: tuple[Any, ...], scores: Tensor) -> None:
    call = IndexScores(*arguments)
    ctx.is_plain, ctx.backend = call.block_table is None and not call.int8, call.backend
    ctx.save_for_backward(scores, call.q, call.k, call.weights, call.candidates, call.bias)


def _scores_backward(ctx: Any, grad: Tensor) -> dict[str, Tensor]:
    _require_plain(ctx)
    *saved, bias = ctx.saved_tensors
    inputs, op = (grad, *saved, ctx.backend), _ops.index_scores_backward
    grads = op.default(*inputs) if bias is None else op.bias(*inputs, bias)
    return dict(zip(("q", "k", "weights", "bias"), grads, strict=False))


def _save_attention(ctx: Any, arguments: tuple[Any, ...], outputs: tuple[Tensor, Tensor]) -> None:
    call = SparseAttention(*arguments)
    ctx.is_plain, ctx.scale, ctx.backend = call.block_table is None, call.scale, call.backend
    # The caller may change the outputs in place. Autograd would refuse that, so they are saved without its check.
    is_eager = type(outputs[0]) is Tensor and not torch._C._are_functorch_transforms_active()
    ctx.versions = [_version_of(x) for x in outputs] if is_eager else []
    saved = [x.data for x in outputs] if is_eager else outputs
    ctx.save_for_backward(call.q, call.kv, call.indices, call.sink, call.v, *saved)


def _version_of(tensor: Tensor) -> tuple[Tensor, int]:
    """An empty tensor that shares its count of changes but not its memory, and that count."""
    counter = tensor.detach()
    counter.data = tensor.new_empty(0)
    return counter, counter._version


def _attention_backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> dict[str, Tensor]:
    _require_plain(ctx)
    q, kv, indices, sink, v, out, lse = ctx.saved_tensors
    if any(counter._version != version for counter, version in ctx.versions):
        with torch.no_grad():
            again = SparseAttention(q, kv, indices, ctx.scale, out.shape[-1], sink, ctx.backend, v=v)
            out, lse = _ops.sparse_attention.default(*again)
    inputs = grad_out, grad_lse, q, kv, indices, ctx.scale, sink, out, lse, ctx.backend
    op = _ops.sparse_attention_backward
    grads = dict(zip(("q", "kv", "sink", "v"), op.default(*inputs) if v is None else op.v(*inputs, v), strict=False))
    grad_sink = grads.pop("sink")
    return grads if sink is None else {**grads, "sink": grad_sink.to(sink.dtype)}


def _require_plain(ctx: Any) -> None:
    if not ctx.is_plain:
        raise RuntimeError("a PagedCache and the int8 mode have no gradient; train with plain tensors")


def _save_nothing(ctx: Any, arguments: tuple[Any, ...], result: Any) -> None:
    pass


def _refuse_second_order(ctx: Any, *grads: Tensor) -> NoReturn:
    raise RuntimeError("the indexcache ops have no second derivative")


attach(_ops.index_scores.default, _save_scores, _scores_backward)
attach(_ops.sparse_attention.default, _save_attention, _attention_backward)
for _packet in (_ops.index_scores_backward, _ops.sparse_attention_backward):
    for _overload in _packet.overloads():
        attach(getattr(_packet, _overload), _save_nothing, _refuse_second_order)
