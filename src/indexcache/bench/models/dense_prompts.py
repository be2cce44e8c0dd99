"""Dense models, patched and stock: the time to read a prompt, and that for each token after it."""

import copy
import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from indexcache import Pattern, patch
from indexcache.bench.charts import SMOLLM2_WORK
from indexcache.bench.harness import OURS, STOCK, Result, Setting, Turns
from indexcache.bench.models import random_models
from indexcache.checkpoint import pretrained
from indexcache.sample import DEMO_MODEL, DEMO_PATTERN, DEMO_TOP_K, sample_text


class RealModel(NamedTuple):
    title: str
    name: str
    pattern: Pattern
    top_k: int

    def load(self, dtype: torch.dtype) -> tuple[Any, Tensor]:
        """The model, and the sample text's tokens [1,S]."""
        model = pretrained.load_model(self.name, dtype)
        tokenizer = pretrained.load_tokenizer(self.name, model.config)
        return model, torch.tensor([tokenizer(sample_text(), verbose=False).input_ids])

    def shape(self, length: int) -> str:
        return _shape(length, self.pattern, self.top_k)


SMOLLM2 = RealModel(SMOLLM2_WORK, DEMO_MODEL, DEMO_PATTERN, DEMO_TOP_K)
GRANITE = RealModel("Granite 4.0 350M", "ibm-granite/granite-4.0-350m", Pattern("FSFSSFSSSSSSSFSFSSSSFSFSSSSS"), 1024)
_SMOLLM2_360M = RealModel(
    "SmolLM2-360M", "HuggingFaceTB/SmolLM2-360M-Instruct", Pattern("FFSFFSSSSFSSSSSSSFFSFSSSSSSSSSSS"), 512
)

Patches = dict[str, dict[str, Any]]  # the arguments of `patch`, by contender
_AUTO: Patches = {"auto": {"pattern": "auto"}}
_EVERY_KEY: Patches = {"our kernels, with no sparsity": {"top_k": 8192}}


def smollm2(setting: Setting) -> Iterator[Result]:
    return _real(setting, SMOLLM2, [256, 512, 1024, 2048, 4096, 8000], _AUTO | _EVERY_KEY)


def smollm2_360m(setting: Setting) -> Iterator[Result]:
    smaller_k: Patches = {f"auto, k={k}": {"pattern": "auto", "top_k": k} for k in (1024, 512, 256)}
    return _real(setting, _SMOLLM2_360M, [8000], _AUTO | smaller_k | _EVERY_KEY)


def granite(setting: Setting) -> Iterator[Result]:
    return _real(setting, GRANITE, [1024, 32000], _AUTO)


def qwen3(setting: Setting) -> Iterator[Result]:
    length = 96 if setting.quick else setting.tokens or 32768
    return _random_layers(setting, "four layers of Qwen3-0.6B's shape", [length])


def _real(setting: Setting, real: RealModel, lengths: list[int], others: Patches) -> Iterator[Result]:
    if setting.quick:
        return _random_layers(setting, real.title, [32, 96])
    model, tokens = (x.to(setting.device) for x in real.load(setting.dtype))
    prompts = [tokens[:, :length] for length in ([setting.tokens] if setting.tokens else lengths)]
    return _compare(setting, real.title, model, real.pattern, real.top_k, prompts, others)


def _shape(length: int, pattern: Pattern, top_k: int) -> str:
    return f"{length} tokens, {str(pattern).count('F')} of {len(pattern)} Full, k={top_k}"


def _random_layers(setting: Setting, work: str, lengths: list[int]) -> Iterator[Result]:
    model = random_models.qwen3(setting)
    prompts = [torch.randint(model.config.vocab_size, (1, length), device=setting.device) for length in lengths]
    return _compare(setting, work, model, Pattern("FSSS"), 16 if setting.quick else 1024, prompts, {})


@torch.no_grad()
def _compare(
    setting: Setting, work: str, stock: Any, pattern: Pattern, top_k: int, prompts: list[Tensor], others: Patches
) -> Iterator[Result]:
    """Decoding is bound by memory, and its fastest dtype may not be prefill's. So it is timed in both."""
    other = "float32" if setting.dtype == torch.bfloat16 else "bfloat16"
    patches = {OURS: {"pattern": pattern, "top_k": top_k}} | others
    models, caches = {STOCK: stock, f"{STOCK}, {other}": copy.deepcopy(stock).to(getattr(torch, other))}, {}
    for (name, arguments), suffix in itertools.product(patches.items(), ("", f", {other}")):
        source = models[STOCK + suffix]
        models[name + suffix] = copy.deepcopy(source, memo={id(weight): weight for weight in source.parameters()})
        patch(models[name + suffix], **arguments)

    def read(name: str, tokens: Tensor) -> None:
        caches[name] = models[name](tokens, use_cache=True, logits_to_keep=1).cache

    for prompt in prompts:
        length, readers = prompt.shape[1], {name: partial(read, name) for name in (*patches, STOCK)}
        shape = _shape(length, pattern, top_k)
        for reader in readers.values():
            reader(setting.warm_up_part(prompt))
        seconds = setting.race(readers, [prompt], Turns(min(5, math.ceil(4096 / length))))
        yield Result(f"{work} prefill", shape, seconds, figures={"keys": length})

        steps = {name: _continuing(model, caches[STOCK]) for name, model in models.items()}
        seconds = setting.race(steps, [prompt[:, -1:]], Turns(5, in_a_row=4))
        yield Result(f"{work} decode", shape, seconds, figures={"keys": length})


def _continuing(model: Any, cache: Any) -> Any:
    """The model's decode step, on its own copy of the cache."""
    own = copy.deepcopy(cache)
    for layer in own.layers:
        layer.keys, layer.values = layer.keys.to(model.dtype), layer.values.to(model.dtype)
    return partial(model, cache=own, use_cache=True, logits_to_keep=1)
