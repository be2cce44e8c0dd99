"""The multi-layer KL of the IndexCache paper, as a hook on one forward pass.

Each Full layer's `Student` finds the gradient of its indexer's outputs during the forward pass. The backward pass
reaches that in one of two ways:

- straight from the loss, which needs no backward pass through a frozen model;
- carried by the layer's output. FSDP gathers a layer's weights, and reentrant checkpointing makes its graph, only when
  the gradient of that output arrives.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from indexcache.attention import kl
from indexcache.attention.call import AttentionCall
from indexcache.attention.hooks import Hook
from indexcache.attention.indexing import IndexerQuery, Indexing
from indexcache.attention.positions import Positions
from indexcache.attention.student import Objective, Student
from indexcache.attention.warmup import WarmupAttention, Weights


@dataclass
class _Upstream:
    """The gradient of the summed KL, in the backward pass that is under way."""

    grad: Tensor | None = None


class IndexerLoss(Hook):
    def __init__(
        self,
        teachers: Mapping[int, Sequence[int]],
        *,
        dense: bool,
        learns: bool = True,
        is_sharded: bool = False,
        labelled: Tensor | None = None,
        inner: Hook | None = None,
    ) -> None:
        """`teachers` lists, for each Full layer, the layers that it learns from. With `dense` they attend to every key.

        `labelled` [B,T] marks the tokens that the language-model loss counts; by default, all but each sample's first.
        `inner` is another hook on the same pass. Create this in the gradient mode of the pass.
        """
        self.trains_indexers = learns
        self._teachers, self._dense, self._labelled, self._inner = teachers, dense, labelled, inner or Hook()
        self._is_sharded, self._has_graph = is_sharded, torch.is_grad_enabled()
        self._token_weights: Tensor | None = None
        self._is_finished = False  # after which a layer runs only because checkpointing recomputes it
        self._upstream = _Upstream()
        # By Full layer. The hook lives as long as the checkpointed graph does, so it must not hold a part of that.
        self._students: dict[int, Student] = {}
        self._links: dict[int, Tensor] = {}  # zeros, whose backward pass sends the student's gradients on
        self._losses: dict[int, Tensor] = {}
        self._gradients: dict[int, list[Tensor | None]] = {}
        self._carried: set[int] = set()
        self._dense_attention: dict[int, WarmupAttention] = {}

    @property
    def tokens(self) -> Tensor:
        """How many are labelled. The KL is summed with weights that add up to this."""
        assert self._token_weights is not None
        return self._token_weights.sum()

    def select(self, indexing: Indexing) -> Tensor:
        layer = indexing.plan.layer
        selected = self._inner.select(indexing)  # in the warm-up too, since the layer returns it and others may watch
        if self._dense:
            self._dense_attention[layer] = WarmupAttention(indexing.positions, indexing.tokens_per_key)
        if self.trains_indexers and self._has_graph and (self._is_sharded or not torch.is_grad_enabled()):
            self._carried.add(layer)

        with torch.set_grad_enabled(self.trains_indexers):
            query = self.query(indexing)
            if not self._is_finished:
                self._start_student(indexing, query, None if self._dense else selected.clone())
            if not self._is_finished or layer in self._carried:
                self._links[layer] = _KnownGradients.apply(
                    self._gradients[layer], query.q, query.weights, indexing.keys
                )
        return selected

    def attend(self, call: AttentionCall) -> Tensor:
        layer, source = call.plan.layer, call.plan.source
        student = self._students[source] if source in self._students and layer in self._teachers[source] else None

        def teach(part: AttentionCall, weights: Weights) -> None:
            if student is not None:
                student.learn(part, weights(student.lists))

        if source in self._dense_attention:
            out = self._dense_attention[source].attend(call, teach)
        else:
            out = self._inner.attend(call)
            teach(call, call.weights)
        if student is not None and student.is_last(call):
            assert source is not None
            del self._students[source]
            self.learnt(source)
        if layer in self._carried and layer in self._links:
            out = _Carry.apply(self._upstream, out, self._links.pop(layer))
        return out

    def finish(self) -> None:
        self._inner.finish()
        self._is_finished = True

    def summed(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """After `finish`: the decoder's output as the model must use it, and the Full layers' mean of the summed KL."""
        if not self._losses:
            raise ValueError("indexer_loss needs a Full layer that runs its indexer, but all were given their indices")
        terms = [*self._losses.values(), *self._links.values()]
        self.forget_graph()
        if self._carried:
            hidden, link = _NoteUpstream.apply(self._upstream, hidden)
            terms.append(link)
        return hidden, torch.stack([x.to(hidden.device) for x in terms]).sum() / len(self._losses)

    def forget_graph(self) -> None:
        self._links.clear()
        self._students.clear()

    # Distillation overrides these.

    def query(self, indexing: Indexing) -> IndexerQuery:
        return indexing.queries(slice(0, indexing.positions.length))

    def objective(self, layer: int) -> Objective:
        return kl.cross_entropy

    def learnt(self, layer: int) -> None:
        """Called when a Full layer's last teacher has run."""

    def backward_now(self, layer: int) -> Tensor:
        """For `learnt`: sends the gradient of the layer's mean KL to its indexer, and returns that KL."""
        link, _ = self._links.pop(layer), self._gradients.pop(layer)
        if link.requires_grad:
            link.backward(1 / self.tokens.to(link))
        return self._losses.pop(layer) / self.tokens.to(link)

    def _start_student(self, indexing: Indexing, query: IndexerQuery, selected: Tensor | None) -> None:
        layer = indexing.plan.layer
        if self._token_weights is None:
            self._token_weights = _token_weights(indexing.positions, self._labelled)
        student = self._students[layer] = Student(
            indexing,
            query,
            selected=selected,
            teachers=self._teachers[layer],
            token_weights=self._token_weights.to(query.q.device),
            objective=self.objective(layer),
        )
        self._losses[layer], self._gradients[layer] = student.loss, student.gradients


def _token_weights(positions: Positions, labelled: Tensor | None) -> Tensor:
    """[B,T]. A sample weighs as much as in the language-model loss, and that is spread evenly over all its tokens.

    So the sum over samples does not depend on how they are batched, padded or packed.
    """
    valid, samples = positions.valid, positions.starts.long()
    labelled = positions.ends - positions.starts > 1 if labelled is None else labelled.to(valid.device)

    def in_own_sample(marks: Tensor) -> Tensor:
        counts = torch.zeros_like(positions.counts, dtype=torch.float32)
        return counts.scatter_add_(1, samples, marks.float()).gather(1, samples)

    return (in_own_sample(labelled) / in_own_sample(valid).clamp_min(1)).where(valid, 0)


class _KnownGradients(torch.autograd.Function):
    """Zero, as a function of `outputs` whose gradients will have been filled in by the backward pass."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor | None], *outputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return outputs[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(None if x is None else x * grad for x in ctx.gradients)


class _NoteUpstream(torch.autograd.Function):
    """The decoder's output, and a zero to add to the KL. Its backward pass comes before that of any layer."""

    @staticmethod
    def forward(ctx: Any, upstream: _Upstream, hidden: Tensor) -> tuple[Tensor, Tensor]:
        ctx.upstream = upstream
        return hidden.view_as(hidden), hidden.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad_hidden: Tensor, grad_kl: Tensor) -> tuple[None, Tensor]:
        ctx.upstream.grad = grad_kl
        return None, grad_hidden


class _Carry(torch.autograd.Function):
    """A layer's attention output, whose backward pass hands the KL's gradient to `link`."""

    @staticmethod
    def forward(ctx: Any, upstream: _Upstream, out: Tensor, link: Tensor) -> Tensor:
        ctx.upstream = upstream
        return out.view_as(out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor | None]:
        grad_kl = ctx.upstream.grad
        return None, grad, None if grad_kl is None else grad_kl.to(grad.device)
