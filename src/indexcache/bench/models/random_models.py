"""Layers of the published models with random weights, and caches of random tokens. A quick setting shrinks them."""

import copy
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from indexcache.bench.harness import Setting


def glm5(setting: Setting, layers: int = 1, kind: Any = transformers.AutoModel, **overrides: Any) -> Any:
    """Whole decoder layers, with the dense MLP that GLM-5's first layers have."""
    toy = {"hidden_size": 256, "intermediate_size": 256, "q_lora_rank": 64, "index_topk": 32} if setting.quick else {}
    keys = {"num_hidden_layers": layers, "first_k_dense_replace": layers, "vocab_size": 8, **toy, **overrides}
    return _from_config(setting, kind, "glm_moe_dsa", keys)


def v4_flash_attention(setting: Setting) -> Any:
    """A ratio-4 attention layer, without the experts and the four residual streams around it."""
    toy = {"hidden_size": 256, "q_lora_rank": 64, "o_lora_rank": 16, "index_topk": 8} if setting.quick else {}
    unused = {"n_routed_experts": 8, "moe_intermediate_size": 8, "mlp_layer_types": ["moe"], "hc_mult": 1}
    keys = {"num_hidden_layers": 1, "vocab_size": 8, "layer_types": ["compressed_sparse_attention"], **unused, **toy}
    model = _from_config(setting, transformers.AutoModel, "deepseek_v4", keys)
    model.layers[0] = _OnlyAttention(model.layers[0].self_attn)
    model.hc_head = model.norm = nn.Identity()
    return model


def qwen3(setting: Setting) -> Any:
    """Four layers of Qwen3-0.6B. The vocabulary is small, since the output head would outweigh them."""
    names = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim"
    keys = dict(zip(names, (64, 64, 4, 2, 16) if setting.quick else (1024, 3072, 16, 8, 128), strict=True))
    keys |= {"num_hidden_layers": 4, "vocab_size": 1024, "max_position_embeddings": 1 << 17}
    model = _from_config(setting, transformers.AutoModelForCausalLM, "qwen3", keys)
    for layer in model.model.layers:
        # With flat attention every score would tie at 0, and all queries would select the same, cached, rows.
        layer.self_attn.q_norm.weight.data *= 3
    return model


class FlashNextAttention(nn.Module):
    """Qwen3.8-Flash-Next's attention module on its own, with the masks and angles that its decoder would make."""

    def __init__(self, setting: Setting) -> None:
        from transformers.models.qwen4_moe import modeling_qwen4_moe

        super().__init__()
        # The model's width is not published, so it is transformers' default for the family.
        real = {"num_attention_heads": 24, "num_key_value_heads": 2, "head_dim": 256}
        toy = {"hidden_size": 64, "num_attention_heads": 4, "head_dim": 128, "indexer_budget": 16}
        keys: dict[str, Any] = {"num_hidden_layers": 1, "layer_types": ["indexed_attention"], "indexer_head_dim": 128}
        keys["rope_parameters"] = {"rope_theta": 1e7, "partial_rotary_factor": 0.25}
        keys |= {"attn_implementation": "sdpa", **(toy if setting.quick else real)}
        self.config = transformers.Qwen4MoeTextConfig(**keys)
        self.rotary = modeling_qwen4_moe.Qwen4MoeTextRotaryEmbedding(self.config).to(setting.device)
        self.attention = modeling_qwen4_moe.Qwen4MoeTextAttention(self.config, 0).to(setting.device, setting.dtype)
        self.eval()

    def forward(self, inputs_embeds: Tensor, cache: Any, use_cache: bool) -> SimpleNamespace:
        cache = transformers.DynamicCache(config=self.config) if cache is None else cache
        positions = torch.arange(inputs_embeds.shape[1], device=inputs_embeds.device) + cache.get_seq_length()
        mask = transformers.masking_utils.create_compression_mask(self.config, inputs_embeds, None, cache)
        output, _ = self.attention(inputs_embeds, self.rotary(inputs_embeds, positions.expand(3, 1, -1)), mask, cache)
        return SimpleNamespace(last_hidden_state=output, cache=cache)


def twin(model: nn.Module) -> Any:
    """A copy that shares the weights' memory, and can be patched in another way."""
    return copy.deepcopy(model, {id(x): nn.Parameter(x.detach(), x.requires_grad) for x in model.parameters()})


@torch.no_grad()
def advance(model: Any, cache: Any, hidden: Tensor) -> Any:
    """Runs a decoder on `hidden` [1,T,width]. A cache of None starts a new one."""
    return model(inputs_embeds=hidden, cache=cache, use_cache=True)


def filled_cache(setting: Setting, model: Any, length: int) -> Any:
    """Random rows stand in for a prefill, which could take hours on a CPU."""
    cache = advance(model, None, setting.randn(1, 2, model.config.hidden_size)).cache
    for layer in cache.layers:
        layer.keys, layer.values = (setting.randn(1, 1, length, x.shape[-1]) for x in (layer.keys, layer.values))
        for name, states in layer.compressed_states.items():
            layer.compressed_states[name] = setting.randn(1, length, states.shape[-1])
    return cache


def _from_config(setting: Setting, kind: Any, model_type: str, keys: dict[str, Any]) -> Any:
    config = transformers.AutoConfig.for_model(model_type, **keys)
    return kind.from_config(config, dtype=setting.dtype).to(setting.device).eval()


class _OnlyAttention(nn.Module):
    def __init__(self, attention: nn.Module) -> None:
        super().__init__()
        self.self_attn = attention

    def forward(self, streams: Tensor, input_ids: Tensor | None, **kwargs: Any) -> Tensor:
        return self.self_attn(hidden_states=streams[:, :, 0], **kwargs)[0]
