"""`search`: the pattern with the least loss, by the greedy method of the IndexCache paper."""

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
from indexcache.calibrate.model import CalibrationModel
from indexcache.calibrate.ranks import Ranks
from indexcache.calibrate.search.evaluator import PatternEvaluator
from indexcache.checkpoint.fingerprint import digest_of
from indexcache.ops import arguments
from indexcache.pattern import Pattern
from indexcache.progress import bar
from indexcache.search_result import SearchResult

DEFAULT_MEMORY = 2 << 30
_RUINED = 1e30  # stands for a loss that is not finite, which JSON cannot hold


def search(
    model: nn.Module,
    batches: Iterable[Tensor],
    keep: float | Fraction = 0.25,
    *,
    exact: bool = False,
    stages: int | Sequence[int] = 1,
    save: str | os.PathLike[str] | None = None,
    memory: int = DEFAULT_MEMORY,
    distributed: bool = True,
    top_k: int | None = None,
    answers: Iterable[Tensor] | None = None,
) -> SearchResult:
    """Makes one layer Shared at a time, each time the one that adds the least loss on `batches` of [B,T] token ids.

    `keep` is the share of the indexer layers that stay Full. `exact` measures every layer at every step; the default
    measures again only the layer that looked best. `stages`, a number of pipeline stages or the first layer of each,
    keeps those layers Full. `save` names a JSON file that is written as the search goes, and resumed if it exists.
    `memory` bounds the bytes of saved activations. The model is left as it was.

    `top_k` is as in `patch`; the default is the patch's, or else the config's. `answers` has a bool [B,T] mask for each
    batch, of tokens that can only be predicted by retrieving them from far back. A tenth of their mean loss is added.

    If torch.distributed is initialised, every rank makes this call with the same arguments, and they share the work.

    >>> import indexcache
    >>> result = indexcache.search(model, [input_ids], keep=0.5)
    >>> str(result.pattern).count("F")
    2
    """
    calibrated, ranks = CalibrationModel(model, top_k), Ranks.current(distributed)
    samples = calibrated.checked_batches(batches)
    answer_masks = None if answers is None else _checked_answers(answers, samples)
    start = calibrated.layout.fullest_pattern()
    pinned = _pinned(calibrated, start, stages)
    count = _count(keep, len(start), len(pinned))
    if isinstance(memory, bool) or not isinstance(memory, int) or memory < 0:
        raise ValueError(f"memory must be a number of bytes, not {memory!r}")

    layers = calibrated.layout.layers
    options: dict[str, object] = {
        "layers": {"indexed": list(layers.indexed), "lettered": list(layers.lettered)},
        "start": str(start),
        "pinned": pinned,
        "exact": arguments.flag("exact", exact),
    }
    if answer_masks is not None:
        options["answers"] = digest_of(answer_masks)
    result = _resumed(save, SearchResult(count, identities.identify(calibrated, samples) | options), calibrated)
    ranks.require_same("model, batches, options and saved search", (result.identity, count, result.path, result.costs))
    evaluator = PatternEvaluator(calibrated, samples, ranks, memory, answer_masks)
    earlier_passes, started = result.layer_passes, time.perf_counter() - result.seconds

    with calibrated.eval_mode(), bar(None, "Searching", "layer", max(0, str(start).count("F") - count)) as progress:
        while True:
            result.layer_passes = earlier_passes + evaluator.layer_passes
            result.seconds = time.perf_counter() - started
            if save is not None and ranks.rank == 0:
                result.save(save)
            if result.finished:
                return result
            _advance(result, evaluator)
            progress.set_postfix_str(f"loss {result.path[-1][1]:.4f}, {result.layer_passes} passes", refresh=False)
            progress.update(len(result.path) - 1 - progress.n)


def paper_passes(result: SearchResult, depth: int) -> int:
    """The layer passes for each sample that the paper's search takes: a whole forward for every trial."""
    counts = [str(pattern).count("F") for pattern, _ in result.path]
    return depth * sum(count - len(result.identity["pinned"]) for count in counts if count > result.keep)


def _advance(result: SearchResult, evaluator: PatternEvaluator) -> None:
    """Takes one measurement, or one step."""
    if not result.path:
        start = result.identity["start"]
        if not math.isfinite(loss := evaluator.loss(start, start)):
            raise ValueError(f"the loss is {loss}; the model's weights or activations are not finite")
        result.path.append((Pattern(start), loss))
        return

    step, (pattern, loss) = len(result.path), result.path[-1]
    letters = str(pattern)
    free = [place for place, letter in enumerate(letters) if letter == "F" and place not in result.identity["pinned"]]
    costs = {place: result.costs.get(place, (-math.inf, 0)) for place in free}
    # Costs seldom fall as other layers go, so a fresh one that beats every stale one is very probably the least.
    # Later layers win ties, since their passes are shorter.
    order = sorted(free, key=lambda place: (costs[place][0], -place))
    stale = [place for place in (order if result.identity["exact"] else order[:1]) if costs[place][1] != step]
    place = (stale or order)[0]
    trial = f"{letters[:place]}S{letters[place + 1 :]}"
    if stale:
        cost = evaluator.loss(trial, letters) - loss
        result.costs[place] = cost if math.isfinite(cost) else _RUINED, step
    else:
        result.path.append((Pattern(trial), loss + result.costs.pop(place)[0]))


def _resumed(save: str | os.PathLike[str] | None, fresh: SearchResult, model: CalibrationModel) -> SearchResult:
    if save is None or not Path(save).exists() or not Path(save).stat().st_size:
        return fresh
    result = SearchResult.load(save)
    saved = identities.upgraded(result.identity, fresh.identity, model)
    saved.setdefault("layers", fresh.identity["layers"])  # which older files do not list
    identities.require_same(save, saved, fresh.identity)
    result.identity = fresh.identity
    if result.keep != fresh.keep:
        result.keep, result.held_out = fresh.keep, None
    return result


def _checked_answers(answers: Iterable[Tensor], samples: list[Tensor]) -> list[Tensor]:
    masks = list(answers)
    for mask in masks:
        arguments.tensors(answers=mask)
    if [(mask.dtype, mask.shape) for mask in masks] != [(torch.bool, tokens.shape) for tokens in samples]:
        raise ValueError("answers must hold a bool mask of the shape of each batch")
    if not any(mask[:, 1:].any() for mask in masks):
        raise ValueError("answers marks no token that is predicted")
    return masks


def _count(keep: float | Fraction, layers: int, pinned: int) -> int:
    if isinstance(keep, bool) or not isinstance(keep, numbers.Real) or not 0 < float(keep) <= 1:
        raise ValueError(f"keep must be a share above 0 and at most 1, such as 0.25, not {keep!r}")
    count = max(1, math.floor(float(keep) * layers + 0.5 + 1e-9))
    if count < pinned:
        raise ValueError(f"keep leaves {count} Full layers, but each of the {pinned} stages must start with one")
    return count


def _pinned(model: CalibrationModel, start: Pattern, stages: int | Sequence[int]) -> list[int]:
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
