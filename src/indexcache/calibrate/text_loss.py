"""The language-model loss on a text."""

import contextlib
import functools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from indexcache.backends.tiles import spans
from indexcache.calibrate import intervals
from indexcache.calibrate.calibration_model import CalibrationModel
from indexcache.calibrate.sweep.run import Letters, sweep
from indexcache.hf.layout import find_layout
from indexcache.progress import bar
from indexcache.protocols import LanguageModel

_PASS_TOKENS = 2048  # a longer window goes through the cache in parts, so that its logits are never all held
_SWEEP_TOKENS = 1 << 18  # that go through a streamed model together
_LOSS_ROWS = 64  # logits widened to fp32 at a time
_BLOCK_TOKENS = 512  # whose mean loss is taken as one independent sample
_MIN_BLOCKS = 8


@dataclass(frozen=True)
class Evaluation:
    losses: Tensor  # nats, for each predicted token in turn
    seconds: float

    @property
    def loss(self) -> float:
        return float(self.losses.mean(dtype=torch.float64))

    @property
    def perplexity(self) -> float:
        return math.exp(self.loss) if self.loss < 700 else math.inf


def added_loss(own: Evaluation, baseline: Evaluation) -> intervals.Difference:
    """Neighbouring tokens err together, so the interval is that of whole blocks, each paired with the baseline's."""
    blocks = min(len(own.losses), max(_MIN_BLOCKS, len(own.losses) // _BLOCK_TOKENS))
    means = ([float(block.mean()) for block in x.losses.tensor_split(blocks)] for x in (own, baseline))
    return intervals.Difference(mean=own.loss - baseline.loss, margin=intervals.of_losses(*means)["margin"])


def windows(tokens: Sequence[int], context: int) -> list[Tensor]:
    """The tokens as runs [1, up to context] that do not overlap. A last run with nothing to predict is dropped."""
    runs = [torch.tensor([tokens[span]]) for span in spans(len(tokens), context) if span.stop - span.start > 1]
    if not runs:
        raise ValueError(f"the text has {len(tokens)} tokens, but a loss needs at least 2")
    return runs


def evaluate(model: LanguageModel, runs: list[Tensor], label: str = "Evaluating") -> Evaluation:
    return _timed(_by_windows(model, runs, label))


def evaluate_pattern(
    model: CalibrationModel, pattern: Letters, runs: list[Tensor], memory: int, label: str = "Evaluating"
) -> Evaluation:
    """A streamed model takes many windows through a layer together, so that it is read once for them all."""
    with model.eval_mode():
        if model.is_streamed:
            return _timed(_by_layers(model, pattern, runs, memory, label))
        model.set_letters(pattern)
        return evaluate(model.model, runs, label)


@torch.no_grad()
def _timed(losses: Iterator[Tensor]) -> Evaluation:
    started = time.perf_counter()
    return Evaluation(torch.cat([part.cpu() for part in losses]), time.perf_counter() - started)


def _by_layers(
    model: CalibrationModel, pattern: Letters, runs: list[Tensor], memory: int, label: str
) -> Iterator[Tensor]:
    def losses(batch: list[Tensor], number: int, hidden: Tensor) -> Tensor:
        return torch.cat(list(model.token_losses(hidden, batch[number])))

    for span in spans(len(runs), max(1, _SWEEP_TOKENS // runs[0].shape[1])):
        batch = [run.to(model.device) for run in runs[span]]
        yield from sweep(model, batch, [pattern], functools.partial(losses, batch), memory, label)[pattern]


def _by_windows(model: LanguageModel, runs: list[Tensor], label: str) -> Iterator[Tensor]:
    layers = find_layout(model).decoder_layers
    passes = sum(len(spans(run.shape[1], _PASS_TOKENS)) for run in runs)
    with bar(None, label, "layer", passes * len(layers)) as progress, contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(lambda *_: progress.update() and None))
        for run in runs:
            yield torch.cat(list(_window_losses(model, run.to(model.device))))


def _window_losses(model: LanguageModel, run: Tensor) -> Iterator[Tensor]:
    cache, parts = None, spans(run.shape[1], _PASS_TOKENS)
    for part in parts:
        output = model(input_ids=run[:, part], cache=cache, use_cache=len(parts) > 1)
        cache, targets = output.cache, run[0, part.start + 1 : part.stop + 1]
        for rows in spans(len(targets), _LOSS_ROWS):
            yield functional.cross_entropy(output.logits[0, rows].float(), targets[rows], reduction="none")
