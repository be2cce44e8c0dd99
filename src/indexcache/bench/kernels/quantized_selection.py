"""Selecting by rounded scores: the speed of certified selection, and the recall of each quantised indexer."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from indexcache import ops, patch
from indexcache.attention.hooks import Hook
from indexcache.attention.indexing import Indexing, spread_outliers
from indexcache.backends import cpu
from indexcache.bench.demo_race import converted
from indexcache.bench.harness import OURS, Result, Setting
from indexcache.bench.random_inputs import OpInputs, OpShape
from indexcache.cache.formats import FORMATS
from indexcache.checkpoint import pretrained
from indexcache.hf.installation import installation_of
from indexcache.sample import DEMO_MODEL, DEMO_TOP_K, sample_text

_QUERIES = 48  # the last of each layer's, that certified selection is timed on


def certified(setting: Setting) -> Iterator[Result]:
    """Against the full scan: on Gaussian keys, on near ties that make it fall back, and on a model."""
    sizes = (64, 1 << 15), (32, 1 << 17), (16, 1 << 20)
    gaussian = [OpShape(queries, heads, 128, keys, 2048) for queries, keys in sizes for heads in (64, 32)]
    ties = [OpShape(64, 32, 128, keys, 2048) for keys in (1 << 13, 1 << 15)]
    if setting.quick:
        gaussian = ties = [OpShape(16, 16, 128, 8192, 64)]
    for source, shapes in (("Gaussian keys", gaussian), ("near ties", ties)):
        for shape in shapes:
            x = OpInputs.random(setting, shape)
            keys = x.k[0] + x.k * 2.0**-12 if source == "near ties" else x.k
            yield _against_full_scan(setting, source, [(x.q, keys, x.weights)], shape.top_k)
    if not setting.quick:
        layers = _for_each_indexer(setting, _last_queries, samples=2)
        yield _against_full_scan(setting, f"every layer of {DEMO_MODEL}", layers, DEMO_TOP_K)


def recall(setting: Setting) -> Iterator[Result]:
    """How many of the exact indices each format keeps, on a real model's activations."""
    length = 8 * DEMO_TOP_K
    layers = _for_each_indexer(setting, _hits, samples=1, length=length)
    figures = {name: float(torch.cat([hits[name] for hits in layers]).float().mean()) for name in layers[0]}
    yield Result("recall, queries and keys both quantised", f"{length} tokens, k={DEMO_TOP_K}", figures=figures)


def _against_full_scan(
    setting: Setting, source: str, layers: list[tuple[Tensor, Tensor, Tensor]], top_k: int
) -> Result:
    """Each layer is its queries, keys and weights. A time is that of all the layers."""

    def select(_: None) -> list[Tensor]:
        return [ops.select(*layer, top_k) for layer in layers]

    def scores_alone(_: None) -> None:
        for layer in layers:
            ops.index_scores(*layer)

    full_scan = cpu.certifying("never")(select)
    (queries, heads, head_dim), keys = layers[0][0].shape, len(layers[0][1])
    rows, shape = len(layers) * queries, OpShape(queries, heads, head_dim, keys, top_k)
    result = Result(f"certified select, {source}", str(shape), flops=2 * rows * heads * head_dim * keys)
    with cpu.certifying() as tally:
        found = torch.cat(select(None))
    result.errors[OURS] = float((found != torch.cat(full_scan(None))).float().mean())
    result.figures = {
        "share of rows certified": tally.certified_rows / rows,
        "share of their keys rescored": tally.rescored_keys / max(tally.certified_rows * keys, 1),
    }
    result.seconds = setting.race({OURS: select, "full scan": full_scan, "index_scores alone": scores_alone})
    return result


@torch.no_grad()
def _for_each_indexer(setting: Setting, look: Callable[[Indexing], Any], samples: int, length: int = 0) -> list[Any]:
    """What `look` finds in each layer of the converted demo model, as it reads text: by default, whole contexts."""
    found = []

    class Looking(Hook):
        def select(self, indexing: Indexing) -> Tensor:
            found.append(look(indexing))
            return indexing.run()

    folder = str(converted(DEMO_MODEL))
    model = pretrained.load_model(folder, setting.dtype).to(setting.device)
    length = length or model.config.max_position_embeddings
    tokens = pretrained.load_tokenizer(folder, model.config)(sample_text()[: 16 * length], verbose=False).input_ids
    patch(model)
    with installation_of(model).hooked(lambda arguments: Looking()):
        model.model(torch.tensor(tokens[: samples * length], device=setting.device).view(-1, length), use_cache=False)
    return found


def _last_queries(indexing: Indexing) -> tuple[Tensor, Tensor, Tensor]:
    """With the keys of all the samples, as one context."""
    length = indexing.ends.shape[1]
    query = indexing.queries(slice(length - _QUERIES, length))
    return query.q[-1], indexing.keys.flatten(0, 1).clone(), query.weights[-1]


def _hits(indexing: Indexing) -> dict[str, Tensor]:
    """Selects again in each format, and marks those of its indices that the exact selection has too."""
    exact, keys, top_k = indexing.run(), indexing.keys, indexing.top_k
    span = slice(top_k, exact.shape[1])  # the queries that have a choice
    query, hits = indexing.queries(span), {}
    is_exact = torch.zeros((*query.q.shape[:2], keys.shape[1]), dtype=torch.bool, device=keys.device)
    is_exact.scatter_(-1, exact[:, span].long(), True)

    padded = [functional.pad(x, (0, -x.shape[-1] % 32)) for x in (query.q, keys)]
    rotated = [spread_outliers(x, int8=True) for x in (query.q, keys)]
    for suffix, pair in (("", padded), (", rotated", rotated)):
        for name in ("int8", "fp8", "mxfp4"):
            q, k = (
                pair if name == "int8" else (FORMATS[name].decode(*FORMATS[name].encode(x.float(), True)) for x in pair)
            )
            found = ops.select(q, k, query.weights, top_k, ends=indexing.ends[:, span], int8=name == "int8")
            hits[name + suffix] = is_exact.gather(-1, found.long()).flatten()
    return hits
