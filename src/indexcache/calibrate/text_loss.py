"""The language-model loss on a text."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from indexcache.backends.tiles import spans
from indexcache.calibrate.calibration_model import CalibrationModel
from indexcache.calibrate.sweep.run import Letters, sweep
from indexcache.hf.layout import find_layout
from indexcache.progress import bar
from indexcache.protocols import LanguageModel

_PASS_TOKENS = 2048  # a longer window goes through the cache in parts, so that its logits are never all held
_SWEEP_TOKENS = 1 << 18  # that go through a streamed model together
_LOSS_ROWS = 64  # logits widened to fp32 at a time


@dataclass(frozen=True)
class Evaluation:
    loss: float  # nats for each predicted token
    predicted: int
    seconds: float

    @property
    def perplexity(self) -> float:
        return math.exp(self.loss) if self.loss < 700 else math.inf


def windows(tokens: Sequence[int], context: int) -> list[Tensor]:
    """The tokens as runs [1, up to context] that do not overlap. A last run with nothing to predict is dropped."""
    runs = [torch.tensor([tokens[span]]) for span in spans(len(tokens), context) if span.stop - span.start > 1]
    if not runs:
        raise ValueError(f"the text has {len(tokens)} tokens, but a loss needs at least 2")
    return runs


def evaluate(model: LanguageModel, runs: list[Tensor], label: str = "Evaluating") -> Evaluation:
    return _timed(runs, functools.partial(_by_windows, model, runs, label))


def evaluate_pattern(
    model: CalibrationModel, pattern: Letters, runs: list[Tensor], memory: int, label: str = "Evaluating"
) -> Evaluation:
    """A streamed model takes many windows through a layer together, so that it is read once for them all."""
    with model.eval_mode():
        if model.is_streamed:
            return _timed(runs, functools.partial(_by_layers, model, pattern, runs, memory, label))
        model.set_letters(pattern)
        return evaluate(model.model, runs, label)


@torch.no_grad()
def _timed(runs: list[Tensor], summed_loss: Callable[[], float]) -> Evaluation:
    predicted, started = sum(run.shape[1] - 1 for run in runs), time.perf_counter()
    loss = summed_loss() / predicted
    return Evaluation(loss, predicted, time.perf_counter() - started)


def _by_layers(model: CalibrationModel, pattern: Letters, runs: list[Tensor], memory: int, label: str) -> float:
    def summed_loss(batch: list[Tensor], number: int, hidden: Tensor) -> float:
        return sum(float(losses.sum()) for losses in model.token_losses(hidden, batch[number]))

    total = 0.0
    for span in spans(len(runs), max(1, _SWEEP_TOKENS // runs[0].shape[1])):
        batch = [run.to(model.device) for run in runs[span]]
        total += sum(sweep(model, batch, [pattern], functools.partial(summed_loss, batch), memory, label)[pattern])
    return total


def _by_windows(model: LanguageModel, runs: list[Tensor], label: str) -> float:
    layers = find_layout(model).decoder_layers
    passes = sum(len(spans(run.shape[1], _PASS_TOKENS)) for run in runs)
    with bar(None, label, "layer", passes * len(layers)) as progress, contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(lambda *_: progress.update() and None))
        return sum(_summed_loss(model, run.to(model.device)) for run in runs)


def _summed_loss(model: LanguageModel, run: Tensor) -> float:
    total, cache, parts = 0.0, None, spans(run.shape[1], _PASS_TOKENS)
    for part in parts:
        output = model(input_ids=run[:, part], cache=cache, use_cache=len(parts) > 1)
        cache, targets = output.cache, run[0, part.start + 1 : part.stop + 1]
        for rows in spans(len(targets), _LOSS_ROWS):
            total += float(functional.cross_entropy(output.logits[0, rows].float(), targets[rows], reduction="sum"))
    return total
