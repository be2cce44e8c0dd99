"""A Llama, or a Granite that has only attention layers, as a GGUF."""

from pathlib import Path
from typing import Any

import gguf
from torch import Tensor

from indexcache.bench.models import random_gguf

# Granite's multipliers, by their names in a GGUF.
_SCALES = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


def write(path: Path, model: Any, quantized: bool, **more_keys: Any) -> Path:
    """Matrices are Q8_0 or fp32. It has no tokenizer, unless `more_keys` describe one."""
    config, head_dim = model.config, model.model.layers[0].self_attn.head_dim
    is_granite, layers = config.model_type.startswith("granite"), config.num_hidden_layers
    sizes = config.hidden_size, config.num_attention_heads, config.num_key_value_heads, head_dim
    keys = random_gguf.dense_model(layers, *sizes, config.intermediate_size)[0] | {
        "vocab_size": config.vocab_size,
        "context_length": config.max_position_embeddings,
        "rope.freq_base": float(config.rope_parameters["rope_theta"]),
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
    }
    keys |= {key: float(getattr(config, name)) for key, name in _SCALES.items() if is_granite}

    weights: dict[str, Tensor] = {}
    for name, weight in model.named_parameters():
        if "shared_mlp.input_linear" in name:
            halves = (name.replace("shared_mlp.input_linear", f"mlp.{part}_proj") for part in ("gate", "up"))
            weights.update(zip(halves, weight.chunk(2), strict=True))
        elif name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, and not halves
            weights[name] = weight.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
        else:
            weights[name.replace("shared_mlp.output_linear", "mlp.down_proj")] = weight

    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers), {}
    for name, weight in weights.items():
        kind = gguf.GGMLQuantizationType["Q8_0" if quantized and weight.dim() == 2 else "F32"]
        tensors[str(names.get_name(name, [".weight"]))] = gguf.quantize(weight.detach().float().numpy(), kind)
    return random_gguf.write_tensors(path, "granite" if is_granite else "llama", keys | more_keys, tensors)
