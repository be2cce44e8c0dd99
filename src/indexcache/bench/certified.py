"""Certified selection against the full scan: on Gaussian keys, on near ties that make it fall back, and on a model."""

from functools import partial

import torch
from torch import Tensor

from indexcache import ops
from indexcache.attention.hooks import Hook
from indexcache.attention.indexing import Indexing
from indexcache.backends import cpu
from indexcache.bench.inputs import IndexerInputs
from indexcache.bench.timing import OURS, Case, Result, Setting
from indexcache.sample import DEMO_MODEL, sample_text

_QUERIES = 48  # that are taken from the model


def cases(setting: Setting) -> list[Case]:
    if cpu.refusal(setting.device):
        raise RuntimeError("--only certified measures the C++ kernels, so it needs --device cpu")
    if setting.quick:
        return [partial(_gaussian, setting, 16, 16, 8192, 64), partial(_near_ties, setting, 16, 16, 8192, 64)]
    sizes = (64, 1 << 15), (32, 1 << 17), (16, 1 << 20)
    gaussian = [partial(_gaussian, setting, t, heads, keys, 2048) for t, keys in sizes for heads in (64, 32)]
    ties = [partial(_near_ties, setting, 64, 32, keys, 2048) for keys in (1 << 13, 1 << 15)]
    return [*gaussian, *ties, partial(_activations, setting)]


def _gaussian(setting: Setting, queries: int, heads: int, keys: int, top_k: int) -> list[Result]:
    return _race(setting, "Gaussian keys", [IndexerInputs.random(setting, queries, heads, keys)], top_k)


def _near_ties(setting: Setting, queries: int, heads: int, keys: int, top_k: int) -> list[Result]:
    inputs = IndexerInputs.random(setting, queries, heads, keys)
    inputs.k = inputs.k[0] + inputs.k * 2.0**-12
    return _race(setting, "near ties", [inputs], top_k)


def _activations(setting: Setting) -> list[Result]:
    return _race(setting, f"every layer of {DEMO_MODEL}", _model_inputs(setting), top_k=256)


def _race(setting: Setting, source: str, layers: list[IndexerInputs], top_k: int) -> list[Result]:
    """A time is that of all the layers."""

    def certified(_: None) -> list[Tensor]:
        return [ops.select(x.q, x.k, x.weights, top_k) for x in layers]

    def full_scan(_: None) -> list[Tensor]:
        with cpu.certifying("never"):
            return certified(None)

    def scores_alone(_: None) -> None:
        for x in layers:
            ops.index_scores(x.q, x.k, x.weights)

    (queries, heads, head_dim), keys = layers[0].q.shape, len(layers[0].k)
    rows = len(layers) * queries
    shape = f"{queries} x {heads} heads x {head_dim}, {keys} keys, k={top_k}"
    result = Result(f"certified select, {source}", shape, flops=2 * rows * heads * head_dim * keys)
    with cpu.certifying() as tally:
        found = torch.cat(certified(None))
    result.errors[OURS] = float((found != torch.cat(full_scan(None))).float().mean())
    result.figures = {
        "share of rows certified": tally.certified_rows / rows,
        "share of their keys rescored": tally.rescored_keys / max(tally.certified_rows * keys, 1),
    }
    result.seconds = setting.race({OURS: certified, "full scan": full_scan, "index_scores alone": scores_alone}, [None])
    return [result]


@torch.no_grad()
def _model_inputs(setting: Setting) -> list[IndexerInputs]:
    """Each converted layer's last queries, and its keys for two whole contexts of text."""
    from indexcache.bench.demo_race import converted
    from indexcache.checkpoint import pretrained
    from indexcache.hf.installation import installation_of
    from indexcache.hf.patch import patch

    folder = str(converted(DEMO_MODEL))
    model = pretrained.load_model(folder, setting.dtype)
    length = model.config.max_position_embeddings
    tokens = pretrained.load_tokenizer(folder, model.config)(sample_text()[: 16 * length], verbose=False).input_ids

    patch(model)
    recorder = _Recorder()
    with installation_of(model).hooked(lambda arguments: recorder):
        model.model(torch.tensor(tokens[: 2 * length]).view(2, length), use_cache=False)
    return recorder.layers


class _Recorder(Hook):
    def __init__(self) -> None:
        self.layers: list[IndexerInputs] = []

    def select(self, indexing: Indexing) -> Tensor:
        length = indexing.ends.shape[1]
        query = indexing.queries(slice(length - _QUERIES, length))
        self.layers.append(IndexerInputs(query.q[-1], indexing.keys.flatten(0, 1).clone(), query.weights[-1]))
        return indexing.run()
