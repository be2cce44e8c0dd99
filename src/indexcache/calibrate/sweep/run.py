"""The sweep itself."""

import contextlib
import copy
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from indexcache.attention.sharing import PASS, ForwardPass
from indexcache.calibrate.calibration_model import CalibrationModel
from indexcache.calibrate.sweep.stash import Stash, Stashed
from indexcache.calibrate.sweep.together import rereads_experts, run_together
from indexcache.hf.partial import LayerCall
from indexcache.progress import bar

DEFAULT_MEMORY = 2 << 30

_COPIES = 6  # of its hidden states that a lane holds while it waits for the experts, whose sums are fp32
_T = TypeVar("_T")
Letters = str | None  # a pattern, or None for the model without a patch


def sweep(
    model: CalibrationModel,
    samples: Sequence[Tensor],
    patterns: Sequence[Letters],
    measure: Callable[[int, Tensor], _T],
    memory: int = DEFAULT_MEMORY,
    label: str | None = None,
) -> dict[Letters, list[_T]]:
    """For each pattern and sample, `measure` of the sample's number and the decoder's output.

    `memory` bounds the bytes of activations; more go to a temporary file. It changes the model's patch.
    """
    results: dict[Letters, dict[int, _T]] = {pattern: {} for pattern in patterns}
    numbers = list(range(len(samples)))
    # A resident model gains nothing from having its samples together.
    batches = [numbers] if model.is_streamed and numbers else [[number] for number in numbers]
    patched = [pattern for pattern in results if pattern is not None]
    kinds: list[Sequence[Letters]] = [kind for kind in (patched, [None] * (None in results)) if kind]

    total = len(kinds) * len(batches) * model.depth
    with torch.no_grad(), bar(None, label or "", "layer", total, shown=label is not None) as progress:
        for kind in kinds:
            _patch_for(model, kind)
            for batch in batches:
                with contextlib.closing(Stash(memory // 2)) as stash:
                    current = _Sweep(model, stash, memory)
                    lanes = [current.start(number, samples[number], kind) for number in batch]
                    for layer in range(model.depth):
                        lanes = current.through(layer, lanes)
                        progress.update()
                    for lane in lanes:
                        measured = measure(lane.sample.number, current.finish(lane))
                        for pattern in lane.patterns:
                            results[pattern][lane.sample.number] = measured
    return {pattern: [found[number] for number in numbers] for pattern, found in results.items()}


def group_size(hidden_bytes: int, memory: int) -> int:
    """The lanes that can meet a layer's experts together. They have half the memory; those that wait, the rest."""
    return max(1, memory // 2 // (_COPIES * hidden_bytes))


def lane_counts(patterns: Sequence[str], indexed_layers: Sequence[int], depth: int) -> list[int]:
    """For each decoder layer, how many times one sample goes through it."""
    letters_so_far = [sum(indexed <= layer for indexed in indexed_layers) for layer in range(depth)]
    return [len({pattern[:count] for pattern in patterns}) for count in letters_so_far]


def _patch_for(model: CalibrationModel, patterns: Sequence[Letters]) -> None:
    """A layer is Full if any pattern wants it so. The others hand it their indices, and its indexer does not run."""
    if patterns[0] is None:
        model.set_letters(None)
        return
    columns = zip(*(model.layout.layers.short(str(pattern)) for pattern in patterns), strict=True)
    model.set_pattern("".join("F" if "F" in letters else "S" for letters in columns))


class _Sample(NamedTuple):
    number: int
    tokens: Tensor
    calls: list[LayerCall]
    device: torch.device


@dataclass(frozen=True)
class _Lane:
    """A sample under patterns that have had the same letters so far."""

    sample: _Sample
    patterns: Sequence[Letters]
    activations: Stashed  # "hidden", and the "indices" of the latest Full layer
    source: int | None = None  # the layer under which a pass holds those
    pools: dict[int, Tensor | None] = field(default_factory=dict)
    shared: dict[str, Any] = field(default_factory=dict)  # where some families' layers leave their keys


class _Sweep:
    def __init__(self, model: CalibrationModel, stash: Stash, memory: int) -> None:
        self._model, self._stash, self._memory = model, stash, memory
        self._place_of = {layer: place for place, layer in enumerate(model.indexed_layers)}

    def start(self, number: int, tokens: Tensor, patterns: Sequence[Letters]) -> _Lane:
        hidden, calls = self._model.runner.layer_calls(tokens)
        return _Lane(_Sample(number, tokens, calls, hidden.device), patterns, self._stash.put({"hidden": hidden}))

    def through(self, layer: int, lanes: list[_Lane]) -> list[_Lane]:
        """The lanes after a layer. One divides if its patterns differ there."""
        module = self._model.layout.decoder_layers[layer]
        steps = [(lane, *branch) for lane in lanes for branch in self._branches(lane, layer)]
        last_step = {id(lane): place for place, (lane, _, _) in enumerate(steps)}
        size = max(lane.activations["hidden"].nbytes for lane in lanes)
        count = group_size(size, self._memory) if rereads_experts(module) else 1

        after = []
        for first in range(0, len(steps), count):
            group = steps[first : first + count]
            calls, collectors = zip(*(self._prepare(layer, *step) for step in group), strict=True)
            outputs = run_together(module, calls)
            for place, (lane, _, _) in enumerate(group, first):
                if last_step[id(lane)] == place:
                    self._stash.release(lane.activations)
            after += [collect(output) for collect, output in zip(collectors, outputs, strict=True)]
        return after

    def finish(self, lane: _Lane) -> Tensor:
        hidden = self._stash.get(lane.activations, lane.sample.device)["hidden"]
        self._stash.release(lane.activations)
        return self._model.runner.final_states(lane.sample.tokens, hidden)

    def _branches(self, lane: _Lane, layer: int) -> Iterator[tuple[list[Letters], bool]]:
        """Its patterns by their letter for this layer, and whether that is S."""
        place, short = self._place_of.get(layer), self._model.layout.layers.short
        sharing: list[Letters] = [x for x in lane.patterns if x and place is not None and short(x)[place] == "S"]
        others = [x for x in lane.patterns if x not in sharing]
        return ((patterns, shares) for patterns, shares in ((others, False), (sharing, True)) if patterns)

    def _prepare(
        self, layer: int, lane: _Lane, patterns: list[Letters], shares: bool
    ) -> tuple[LayerCall, Callable[[Any], _Lane]]:
        """All the layer's arguments, and a function that makes the next lane from its output."""
        args, kwargs = lane.sample.calls[layer]
        tensors, current = self._stash.get(lane.activations, lane.sample.device), ForwardPass()
        current.pools = dict(lane.pools)
        mutable = {name: lane.shared.get(name, x) for name, x in kwargs.items() if isinstance(x, MutableMapping)}
        shared = {name: copy.copy(mapping) for name, mapping in mutable.items()}
        kwargs = kwargs | shared
        if PASS in kwargs:
            kwargs[PASS] = current
        if lane.source is not None:
            current.indices[lane.source] = tensors["indices"]
        if shares:
            kwargs["topk_indices"] = tensors["indices"]

        def collect(output: Any) -> _Lane:
            source = max(current.indices, default=None)
            kept = {"hidden": output[0] if isinstance(output, tuple) else output}
            kept |= {} if source is None else {"indices": current.indices[source]}
            return _Lane(lane.sample, patterns, self._stash.put(kept), source, current.pools, lane.shared | shared)

        return LayerCall((tensors["hidden"], *args), kwargs), collect
