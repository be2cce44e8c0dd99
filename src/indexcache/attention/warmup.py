"""The dense warm-up, in which a layer attends to every row that it sees, so that its indexer learns about them all."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from indexcache.attention.call import AttentionCall
from indexcache.attention.indexing import between
from indexcache.attention.positions import Positions
from indexcache.backends import widened
from indexcache.backends.tiles import spans

MAX_ELEMENTS = 1 << 23  # logits at a time, for all heads, unless a few queries need more
_STUDENT_HEADS = 24  # the temporaries of the loss take as much as so many more heads
MAX_QUERIES = 128  # a run is worked out as wide as its last query sees, so a short one wastes less
_MIN_QUERIES = 16

Weights = Callable[[int], Tensor]  # as `AttentionCall.weights`


class WarmupAttention(NamedTuple):
    positions: Positions
    tokens_per_key: int  # of the indexer

    def attend(self, call: AttentionCall, teach: Callable[[AttentionCall, Weights], None]) -> Tensor:
        """`teach` gets each run of queries. After a window's, its weight s is that of position s.

        A run leaves nothing behind, not even a node of the graph. Small survivors would break up the freed memory.
        """
        kv = call.kv
        assert isinstance(kv.keys, Tensor)
        assert isinstance(kv.values, Tensor | None)
        inputs = call.q, kv.keys, kv.values, kv.sink
        has_gradient = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)
        is_plain = kv.values is None and kv.sink is None and not kv.window and call.plan.options.backend is None
        attend_part = self._attend_by_products if is_plain and not has_gradient else self._attend_by_lists

        out = call.q.new_empty((*call.q.shape[:3], kv.v_dim or (kv.keys if kv.values is None else kv.values).shape[-1]))
        with torch.no_grad():
            for local, part in self.parts(call):
                out[:, local], weights = attend_part(part)
                teach(part, weights)
        return _Recomputed.apply(self, call, out, *inputs) if has_gradient else out

    def parts(self, call: AttentionCall) -> Iterator[tuple[slice, AttentionCall]]:
        """The call as shorter runs of queries. Of their indices, only a window's are left."""
        batch, length, heads, _ = call.q.shape
        per_query = batch * (heads + _STUDENT_HEADS) * self._width(call)
        step = min(MAX_QUERIES, max(_MIN_QUERIES, MAX_ELEMENTS // per_query))
        window = call.indices[..., : call.kv.window]
        for local, q in zip(spans(length, step), call.q.split(step, 1), strict=True):
            span = slice(call.span.start + local.start, call.span.start + local.stop)
            yield local, call._replace(span=span, q=q, indices=window[:, local])

    def _attend_by_lists(self, part: AttentionCall) -> tuple[Tensor, Weights]:
        listed = self.with_every_row(part)
        return listed.run()[0], listed.weights

    def _width(self, part: AttentionCall) -> int:
        """The positions that the queries may see, in whole keys of the indexer."""
        return -(-self.positions.bound_before(part.span.stop) // self.tokens_per_key) * self.tokens_per_key

    def with_every_row(self, part: AttentionCall) -> AttentionCall:
        kv, positions, size = part.kv, self.positions, self.tokens_per_key
        starts, ends = positions.starts[:, part.span], positions.ends[:, part.span]
        if not kv.window:
            return part._replace(indices=positions.to_slots(between(starts, ends, self._width(part))).to(part.q.device))
        compressed = between(starts // size, ends // size, self._width(part) // size).to(part.q.device)
        return part._replace(
            indices=torch.cat([part.indices, (compressed + kv.window_rows).where(compressed >= 0, -1)], -1)
        )

    def _attend_by_products(self, part: AttentionCall) -> tuple[Tensor, Weights]:
        """For latent rows. All queries meet the same ones, so two matrix products beat gathering them for each query,
        and leave the weights behind. The logits are rounded to the model's dtype, as in stock's eager attention.
        """
        kv, positions, span, width = part.kv, self.positions, part.span, self._width(part)
        assert isinstance(kv.keys, Tensor)
        dtype, device = widened.operand(part.q), part.q.device
        q, rows = part.q.to(dtype), positions.in_order(kv.keys)[:, :width].to(dtype)
        logits = torch.baddbmm(q.new_empty(()), q.flatten(1, 2), rows.mT, beta=0, alpha=kv.scale)
        logits = logits.unflatten(1, q.shape[1:3])

        first_hidden = span.start if positions.is_unpadded() else 0  # every query sees the rows before it
        bounds = (positions.starts[:, span] - first_hidden, positions.ends[:, span] - first_hidden)
        is_hidden = between(*bounds, rows.shape[1] - first_hidden).to(device) < 0
        logits[..., first_hidden:].masked_fill_(is_hidden[:, :, None], torch.finfo(logits.dtype).min)
        attention = logits.softmax(-1, dtype=logits.dtype)
        if not positions.is_unpadded():
            attention *= positions.valid[:, span, None, None].to(device)
        out = torch.bmm(attention.flatten(1, 2), rows[..., : kv.v_dim]).unflatten(1, q.shape[1:3])

        def weights(lists: int) -> Tensor:
            return functional.pad(attention.sum(2, keepdim=True).float(), (0, width - rows.shape[1]))

        return out, weights


class _Recomputed(torch.autograd.Function):
    """Gives `out` a backward pass that lists the rows again, since all the lists together are quadratic."""

    @staticmethod
    def forward(ctx: Any, dense: WarmupAttention, call: AttentionCall, out: Tensor, *inputs: Tensor | None) -> Tensor:
        nothing = out.new_empty(0)  # tensors are saved only where gradient checkpointing can discard them
        ctx.dense = dense
        ctx.call = call._replace(q=nothing, indices=nothing, kv=call.kv._replace(keys=nothing, values=None, sink=None))
        ctx.save_for_backward(call.indices, *inputs)
        return out.view_as(out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        indices, q, *rows = ctx.saved_tensors
        keys, values, sink = leaves = [None if x is None else x.detach().requires_grad_() for x in rows]
        call = ctx.call._replace(q=q, indices=indices, kv=ctx.call.kv._replace(keys=keys, values=values, sink=sink))
        grad_q, sums = (
            torch.empty_like(q),
            {x: torch.zeros_like(x, dtype=torch.float32) for x in leaves if x is not None},
        )
        for local, part in ctx.dense.parts(call):
            part = ctx.dense.with_every_row(part._replace(q=part.q.detach().requires_grad_()))
            with torch.enable_grad():
                grad_q[:, local], *terms = torch.autograd.grad(part.run()[0], [part.q, *sums], grad[:, local])
            for total, term in zip(sums.values(), terms, strict=True):
                total += term
        return None, None, None, grad_q, *(None if x is None else sums[x] for x in leaves)
