"""The loss of many similar patterns on fixed batches. A pass restarts at the first layer that differs."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from indexcache.attention.sharing import ForwardPass
from indexcache.calibrate.model import CalibrationModel
from indexcache.calibrate.ranks import Ranks
from indexcache.hf.installation import Installation
from indexcache.hf.stages import run_stage, why_inseparable

ANSWER_WEIGHT = 0.1  # of the answers' mean loss, which is added to that of all tokens


class _Restart(NamedTuple):
    """A place from which a pass can go on."""

    layer: int
    letters: str  # of the indexer layers before it


class _Activations(NamedTuple):
    """What enters a layer, on the CPU."""

    hidden: Tensor
    indices: dict[int, Tensor]  # of the latest Full layer
    pools: dict[int, Tensor | None]


class PatternEvaluator:
    def __init__(
        self,
        model: CalibrationModel,
        batches: list[Tensor],
        ranks: Ranks,
        memory: int,
        answers: list[Tensor] | None = None,
    ) -> None:
        """`memory` is the bytes that saved activations may take on this rank. `answers` is as in `search`."""
        self._token_weights = _token_weights(batches, answers)
        self._model, self._batches, self._ranks = model, batches, ranks
        self._own_batches = range(ranks.rank, len(batches), ranks.count)
        self._restart_layers = self._choose_restart_layers(memory)
        self._saved: dict[int, dict[_Restart, _Activations]] = {number: {} for number in self._own_batches}
        self.layer_passes = 0  # for each sample

    @torch.no_grad()
    def loss(self, pattern: str, base: str) -> float:
        """Nats for each token. The activations of `base` stay saved, beside those of the latest pattern."""
        installation = self._model.set_pattern(pattern)
        wanted = {self._restart(layer, letters) for layer in self._restart_layers for letters in (pattern, base)}
        sums = torch.zeros(len(self._batches), dtype=torch.float64)
        for number in self._own_batches:
            self._saved[number] = {restart: x for restart, x in self._saved[number].items() if restart in wanted}
            hidden = self._final_hidden(installation, number, pattern)
            losses = torch.cat(list(self._model.token_losses(hidden, self._batches[number])))
            sums[number] = losses.cpu().double() @ self._token_weights[number]
        # Ranks add only zeros to each other's sums, so their number does not change a result.
        return math.fsum(self._ranks.sum(sums).tolist())

    def _final_hidden(self, installation: Installation, number: int, pattern: str) -> Tensor:
        tokens, saved, depth = self._batches[number], self._saved[number], self._model.depth
        first = max((layer for layer in self._restart_layers if self._restart(layer, pattern) in saved), default=0)
        hidden, current = None, ForwardPass()
        if first:
            activations = saved[self._restart(first, pattern)]
            hidden = activations.hidden.to(tokens.device)
            current.indices, current.pools = dict(activations.indices), dict(activations.pools)
        if number == self._own_batches[0]:
            self.layer_passes += depth - first

        later = [layer for layer in self._restart_layers if layer > first]
        for start, stop in itertools.pairwise([first, *later, depth]):
            hidden = run_stage(installation, range(start, stop), tokens, hidden, current)
            if stop < depth:
                indices = {layer: selected.cpu() for layer, selected in current.indices.items()}
                saved[self._restart(stop, pattern)] = _Activations(hidden.cpu(), indices, dict(current.pools))
        assert hidden is not None
        return hidden

    def _restart(self, layer: int, pattern: str) -> _Restart:
        earlier = sum(indexed < layer for indexed in self._model.indexed_layers)
        return _Restart(layer, pattern[:earlier])

    def _choose_restart_layers(self, memory: int) -> list[int]:
        """As many as the memory allows, evenly spaced."""
        model = self._model
        possible = [x for x in model.indexed_layers[1:] if not why_inseparable(model.layout, range(x, model.depth))]
        tokens = sum(self._batches[number].numel() for number in self._own_batches)
        token_bytes = model.family.residual_width(model.config) * model.model.dtype.itemsize + 4 * model.top_k
        count = min(len(possible), memory // max(1, 2 * tokens * token_bytes))  # two patterns' are held
        return [possible[(place + 1) * (len(possible) + 1) // (count + 1) - 1] for place in range(count)]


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
