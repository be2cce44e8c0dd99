"""The forward passes of distillation.

Selection ignores the scale of an indexer's scores and the loss does not. So each Full layer gets a factor on its
scores, whose logarithm is fitted, trained, and at the end dropped.
"""

import functools
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from indexcache.attention import kl
from indexcache.attention.indexer_loss import IndexerLoss
from indexcache.attention.indexing import IndexerQuery, Indexing
from indexcache.attention.student import Objective
from indexcache.calibrate.ranks import Ranks

_TRIED_LOG_SCALES = [half / 2 for half in range(-12, 9)]


class DistillationStep(IndexerLoss):
    """Leaves gradients in each indexer as soon as its last teacher has run, so one student is held at a time."""

    def __init__(self, teachers: Mapping[int, Sequence[int]], log_scales: dict[int, Tensor], *, dense: bool) -> None:
        super().__init__(teachers, dense=dense)
        self._log_scales = log_scales
        self.losses: list[float] = []  # of the Full layers

    def query(self, indexing: Indexing) -> IndexerQuery:
        query = super().query(indexing)
        return query._replace(weights=query.weights * self._log_scales[indexing.plan.layer].exp())

    def learnt(self, layer: int) -> None:
        self.losses.append(float(self.backward_now(layer)))


class ScaleFit(IndexerLoss):
    """Sets the factors. An indexer whose scores are too sharp would otherwise flatten them by killing its ReLUs."""

    def __init__(self, teachers: Mapping[int, Sequence[int]], log_scales: dict[int, Tensor], ranks: Ranks) -> None:
        super().__init__(teachers, dense=False, learns=False)
        self._log_scales, self._ranks = log_scales, ranks
        self._cross_entropies = {layer: torch.zeros(len(_TRIED_LOG_SCALES)) for layer in teachers}

    def objective(self, layer: int) -> Objective:
        return functools.partial(self._try_scales, layer)

    def learnt(self, layer: int) -> None:
        negentropy = self.backward_now(layer).cpu()  # which is all that the objective leaves of the loss
        losses = negentropy + self._cross_entropies[layer] / self.tokens.cpu()
        losses = self._ranks.sum(losses).nan_to_num(math.inf)
        # The best factor for an indexer that knows nothing is 0, at which it could hardly learn.
        margin = 1.2 if losses.min() > 0.9 * losses[0] else 1
        largest_good = int((losses <= losses.min() + (margin - 1) * losses.min().abs()).nonzero().max())
        self._log_scales[layer].data.fill_(_TRIED_LOG_SCALES[largest_good])

    def _try_scales(self, layer: int, scores: Tensor, attention: Tensor) -> Tensor:
        tried = [kl.cross_entropy(scores * math.exp(log_scale), attention) for log_scale in _TRIED_LOG_SCALES]
        self._cross_entropies[layer] += torch.stack(tried).cpu()
        return scores.new_zeros(())
