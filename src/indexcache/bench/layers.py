"""Single layers of the published models with random weights, patched and stock."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from indexcache.bench.memory import free_bytes, peak_memory
from indexcache.bench.timing import OURS, STOCK, Case, Result, Setting
from indexcache.hf.compat import require_transformers
from indexcache.hf.patch import patch

_DECODE_STEPS = 9


@dataclass(frozen=True)
class Layer:
    name: str
    build: Callable[[Setting], Any]
    stock_bytes: Callable[[int], int]  # about what stock needs for a length, to skip a run that would not fit


def glm5_cases(setting: Setting) -> list[Case]:
    return _cases("glm-5", setting)


def v4_flash_cases(setting: Setting) -> list[Case]:
    return _cases("v4-flash", setting)


def _cases(family: str, setting: Setting) -> list[Case]:
    """Both contenders at one length, and ours alone at a length that stock does not survive on 24 GiB."""
    require_transformers()
    layer, lengths = _LAYERS[family]
    both, alone = (96, 192) if setting.quick else lengths
    return [
        partial(_measure, layer, setting, setting.tokens or both, with_stock=True),
        partial(_measure, layer, setting, alone, with_stock=False),
    ]


@torch.no_grad()
def _measure(layer: Layer, setting: Setting, length: int, with_stock: bool) -> list[Result]:
    model = layer.build(setting)
    hidden = setting.randn(1, length + _DECODE_STEPS, model.config.hidden_size)
    prefill, decode = (Result(f"{layer.name} {phase}", f"{length} tokens") for phase in ("prefill", "decode"))
    if with_stock and layer.stock_bytes(length) > free_bytes(setting.device):
        with_stock, prefill.skipped[STOCK] = False, f"needs about {layer.stock_bytes(length) >> 30} GiB"

    outputs = {}
    for name in (OURS, STOCK) if with_stock else (OURS,):
        handle = patch(model) if name == OURS else None
        model(inputs_embeds=hidden[:, : 16 if hidden.is_cpu else length])  # warms up, and on a GPU compiles
        with peak_memory(setting.device) as peak:
            prefill.seconds[name], output = _timed(setting, model, hidden[:, :length], None)
        prefill.peak_bytes[name], outputs[name] = peak.bytes, output.last_hidden_state
        steps = [_timed(setting, model, token, output.cache)[0] for token in hidden[:, length:].split(1, 1)]
        decode.seconds[name] = statistics.median(steps)
        if handle is not None:
            handle.remove()
    if with_stock:
        ours, stock = outputs[OURS].float(), outputs[STOCK].float()
        prefill.figures["relative difference from stock"] = float((ours - stock).norm() / stock.norm())
    return [prefill, decode]


def _timed(setting: Setting, model: Any, hidden: Tensor, cache: Any) -> tuple[float, Any]:
    started = setting.clock()
    output = model(inputs_embeds=hidden, cache=cache, use_cache=True)
    return setting.clock() - started, output


def glm5_model(setting: Setting, layers: int = 1, **overrides: Any) -> Any:
    """Whole decoder layers, with the dense MLP that GLM-5's first layers have."""
    from transformers import GlmMoeDsaConfig

    small = {"hidden_size": 256, "intermediate_size": 256, "q_lora_rank": 64, "index_topk": 32} if setting.quick else {}
    keys: dict[str, Any] = {"num_hidden_layers": layers, "first_k_dense_replace": layers, "vocab_size": 8}
    keys |= small | overrides
    return _random_model(GlmMoeDsaConfig(**keys), setting)


def _v4_flash_attention(setting: Setting) -> Any:
    """A ratio-4 attention layer, without the experts and the four residual streams around it."""
    from transformers import DeepseekV4Config

    small = {"hidden_size": 256, "q_lora_rank": 64, "o_lora_rank": 16, "index_topk": 8} if setting.quick else {}
    unused = {"n_routed_experts": 8, "moe_intermediate_size": 8, "mlp_layer_types": ["moe"], "hc_mult": 1}
    kinds = ["compressed_sparse_attention"]
    keys: dict[str, Any] = {"num_hidden_layers": 1, "vocab_size": 8, "layer_types": kinds, **unused, **small}
    model = _random_model(DeepseekV4Config(**keys), setting)
    model.layers[0] = _OnlyAttention(model.layers[0].self_attn)
    model.hc_head = model.norm = nn.Identity()
    return model


class _OnlyAttention(nn.Module):
    def __init__(self, attention: nn.Module) -> None:
        super().__init__()
        self.self_attn = attention

    def forward(self, streams: Tensor, input_ids: Tensor | None, **kwargs: Any) -> Tensor:
        return self.self_attn(hidden_states=streams[:, :, 0], **kwargs)[0]


def _random_model(config: Any, setting: Setting) -> Any:
    from transformers import AutoModel

    return AutoModel.from_config(config, dtype=setting.dtype).to(setting.device).eval()


_LAYERS = {
    "glm-5": (Layer("GLM-5 layer", glm5_model, lambda length: 450 * length**2), (4096, 8192)),
    "v4-flash": (Layer("V4-Flash attention", _v4_flash_attention, lambda length: 1000 * length**2), (4096, 32768)),
}
