"""Dense models, patched and stock: the time to read a prompt, and that for each token after it."""

import copy
import itertools
import math
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from indexcache.bench.timing import OURS, STOCK, Case, Result, Setting, crossover
from indexcache.checkpoint import pretrained
from indexcache.files import replaced_file
from indexcache.hf.patch import patch
from indexcache.pattern import Pattern
from indexcache.sample import DEMO_MODEL, DEMO_PATTERN, DEMO_TOP_K, sample_text

SMOLLM2 = "SmolLM2-135M"

_DECODE_ROUNDS, _STEPS_IN_A_ROUND = 5, 4
_TOY = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
_QWEN3_06B = {
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
}


def smollm2_cases(setting: Setting) -> list[Case]:
    return [partial(_smollm2, setting)]


def qwen3_cases(setting: Setting) -> list[Case]:
    return [partial(_qwen3, setting)]


def plot(results: list[dict[str, Any]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    panels = ("prefill", "seconds to the first token", 1), ("decode", "milliseconds for each later token", 1e3)
    for axes, (phase, label, scale) in zip(figure.subplots(1, 2), panels, strict=True):
        points = [result for result in results if result["work"] == f"{SMOLLM2} {phase}"]
        lengths = [point["figures"]["keys"] for point in points]
        for name, style in ((STOCK, "s--C1"), (OURS, "o-C0")):
            axes.plot(lengths, [scale * _fastest(point, name) for point in points], style, label=name, markersize=4)
        gains = [_fastest(point, STOCK) / _fastest(point, OURS) for point in points]
        if crossing := crossover(lengths, gains):
            axes.axvline(
                crossing, color="grey", linestyle=":", label=f"crossover, about {round(crossing, -2):,.0f} tokens"
            )
        axes.set(xlabel="tokens in the context", ylabel=label, ylim=0, xlim=0)
        axes.set_title(f"{phase}: {min(gains):.1f}x to {max(gains):.1f}x stock's speed", fontsize=10)
        axes.grid(alpha=0.3)
        axes.legend(fontsize=9)
    figure.suptitle(f"{SMOLLM2}, 8 of 30 layers Full, k={DEMO_TOP_K}\n{title}", fontsize=9, parse_math=False)
    with replaced_file(path) as scratch:
        figure.savefig(scratch, format=path.suffix[1:].lower(), dpi=110)


def _fastest(result: dict[str, Any], contender: str) -> float:
    """Its seconds in whichever dtype suits it."""
    return min(seconds for name, seconds in result["seconds"].items() if name.startswith(contender))


def _smollm2(setting: Setting) -> list[Result]:
    if setting.quick:
        model, lengths, pattern, top_k = _random_layers(setting, _TOY), [32, 96], Pattern("FSSS"), 16
        tokens = torch.randint(model.config.vocab_size, (1, lengths[-1]))
    else:
        model, pattern, top_k = pretrained.load_model(DEMO_MODEL, setting.dtype), DEMO_PATTERN, DEMO_TOP_K
        lengths = [setting.tokens] if setting.tokens else [256, 512, 1024, 2048, 4096, 8000]
        tokenizer = pretrained.load_tokenizer(DEMO_MODEL, model.config)
        tokens = torch.tensor([tokenizer(sample_text(), verbose=False).input_ids])
    contest = _Contest(setting, model.to(setting.device), pattern, top_k)
    return [result for length in lengths for result in contest.run(SMOLLM2, tokens[:, :length])]


def _qwen3(setting: Setting) -> list[Result]:
    sizes, length, top_k = (_TOY, 96, 16) if setting.quick else (_QWEN3_06B, setting.tokens or 32768, 1024)
    model = _random_layers(setting, sizes)
    tokens = torch.randint(model.config.vocab_size, (1, length))
    return _Contest(setting, model, Pattern("FSSS"), top_k).run("four layers of Qwen3-0.6B's shape", tokens)


def _random_layers(setting: Setting, sizes: dict[str, Any]) -> Any:
    """The vocabulary is small, since the output head would outweigh four layers."""
    from transformers import AutoModelForCausalLM, Qwen3Config

    keys: dict[str, Any] = {"num_hidden_layers": 4, "vocab_size": 1024, "max_position_embeddings": 1 << 17, **sizes}
    model = AutoModelForCausalLM.from_config(Qwen3Config(**keys), dtype=setting.dtype)
    for layer in model.model.layers:
        # With flat attention every score would tie at 0, and all queries would select the same, cached, rows.
        layer.self_attn.q_norm.weight.data *= 3
    return model.to(setting.device).eval()


class _Contest:
    """Decoding is bound by memory, and its fastest dtype may not be prefill's. So it is timed in both."""

    def __init__(self, setting: Setting, stock: Any, pattern: Pattern, top_k: int) -> None:
        self._setting, self._description = setting, f"{str(pattern).count('F')} of {len(pattern)} Full, k={top_k}"
        self._models = {OURS: copy.deepcopy(stock), STOCK: stock}
        other = "float32" if setting.dtype == torch.bfloat16 else "bfloat16"
        self._models |= {f"{name}, {other}": copy.deepcopy(stock).to(getattr(torch, other)) for name in (OURS, STOCK)}
        for name, model in self._models.items():
            if name.startswith(OURS):
                patch(model, pattern, top_k=top_k)

    @torch.no_grad()
    def run(self, work: str, tokens: Tensor) -> list[Result]:
        tokens, length = tokens.to(self._setting.device), tokens.shape[1]
        prefill, decode = (
            Result(f"{work} {phase}", f"{length} tokens, {self._description}", figures={"keys": length})
            for phase in ("prefill", "decode")
        )
        times: dict[str, list[float]] = {OURS: [], STOCK: []}
        for name in times:
            self._timed(name, tokens[:, : 16 if tokens.is_cpu else length], None)  # warms up, and on a GPU compiles
        for _, name in itertools.product(range(min(5, math.ceil(4096 / length))), times):
            seconds, cache = self._timed(name, tokens, None)
            times[name].append(seconds)
        prefill.seconds = {name: statistics.median(values) for name, values in times.items()}
        decode.seconds = self._decode(cache, tokens[:, -1:])
        return [prefill, decode]

    def _decode(self, cache: Any, token: Tensor) -> dict[str, float]:
        """Every contender continues a copy of the same cache."""
        caches = {name: copy.deepcopy(cache) for name in self._models}
        for name, own in caches.items():
            for layer in own.layers:
                layer.keys, layer.values = (x.to(self._models[name].dtype) for x in (layer.keys, layer.values))
        times: dict[str, list[float]] = {name: [] for name in caches}
        for _, name in itertools.product(range(_DECODE_ROUNDS), caches):
            times[name] += [self._timed(name, token, caches[name])[0] for _ in range(_STEPS_IN_A_ROUND)]
        return {name: statistics.median(values) for name, values in times.items()}

    def _timed(self, name: str, tokens: Tensor, cache: Any) -> tuple[float, Any]:
        started = self._setting.clock()
        output = self._models[name](tokens, cache=cache, use_cache=True, logits_to_keep=1)
        return self._setting.clock() - started, output.cache
