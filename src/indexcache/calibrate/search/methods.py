"""`search`: its arguments, its saved file, and the choice between its two methods."""

import dataclasses
import math
import numbers
import os
import time
from collections.abc import Iterable, Sequence
from fractions import Fraction
from pathlib import Path

import torch
from torch import Tensor, nn

from indexcache.calibrate import identity as identities
from indexcache.calibrate.calibration_model import CalibrationModel
from indexcache.calibrate.ranks import Ranks
from indexcache.calibrate.search import greedy, profile
from indexcache.calibrate.search.evaluator import PatternEvaluator
from indexcache.calibrate.sweep.run import DEFAULT_MEMORY
from indexcache.checkpoint.fingerprint import digest_of
from indexcache.files import require_writable_file
from indexcache.ops import arguments
from indexcache.pattern import Pattern
from indexcache.search_result import METHODS, SearchResult


def search(
    model: nn.Module,
    batches: Iterable[Tensor],
    keep: float | Fraction = 0.25,
    *,
    method: str = "greedy",
    exact: bool = False,
    stages: int | Sequence[int] = 1,
    save: str | os.PathLike[str] | None = None,
    memory: int = DEFAULT_MEMORY,
    distributed: bool = True,
    top_k: int | None = None,
    answers: Iterable[Tensor] | None = None,
) -> SearchResult:
    """Finds which layers can be Shared with the least loss on `batches` of [B,T] token ids.

    The "greedy" `method` makes one layer Shared at a time, each time the one that adds the least loss. With `exact` it
    measures every layer at every step, and otherwise the cheapest ones and the neighbours of those that have just gone.
    The "profile" estimates every pattern from one forward and one backward pass, in a small part of the time.

    `keep` is the share of the indexer layers that stay Full. `stages`, a number of pipeline stages or the first layer
    of each, keeps those layers Full. `save` names a JSON file that is written after each sweep through the layers, and
    resumed if it exists; the greedy method refines a profile that it finds there. `memory` bounds the bytes of
    activations; more go to a temporary file. The model is left as it was.

    `top_k` is as in `patch`; the default is the patch's, or else the config's. `answers` has a bool [B,T] mask for each
    batch, of tokens that can only be predicted by retrieving them from far back, and that therefore count for more.

    If torch.distributed is initialised, every rank makes this call with the same arguments, and they share the work.

    >>> import indexcache
    >>> result = indexcache.search(model, [input_ids], keep=0.5)
    >>> str(result.pattern).count("F")
    2
    """
    path = None if save is None else require_writable_file(save)
    calibrated, ranks = CalibrationModel(model, top_k), Ranks.current(distributed)
    return Search(
        calibrated,
        batches,
        keep,
        ranks,
        path,
        method=method,
        exact=exact,
        stages=stages,
        memory=memory,
        answers=answers,
    ).run()


class Search:
    """One whose arguments, and saved file if there is one, have been checked."""

    def __init__(
        self,
        calibrated: CalibrationModel,
        batches: Iterable[Tensor],
        keep: float | Fraction,
        ranks: Ranks,
        path: Path | None,
        *,
        method: str,
        exact: bool,
        stages: int | Sequence[int],
        memory: int,
        answers: Iterable[Tensor] | None,
    ) -> None:
        method_keys = checked_method(method, exact)
        samples = calibrated.checked_batches(batches)
        answer_masks = None if answers is None else _checked_answers(answers, samples)
        start = calibrated.layout.fullest_pattern()
        pinned = pinned_places(calibrated, start, stages)
        count = full_count(keep, len(start), len(pinned))
        if isinstance(memory, bool) or not isinstance(memory, int) or memory < 0:
            raise ValueError(f"memory must be a number of bytes, not {memory!r}")

        layers = calibrated.layout.layers
        options: dict[str, object] = {
            "layers": {"indexed": list(layers.indexed), "lettered": list(layers.lettered)},
            "start": str(start),
            "pinned": pinned,
            **method_keys,
            "config": calibrated.option_keys,
        }
        if answer_masks is not None:
            options["answers"] = digest_of(answer_masks)
        result = _resumed(path, SearchResult(count, identities.identify(calibrated, samples) | options), calibrated)
        agreed = result.identity, count, result.path, result.costs
        ranks.require_same("model, batches, options and saved search", agreed)
        self._model, self.result, self._path = calibrated, result, path if ranks.rank == 0 else None
        self._samples, self._answers, self._ranks, self._memory = samples, answer_masks, ranks, memory

    def run(self) -> SearchResult:
        model, result = self._model, self.result
        started = time.perf_counter() - result.seconds

        def save() -> None:
            result.seconds = time.perf_counter() - started
            if self._path is not None:
                result.save(self._path)

        with model.eval_mode():
            if result.method == "greedy":
                evaluator = PatternEvaluator(model, self._samples, self._ranks, self._memory, self._answers)
                greedy.finish(model, result, evaluator, save)
            elif not result.finished:
                table = profile.cost_table(model, self._samples, self._answers, self._ranks, self._memory)
                best = profile.best_patterns(table, result.identity["start"], result.identity["pinned"])
                result.path = [(Pattern(letters), cost) for letters, cost in best]
                result.layer_passes = profile.PASSES * model.depth
        save()
        return result


def checked_method(method: str, exact: bool) -> identities.Identity:
    """The keys that state these in an identity. One that names no method is greedy."""
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}, not {method!r}")
    if arguments.flag("exact", exact) and method != "greedy":
        raise ValueError("exact is an option of the greedy method, and a profile has no steps for it to change")
    return {"exact": exact} if method == "greedy" else {"exact": exact, "method": method}


def continued(saved: SearchResult, fresh: SearchResult) -> SearchResult:
    """What a search goes on from. A greedy one takes only the patterns of a profile, and measures them itself."""
    if saved.method != fresh.method:
        profiled = {"profiled": [str(pattern) for pattern, _ in saved.path]} if saved.path else {}
        return SearchResult(fresh.keep, fresh.identity | profiled)
    identity = saved.identity | fresh.identity
    held_out = saved.held_out if saved.keep == fresh.keep else None
    return dataclasses.replace(saved, keep=fresh.keep, identity=identity, held_out=held_out)


def _resumed(save: Path | None, fresh: SearchResult, model: CalibrationModel) -> SearchResult:
    if save is None or not save.exists() or not save.stat().st_size:
        return fresh
    result = SearchResult.load(save)
    saved = identities.upgraded(result.identity, fresh.identity, model)
    saved.setdefault("layers", fresh.identity["layers"])  # which older files do not list
    saved["config"] = fresh.identity["config"]  # which only restates k
    is_refined = (result.method, fresh.method) == ("profile", "greedy")
    free = ("profiled", "method", "exact", "samples", "answers") if is_refined else ("profiled",)
    identities.require_same(save, *({key: x[key] for key in x if key not in free} for x in (saved, fresh.identity)))
    return continued(result, fresh)


def _checked_answers(answers: Iterable[Tensor], samples: list[Tensor]) -> list[Tensor]:
    masks = list(answers)
    for mask in masks:
        arguments.tensors(answers=mask)
    if [(mask.dtype, mask.shape) for mask in masks] != [(torch.bool, tokens.shape) for tokens in samples]:
        raise ValueError("answers must hold a bool mask of the shape of each batch")
    if not any(mask[:, 1:].any() for mask in masks):
        raise ValueError("answers marks no token that is predicted")
    return masks


def full_count(keep: float | Fraction, layers: int, pinned: int) -> int:
    if isinstance(keep, bool) or not isinstance(keep, numbers.Real) or not 0 < float(keep) <= 1:
        raise ValueError(f"keep must be a share above 0 and at most 1, such as 0.25, not {keep!r}")
    count = max(1, math.floor(float(keep) * layers + 0.5 + 1e-9))
    if count < pinned:
        raise ValueError(f"keep leaves {count} Full layers, but each of the {pinned} stages must start with one")
    return count


def pinned_places(model: CalibrationModel, start: Pattern, stages: int | Sequence[int]) -> list[int]:
    """The places in the pattern of each stage's first indexer layer."""
    depth = model.depth
    if not isinstance(stages, Sequence):
        if arguments.integer("stages", stages, least=1) > depth:
            raise ValueError(f"stages is {stages}, but the model has {depth} layers")
        # As vLLM divides them: the layers left over go to the stages just before the last.
        size, spare = divmod(depth, stages)
        stages = [stage * size + max(0, stage - (stages - 1 - spare)) for stage in range(stages)]
    if any(arguments.integer("stages", layer, least=0) >= depth for layer in stages):
        raise ValueError(f"stages must list layers below {depth}, not {list(stages)}")
    earlier_indexers = {sum(indexed < layer for indexed in model.indexed_layers) for layer in stages}
    places = sorted(({0} | earlier_indexers) - {len(start)})
    for place in places:
        if start[place] == "S":
            raise ValueError(
                f"layer {model.indexed_layers[place]} starts a stage, but has no indexer weights to be Full"
            )
    return places
