"""A training step of one GLM-5 layer with random weights: against stock, and at lengths that stock does not survive."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from indexcache.bench.layers import glm5_model
from indexcache.bench.memory import free_bytes, peak_memory
from indexcache.bench.timing import OURS, STOCK, Case, Result, Setting
from indexcache.hf.compat import require_transformers
from indexcache.hf.patch import patch

_STOCK_BYTES = 900  # about what stock needs for each pair of tokens, to skip a run that would not fit


class _Step(NamedTuple):
    seconds: float
    peak_bytes: int  # beyond the weights
    gradient: Tensor  # of the projection that makes the cached rows, which all of attention's backward pass feeds


def cases(setting: Setting) -> list[Case]:
    require_transformers()
    both, *long = (96, 64, 192) if setting.quick else (4096, 3200, 32768)
    return [
        partial(_against_stock, setting, setting.tokens or both),
        *(partial(_with_indexer_loss, setting, length) for length in long),
    ]


def _against_stock(setting: Setting, length: int) -> list[Result]:
    model, result = _model(setting), Result("GLM-5 layer training step", f"{length} tokens")
    tokens = torch.randint(model.config.vocab_size, (1, length), device=setting.device)
    handle = patch(model)
    steps = {OURS: _step(setting, model, tokens)}
    handle.remove()
    if _STOCK_BYTES * length**2 > free_bytes(setting.device):
        result.skipped[STOCK] = f"needs about {_STOCK_BYTES * length**2 >> 30} GiB"
    else:
        steps[STOCK] = _step(setting, model, tokens)
        ours, stock = steps[OURS].gradient, steps[STOCK].gradient
        result.figures["relative difference of a gradient from stock's"] = float((ours - stock).norm() / stock.norm())
    for name, step in steps.items():
        result.seconds[name], result.peak_bytes[name] = step.seconds, step.peak_bytes
    return [result]


def _with_indexer_loss(setting: Setting, length: int) -> list[Result]:
    model = _model(setting)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    handle = patch(model, indexer_loss=1.0)
    step = _step(setting, model, torch.randint(model.config.vocab_size, (1, length), device=setting.device))
    result = Result("GLM-5 layer training step, checkpointed, with indexer_loss", f"{length} tokens")
    result.seconds[OURS], result.peak_bytes[OURS] = step.seconds, step.peak_bytes
    result.figures["KL"] = handle.take_losses()["indexer_loss"]
    return [result]


def _model(setting: Setting) -> Any:
    from transformers import AutoModelForCausalLM

    # With few different tokens, most keys would tie but for their positions.
    decoder = glm5_model(setting, vocab_size=512)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(decoder.config)
    model.model, config = decoder, decoder.config
    model.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False).to(setting.device, setting.dtype)
    return model.train()


def _step(setting: Setting, model: Any, tokens: Tensor) -> _Step:
    """The forward and backward passes. An optimiser's step would be the same for every contender."""
    warmup = tokens[:, :16] if tokens.is_cpu else tokens  # on a GPU it compiles
    model(warmup, labels=warmup, use_cache=False).loss.backward()
    model.zero_grad()
    with peak_memory(setting.device) as peak:
        started = setting.clock()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        seconds = setting.clock() - started
    gradient = model.model.layers[0].self_attn.kv_a_proj_with_mqa.weight.grad.float()
    model.zero_grad()
    return _Step(seconds, peak.bytes, gradient)
