"""The dense warm-up, in which a layer attends to every row that it sees, so that its indexer learns about them all."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from indexcache.attention.call import AttentionCall
from indexcache.attention.indexing import between
from indexcache.attention.positions import Positions
from indexcache.attention.recompute import recomputed
from indexcache.backends import widened
from indexcache.backends.tiles import spans

MAX_ELEMENTS = 1 << 24  # logits at a time, for all heads, unless a few queries need more
MAX_QUERIES = 128  # a run is worked out as wide as its last query sees, so a short one wastes less
_MIN_QUERIES = 16

Weights = Callable[[int], Tensor]  # as `AttentionCall.weights`


class DenseAttention(NamedTuple):
    positions: Positions
    tokens_per_key: int  # of the indexer

    def parts(self, call: AttentionCall) -> Iterator[AttentionCall]:
        """The call as shorter runs of queries. Of their indices, only a window's are left."""
        batch, length, heads, _ = call.q.shape
        step = min(MAX_QUERIES, max(_MIN_QUERIES, MAX_ELEMENTS // (batch * heads * self._width(call))))
        window = call.indices[..., : call.kv.window]
        for local, q in zip(spans(length, step), call.q.split(step, 1), strict=True):
            span = slice(call.span.start + local.start, call.span.start + local.stop)
            yield call._replace(span=span, q=q, indices=window[:, local])

    def attend(self, part: AttentionCall) -> tuple[Tensor, Weights]:
        """The output, and the means to get the weights. After a window's, weight s is that of position s."""
        kv = part.kv
        tensors = part.q, kv.keys, kv.values, kv.sink
        if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in tensors):
            # All the lists of rows together are quadratic in the length, so the backward pass makes them again.
            out = recomputed(lambda part: self._with_every_row(part).run()[0], part)
            return out, lambda lists: self._with_every_row(part).weights(lists)
        if kv.values is None and kv.sink is None and not kv.window and part.plan.options.backend is None:
            return self._attend_by_products(part)
        listed = self._with_every_row(part)
        return listed.run()[0], listed.weights

    def _width(self, part: AttentionCall) -> int:
        """The positions that the queries may see, in whole keys of the indexer."""
        return -(-(self.positions.max_past + part.span.stop) // self.tokens_per_key) * self.tokens_per_key

    def _with_every_row(self, part: AttentionCall) -> AttentionCall:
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

        return out.to(part.q.dtype), weights
