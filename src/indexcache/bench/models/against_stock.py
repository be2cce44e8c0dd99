"""Single layers of the DSA models, patched and stock: prefill, decode and a training step."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from indexcache import patch
from indexcache.bench.harness import OURS, STOCK, Result, Setting, Turns, relative_error
from indexcache.bench.memory import free_bytes
from indexcache.bench.models import random_models
from indexcache.bench.models.random_models import advance, twin


def glm5(setting: Setting) -> Iterator[Result]:
    return _layer(setting, "GLM-5 layer", random_models.glm5(setting), stock_bytes=450, long=8192)


def v4_flash(setting: Setting) -> Iterator[Result]:
    model = random_models.v4_flash_attention(setting)
    return _layer(setting, "V4-Flash attention", model, stock_bytes=1000, long=32768)


def qwen_next(setting: Setting) -> Iterator[Result]:
    """Stock survives the middle length on 24 GiB, but not twice that. Memory leaves out the output and the cache."""
    work, stock = "Qwen3.8-Flash-Next attention", random_models.FlashNextAttention(setting)
    ours, steps = twin(stock), {}
    patch(ours.attention)
    short, both, long = (32, 96, 192) if setting.quick else (8192, setting.tokens or 32768, 131072)
    for length, models in ((short, {OURS: ours}), (both, {OURS: ours, STOCK: stock}), (long, {OURS: ours})):
        # For each pair, stock holds the indexer's scores, twice, and the mask as bytes and as floats.
        result, outputs = _prefill(setting, work, models, length, stock_bytes=12)
        for name, output in outputs.items():
            (layer,) = output.cache.layers
            kept = output.last_hidden_state, layer.keys, layer.values, *layer.compressed_states.values()
            result.peak_bytes[name] = max(0, result.peak_bytes[name] - sum(x.nbytes for x in kept))
            steps[name, length] = partial(advance, models[name], output.cache)
        yield result
    seconds = setting.race(steps, setting.randn(15 * len(steps), 1, 1, ours.config.hidden_size).unbind(), Turns(15))
    for length in (short, both, long):
        yield Result(
            f"{work} decode", f"{length} tokens", {name: x for (name, at), x in seconds.items() if at == length}
        )


def training(setting: Setting) -> Iterator[Result]:
    """A step of one GLM-5 layer: against stock, and at lengths that stock does not survive."""
    both, *long = (96, 64, 192) if setting.quick else (4096, 3200, 32768)
    # With few different tokens, most keys would tie but for their positions.
    stock = random_models.glm5(setting, kind=transformers.AutoModelForCausalLM, vocab_size=512).train()
    yield _train(setting, "GLM-5 layer training step", _contenders(stock), setting.tokens or both)
    for length in long:
        model = twin(stock)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        handle = patch(model, indexer_loss=1.0)
        result = _train(setting, "GLM-5 layer training step, checkpointed, with indexer_loss", {OURS: model}, length)
        result.figures["KL"] = handle.take_losses()["indexer_loss"]
        yield result


def _layer(setting: Setting, work: str, stock: Any, stock_bytes: int, long: int) -> Iterator[Result]:
    """Both contenders at one length, and ours alone at a length that stock does not survive on 24 GiB."""
    pair, (both, alone) = _contenders(stock), (96, 192) if setting.quick else (4096, long)
    for length, models in ((setting.tokens or both, pair), (alone, {OURS: pair[OURS]})):
        result, outputs = _prefill(setting, work, models, length, stock_bytes)
        yield result
        steps = {name: partial(advance, models[name], output.cache) for name, output in outputs.items()}
        tokens = setting.randn(9 * len(steps), 1, 1, stock.config.hidden_size).unbind()
        yield Result(f"{work} decode", f"{length} tokens", setting.race(steps, tokens, Turns(1, in_a_row=9)))


def _prefill(
    setting: Setting, work: str, models: dict[str, Any], length: int, stock_bytes: int
) -> tuple[Result, dict[str, Any]]:
    """The result, and the output of each model that ran."""
    result, outputs = Result(f"{work} prefill", f"{length} tokens"), {}
    hidden = setting.randn(1, length, models[OURS].config.hidden_size)
    for name, model in _that_fit(setting, result, models, stock_bytes * length**2).items():
        advance(model, None, setting.warm_up_part(hidden))
        outputs[name] = setting.once(result, name, advance, model, None, hidden)
    if STOCK in outputs:
        difference = relative_error(outputs[STOCK].last_hidden_state, outputs[OURS].last_hidden_state)
        result.figures["relative difference from stock"] = difference
    return result, outputs


def _train(setting: Setting, work: str, models: dict[str, Any], length: int) -> Result:
    """The forward and backward passes. An optimiser's step would be the same for every contender."""

    def step(model: Any, tokens: Tensor) -> None:
        model(tokens, labels=tokens, use_cache=False).loss.backward()

    result, gradients = Result(work, f"{length} tokens"), {}
    tokens = torch.randint(models[OURS].config.vocab_size, (1, length), device=setting.device)
    for name, model in _that_fit(setting, result, models, 900 * length**2).items():
        step(model, setting.warm_up_part(tokens))
        model.zero_grad()
        setting.once(result, name, step, model, tokens)
        # This projection makes the cached rows, so all of attention's backward pass feeds it.
        gradients[name] = model.model.layers[0].self_attn.kv_a_proj_with_mqa.weight.grad
        model.zero_grad()
    if STOCK in gradients:
        difference = relative_error(gradients[STOCK], gradients[OURS])
        result.figures["relative difference of a gradient from stock's"] = difference
    return result


def _contenders(stock: Any) -> dict[str, Any]:
    ours = twin(stock)
    patch(ours)
    return {OURS: ours, STOCK: stock}


def _that_fit(setting: Setting, result: Result, models: dict[str, Any], stock_needs: int) -> dict[str, Any]:
    """Stock needs some bytes for each pair of tokens, and is skipped if the device does not have them."""
    if STOCK in models and stock_needs > free_bytes(setting.device):
        result.skipped[STOCK] = f"needs about {stock_needs >> 30} GiB"
        return {OURS: models[OURS]}
    return models
