"""`distill`: training each Full layer's indexer for all the layers that it serves."""

import contextlib
import math
import os
import random
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn

from indexcache.attention.hooks import Hook
from indexcache.attention.plan import teachers
from indexcache.attention.sharing import ForwardPass
from indexcache.calibrate.calibration_model import CalibrationModel
from indexcache.calibrate.distill.checkpoint import TRAINED, Checkpoint
from indexcache.calibrate.distill.optimizer import Optimizer, TrainingState
from indexcache.calibrate.distill.passes import DistillationStep, ScaleFit
from indexcache.calibrate.identity import identify
from indexcache.calibrate.ranks import Ranks
from indexcache.checkpoint.export import save_shared
from indexcache.checkpoint.fingerprint import fingerprint
from indexcache.checkpoint.stand_ins import make_trainable, stored_modules
from indexcache.files import require_writable_file
from indexcache.hf.installation import Installation
from indexcache.hf.layout import find_layout
from indexcache.hf.training import has_adapter, require_indexer_weights
from indexcache.ops import arguments
from indexcache.pattern import Pattern
from indexcache.progress import bar
from indexcache.protocols import LanguageModel

_LOG_SCALE_RATE = 0.02
_MODEL_RATE = 0.01  # of the other weights, relative to the indexers'


@dataclass(frozen=True, eq=False)
class Distillation:
    """What `distill` returns."""

    pattern: Pattern
    losses: list[float] = field(repr=False)  # at each step, the mean over the Full layers
    _model: LanguageModel = field(repr=False)
    _top_k: int | None = field(default=None, repr=False)  # if it was not the model's own

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the model to a new folder as a stock checkpoint with this pattern."""
        save_shared(self._model, self.pattern, Path(folder), top_k=self._top_k)


def distill(
    model: nn.Module,
    batches: Iterable[Tensor],
    pattern: Pattern | str | None = None,
    steps: int = 150,
    *,
    warmup: float = 0.9,
    learning_rate: float = 0.01,
    multi_layer: bool = True,
    train_model: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
    distributed: bool = True,
) -> Distillation:
    """Trains the indexers of `pattern`'s Full layers in place, on one of `batches` of [B,T] token ids at each step.

    The default pattern is the patch's, or else the config's. The first `warmup` of the steps attend densely, and the
    rest only to the selected keys. `learning_rate` is relative to each tensor's root mean square. Without
    `multi_layer` an indexer learns from its own layer only. `train_model` also trains the other weights on the
    language-model loss, in the sparse phase. `checkpoint` names a file that is written as training goes, and resumed
    if it exists. Only weights change: the patch, or lack of one, is left as it was. Frozen weights stay frozen, but for
    an indexer that has no others.

    If torch.distributed is initialised, every rank makes this call with the same arguments, and takes its own batches.

    >>> import indexcache
    >>> result = indexcache.distill(model, [input_ids], "FSSF", steps=3)
    >>> result.pattern, len(result.losses)
    (Pattern('FSSF'), 3)
    """
    checkpoint = None if checkpoint is None else require_writable_file(checkpoint)
    check_options(model, steps=steps, warmup=warmup, learning_rate=learning_rate, train_model=train_model)
    steps, multi_layer = arguments.integer("steps", steps, least=1), arguments.flag("multi_layer", multi_layer)
    calibrated, ranks = CalibrationModel(model), Ranks.current(distributed)
    samples = calibrated.checked_batches(batches, steps * ranks.count)

    with calibrated.eval_mode():
        installation = calibrated.set_pattern(pattern)
        trainer = _Trainer(calibrated, installation, multi_layer)
        fresh = trainer.starting_state(learning_rate, train_model)
        trained = set(fresh.weights.values())
        names_with_ties = {name for name, x in model.named_parameters(remove_duplicate=False) if x in trained}
        identity = identify(calibrated, samples, trained=names_with_ties) | {
            TRAINED: fingerprint(model, lambda name: name in fresh.weights),
            "pattern": str(installation.pattern),
            "steps": steps,
            "warmup": float(warmup),
            "learning_rate": float(learning_rate),
            "multi_layer": multi_layer,
            "train_model": train_model,
        }
        file = None if checkpoint is None else Checkpoint(Path(checkpoint), identity)
        resumes = file is not None and file.exists
        ranks.require_same("model, batches, options and checkpoint", (identity, resumes))
        if not resumes:
            trainer.fit_log_scales(_sample(samples, ranks.rank), ranks)
        start = file.load(calibrated, fresh) if file and resumes else fresh
        ranks.require_same("checkpoint", len(start.losses))
        optimizer = Optimizer(fresh.weights, start, steps, ranks)

        written = file if ranks.rank == 0 else None
        with (
            _only_training(model, fresh.weights.values()),
            _saved_at_exit(written, optimizer),
            bar(None, "Distilling", "step", steps) as progress,
        ):
            for step in range(len(start.losses), steps):
                dense = step < round(warmup * steps)
                tokens = _sample(samples, step * ranks.count + ranks.rank)
                optimizer.step(trainer.train_step(tokens, dense=dense, with_model=train_model and not dense))
                if written and written.is_due:
                    written.save(optimizer.state())
                progress.set_postfix_str(f"{'dense' if dense else 'sparse'} KL {optimizer.losses[-1]:.3f}", False)
                progress.update(step + 1 - progress.n)
        return Distillation(installation.pattern, optimizer.losses, calibrated.model, calibrated.options.top_k)


def check_options(model: nn.Module, *, steps: int, warmup: float, learning_rate: float, train_model: bool) -> None:
    """Raises if `distill` would refuse them. It is quick, so a command can ask before any long work."""
    require_indexer_weights(find_layout(model))
    arguments.integer("steps", steps, least=1)
    if not 0 <= arguments.real("warmup", warmup) <= 1:
        raise ValueError(f"warmup must be a share from 0 to 1, not {warmup}")
    if not 0 < arguments.real("learning_rate", learning_rate) < math.inf:
        raise ValueError(f"learning_rate must be above 0, not {learning_rate}")
    if arguments.flag("train_model", train_model) and stored_modules(model):
        raise ValueError("train_model cannot train weights that are quantised or streamed")


class _Trainer:
    def __init__(self, model: CalibrationModel, installation: Installation, multi_layer: bool) -> None:
        self._model = model
        served = teachers(installation.plans[attention] for attention in model.layout.indexed)
        self._teachers = served if multi_layer else {layer: [layer] for layer in served}
        self._log_scales: dict[int, Tensor] = {}  # by layer

    def starting_state(self, learning_rate: float, train_model: bool) -> TrainingState:
        """The weights to train, which are the model's own, and their rates."""
        layer_of_weight: dict[Tensor, int | None] = {}  # every indexer's weights; None for those that do not learn
        for attention in self._model.layout.stack:
            if isinstance(indexer := self._model.family.indexer(attention), nn.Module):
                learning = _weights_to_train(indexer) if attention.layer_idx in self._teachers else []
                layer_of_weight |= dict.fromkeys(indexer.parameters()) | dict.fromkeys(learning, attention.layer_idx)
        state = TrainingState(weights={}, rates={})
        for name, weight in self._model.model.named_parameters():
            layer = layer_of_weight.get(weight)
            if layer is None and (weight in layer_of_weight or not train_model or not weight.requires_grad):
                continue
            if weight.is_meta or weight.dtype not in (torch.float32, torch.bfloat16, torch.float16):
                raise ValueError(f"{name} is offloaded or quantised, so it cannot be trained")
            # Relative rates serve tensors of any scale. The converted models' differ by a factor of a million.
            root_mean_square = float(weight.detach().float().square().mean().sqrt()) or 0.02
            state.weights[name] = weight
            state.rates[name] = learning_rate * root_mean_square * (_MODEL_RATE if layer is None else 1)
            if layer is not None and layer not in self._log_scales:
                name_in_file = f"gain.{layer}"
                self._log_scales[layer] = torch.zeros((), device=weight.device, requires_grad=True)
                state.weights[name_in_file], state.rates[name_in_file] = self._log_scales[layer], _LOG_SCALE_RATE
        return state

    def fit_log_scales(self, tokens: Tensor, ranks: Ranks) -> None:
        self._forward(tokens, ScaleFit(self._teachers, self._log_scales, ranks), with_model=False)

    def train_step(self, tokens: Tensor, *, dense: bool, with_model: bool) -> float:
        """Leaves gradients in the weights, and returns the mean loss of the Full layers' indexers."""
        with torch.set_grad_enabled(with_model):
            step = DistillationStep(self._teachers, self._log_scales, dense=dense)
        hidden = self._forward(tokens, step, with_model)
        if hidden.requires_grad:
            with torch.enable_grad():
                leaf = hidden.detach().requires_grad_()
                for token_losses in self._model.token_losses(leaf, tokens):
                    (token_losses.sum() / tokens[:, 1:].numel()).backward(retain_graph=True)
            hidden.backward(leaf.grad)
        return statistics.fmean(step.losses)

    def _forward(self, tokens: Tensor, hook: Hook, with_model: bool) -> Tensor:
        with torch.set_grad_enabled(with_model):
            current = ForwardPass(hook, keep_all=with_model)
            return self._model.runner.run(range(self._model.depth), tokens, None, current)


def _weights_to_train(indexer: nn.Module) -> list[nn.Parameter]:
    """Without an adapter to learn for them, layers that are quantised or streamed become resident floats."""
    before = list(indexer.parameters())
    frozen = {x for x in before if not x.requires_grad} if any(x.requires_grad for x in before) else set()
    if not has_adapter(indexer):
        make_trainable(indexer)
    return [x for x in indexer.parameters() if x not in frozen]


def _sample(samples: list[Tensor], number: int) -> Tensor:
    """Each round through the samples has an order of its own, the same in a resumed run."""
    rounds, place = divmod(number, len(samples))
    return random.Random(rounds).sample(samples, len(samples))[place]


@contextlib.contextmanager
def _saved_at_exit(file: Checkpoint | None, optimizer: Optimizer) -> Iterator[None]:
    """After an interruption too, so that no step is lost, and the model in memory is one that the file knows."""
    try:
        yield
    finally:
        if file is not None and optimizer.losses and optimizer.is_between_steps:
            file.save(optimizer.state())


@contextlib.contextmanager
def _only_training(model: nn.Module, weights: Iterable[Tensor]) -> Iterator[None]:
    before, trained = {x: (x.requires_grad, x.grad) for x in model.parameters()}, set(weights)
    for weight in before:
        weight.requires_grad, weight.grad = weight in trained, None
    try:
        yield
    finally:
        for weight, state in before.items():
            weight.requires_grad, weight.grad = state
