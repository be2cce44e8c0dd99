"""One Full layer's indexer in one forward pass, learning from the attention of the layers that it serves.

The loss and its gradient with respect to the indexer's queries, keys and head weights are both found in the forward
pass, a run of tokens at a time. Only that gradient is kept for the backward pass, so memory is linear in the length.
"""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, distributed

from indexcache.attention import kl
from indexcache.attention.call import AttentionCall
from indexcache.attention.indexing import IndexerQuery, Indexing, between

# Up to so many keys, or for selected ones, the teachers' weights are added up and the indexer scores once for them all.
# That sum has a number for each query and key, so beyond this it scores once for each teacher.
MAX_SUMMED_KEYS = 2048

Objective = Callable[[Tensor, Tensor], Tensor]  # of scores and attention, as `kl.cross_entropy`


class Student:
    def __init__(
        self,
        indexing: Indexing,
        query: IndexerQuery,
        *,
        selected: Tensor | None,
        teachers: Sequence[int],
        token_weights: Tensor,
        objective: Objective,
    ) -> None:
        """It learns about the `selected` keys, or about all that it sees. `query` is that of every token."""
        outputs = query.q, query.weights, indexing.keys
        self.loss = token_weights.new_zeros(())  # the mean over the teachers, summed with `token_weights` [B,T]
        self.gradients = [  # of that, for each of `outputs`. A key's is a sum over all the runs of queries.
            torch.zeros_like(x, dtype=torch.float32 if x is indexing.keys else None) if x.requires_grad else None
            for x in outputs
        ]
        self._q, self._weights, self._keys = (x.detach() for x in outputs)
        self._indexing = dataclasses.replace(indexing, keys=self._keys)
        self.lists = indexing.lists
        self._selected, self._teachers, self._objective = selected, teachers, objective
        self._shares = token_weights[..., None] / (len(teachers) * indexing.lists)
        self._summed: Tensor | None = None  # [B,T,lists,n]

    def is_last(self, call: AttentionCall) -> bool:
        return call.plan.layer == self._teachers[-1] and call.span.stop == self._q.shape[1]

    @torch.no_grad()
    def learn(self, call: AttentionCall, weights: Tensor) -> None:
        """From `call.weights` for a run of a teacher's queries. They list the student's keys in their order."""
        span, indexing = call.span, self._indexing
        columns = None if self._selected is None else indexing.keys_of(self._selected, span)
        width = indexing.keys_before(span.stop) if columns is None else columns.shape[-1]
        target, shares = kl.normalised(self._by_key(call, weights, width)), self._shares[:, span]
        self.loss += (kl.negentropy(target) * shares).sum()
        target *= shares[..., None]

        can_sum = self._selected is not None or self._keys.shape[1] <= MAX_SUMMED_KEYS
        if can_sum and call.plan.layer != self._teachers[-1]:
            if self._summed is None:
                most = self._keys.shape[1] if self._selected is None else width
                self._summed = target.new_zeros((*self._q.shape[:2], indexing.lists, most))
            self._summed[:, span, :, :width] += target
            return
        if self._summed is not None:
            target += self._summed[:, span, :, :width]
        self.loss += self._score(span, columns, target)

    def _by_key(self, call: AttentionCall, weights: Tensor, width: int) -> Tensor:
        """[B,T,lists,width]: the teacher's weight on each of the student's keys, up to a factor for each query."""
        kv, indexing = call.kv, self._indexing
        if kv.head_group is not None:
            distributed.all_reduce(weights, group=kv.head_group)
        rows_per_key = 1 if kv.window else indexing.tokens_per_key  # beside a window, the rows are compressed too
        weights = weights[..., kv.window : kv.window + width * rows_per_key].to(self._q.device)
        if rows_per_key == 1:
            return weights
        weights = weights.unflatten(-1, (width, rows_per_key)).sum(-1)
        if self._selected is None:  # the latest tokens are attended to, but make no key yet
            weights *= between(indexing.starts[:, call.span], indexing.ends[:, call.span], width)[:, :, None] >= 0
        return weights

    def _score(self, span: slice, columns: Tensor | None, target: Tensor) -> Tensor:
        """Adds to `gradients`, and returns the objective."""
        keys = slice(self._indexing.keys_before(span.stop))
        parts = self._q[:, span], self._weights[:, span], self._keys[:, keys]
        q, weights, visible = leaves = [
            part.detach().requires_grad_(gradient is not None)
            for part, gradient in zip(parts, self.gradients, strict=True)
        ]
        # This small graph is not the layer's, whose saved tensors gradient checkpointing counts and discards.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
            query = IndexerQuery(q, weights)
            scores = self._indexing.scores(query, visible, span, columns)
            loss = self._objective(scores, target)
        if loss.requires_grad:
            loss.backward()
        for gradient, leaf, part in zip(self.gradients, leaves, (span, span, keys), strict=True):
            if gradient is not None and leaf.grad is not None:
                gradient[:, part] += leaf.grad
        return loss.detach()
