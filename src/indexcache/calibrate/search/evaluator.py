"""What a search minimises."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from indexcache.calibrate.calibration_model import CalibrationModel
from indexcache.calibrate.ranks import Ranks
from indexcache.calibrate.sweep.run import sweep

ANSWER_WEIGHT = 0.1  # of the answers' mean loss, which is added to that of all tokens


class PatternEvaluator:
    def __init__(
        self,
        model: CalibrationModel,
        batches: list[Tensor],
        ranks: Ranks,
        memory: int,
        answers: list[Tensor] | None = None,
    ) -> None:
        """`memory` is the bytes that activations may take on this rank. `answers` is as in `search`."""
        self._token_weights = _token_weights(batches, answers)
        self._model, self._batches, self._ranks, self._memory = model, batches, ranks, memory

    def losses(self, patterns: Sequence[str]) -> dict[str, float]:
        """Nats for each token, from one sweep."""
        if not patterns:
            return {}
        own = self._ranks.share(len(self._batches))

        def weighted_loss(place: int, hidden: Tensor) -> float:
            losses = torch.cat(list(self._model.token_losses(hidden, self._batches[own[place]])))
            return float(losses.cpu().double() @ self._token_weights[own[place]])

        batches = [self._batches[number] for number in own]
        label = "Sweep" if self._model.is_streamed else None
        found = sweep(self._model, batches, patterns, weighted_loss, self._memory, label)
        sums = self._ranks.gather([found[pattern] for pattern in patterns], len(self._batches))
        return {pattern: math.fsum(row) for pattern, row in zip(patterns, sums, strict=True)}


def _token_weights(batches: list[Tensor], answers: list[Tensor] | None) -> list[Tensor]:
    """For each batch, what each predicted token's loss counts for."""
    counts = [tokens[:, 1:].numel() for tokens in batches]
    weights = [torch.full((count,), 1 / sum(counts), dtype=torch.float64) for count in counts]
    if answers is not None:
        marks = [mask[:, 1:].flatten().cpu() for mask in answers]
        answer_tokens = sum(int(mark.sum()) for mark in marks)
        for weight, mark in zip(weights, marks, strict=True):
            weight[mark] += ANSWER_WEIGHT / answer_tokens
    return weights
