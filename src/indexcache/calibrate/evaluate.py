"""The language-model loss on a text."""

import math
import time
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from indexcache.backends.tiles import spans
from indexcache.progress import bar
from indexcache.protocols import LanguageModel

_PASS_TOKENS = 2048  # a longer window goes through the cache in parts, so that its logits are never all held
_LOSS_ROWS = 64  # logits widened to fp32 at a time


@dataclass(frozen=True)
class Evaluation:
    loss: float  # nats for each predicted token
    predicted: int
    seconds: float

    @property
    def perplexity(self) -> float:
        return math.exp(self.loss) if self.loss < 700 else math.inf


def windows(tokens: list[int], context: int) -> list[Tensor]:
    """The tokens as runs [1, up to context] that do not overlap. A last run with nothing to predict is dropped."""
    runs = [torch.tensor([tokens[span]]) for span in spans(len(tokens), context) if span.stop - span.start > 1]
    if not runs:
        raise ValueError(f"the text has {len(tokens)} tokens, but a loss needs at least 2")
    return runs


@torch.no_grad()
def evaluate(model: LanguageModel, runs: list[Tensor], label: str = "Evaluating") -> Evaluation:
    total, predicted = 0.0, sum(run.shape[1] - 1 for run in runs)
    passes = sum(len(spans(run.shape[1], _PASS_TOKENS)) for run in runs)
    layers = model.get_decoder().layers
    started = time.perf_counter()
    with bar(None, label, "layer", passes * len(layers)) as progress:
        hooks = [layer.register_forward_hook(lambda *_: progress.update() and None) for layer in layers]
        try:
            for run in runs:
                total += _summed_loss(model, run.to(model.device))
        finally:
            for hook in hooks:
                hook.remove()
    return Evaluation(total / predicted, predicted, time.perf_counter() - started)


def _summed_loss(model: LanguageModel, run: Tensor) -> float:
    total, cache, parts = 0.0, None, spans(run.shape[1], _PASS_TOKENS)
    for part in parts:
        output = model(input_ids=run[:, part], cache=cache, use_cache=len(parts) > 1)
        cache, targets = output.cache, run[0, part.start + 1 : part.stop + 1]
        for rows in spans(len(targets), _LOSS_ROWS):
            total += float(functional.cross_entropy(output.logits[0, rows].float(), targets[rows], reduction="sum"))
    return total
