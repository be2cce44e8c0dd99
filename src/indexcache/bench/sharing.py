"""What IndexCache gains: four GLM-5 attention layers over a long cache, as FSSS and as FFFF."""

import statistics
from functools import partial
from typing import Any

import torch
from torch import nn

from indexcache.bench.layers import glm5_model
from indexcache.bench.timing import OURS, Case, Result, Setting
from indexcache.hf.compat import require_transformers
from indexcache.hf.patch import patch

_ALL = "all Full"


def cases(setting: Setting) -> list[Case]:
    require_transformers()
    return [partial(_measure, setting)]


@torch.no_grad()
def _measure(setting: Setting) -> list[Result]:
    past, chunk = (300, 16) if setting.quick else (200_000, 256)
    model = glm5_model(setting, layers=4, intermediate_size=8)
    for layer in model.layers:
        layer.mlp = nn.Identity()
    indexing = _Stopwatch(setting, [layer.self_attn.indexer for layer in model.layers])
    patterns = {OURS: "FSSS", _ALL: "FFFF"}
    caches = {name: _filled_cache(setting, model, pattern, past) for name, pattern in patterns.items()}

    results = []
    for phase, tokens, rounds in (("prefill", chunk, 5), ("decode", 1, 15)):
        hidden = setting.randn(1, tokens, model.config.hidden_size)
        times: dict[str, list[tuple[float, float]]] = {name: [] for name in patterns}
        for _ in range(2 if setting.quick else rounds + 1):
            for name, pattern in patterns.items():
                patch(model, pattern)
                indexing.seconds, started = 0.0, setting.clock()
                model(inputs_embeds=hidden, cache=caches[name])
                times[name].append((setting.clock() - started, indexing.seconds))
        seconds = {name: statistics.median(whole for whole, _ in runs[1:]) for name, runs in times.items()}
        share = statistics.median(part / whole for whole, part in times[_ALL][1:])
        figures = {"the indexers' share of all Full": share, "ceiling of the speed-up": 1 / (1 - 0.75 * share)}
        shape = f"{tokens} tokens after {past}"
        results.append(Result(f"four GLM-5 attention layers as FSSS, {phase}", shape, seconds, figures=figures))
    return results


class _Stopwatch:
    """Adds up the time spent in some modules."""

    def __init__(self, setting: Setting, modules: list[nn.Module]) -> None:
        self.seconds = 0.0

        def add(sign: int, *_: Any) -> None:
            self.seconds += sign * setting.clock()

        for module in modules:
            module.register_forward_pre_hook(partial(add, -1))
            module.register_forward_hook(partial(add, 1))


def _filled_cache(setting: Setting, model: Any, pattern: str, length: int) -> Any:
    """Random rows stand in for a prefill, which would take hours on a CPU."""
    patch(model, pattern)
    cache = model(inputs_embeds=setting.randn(1, 2, model.config.hidden_size), use_cache=True).cache
    for layer in cache.layers:
        layer.keys, layer.values = (setting.randn(1, 1, length, x.shape[-1]) for x in (layer.keys, layer.values))
        for name, states in layer.compressed_states.items():
            layer.compressed_states[name] = setting.randn(1, length, states.shape[-1])
    return cache
