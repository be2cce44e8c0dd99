"""GGUF models with random weights, which llama.cpp loads and runs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

VOCABULARY = 256

Shapes = dict[str, tuple[int, ...]]  # by a tensor's name, outermost axis first


@dataclass(frozen=True)
class LatentSizes:
    """The defaults are GLM-5's, but with 64 experts of its 256."""

    width: int = 6144
    heads: int = 64
    q_rank: int = 2048
    kv_rank: int = 512
    nope: int = 192
    rope: int = 64
    value: int = 256
    index_heads: int = 32
    index_dim: int = 128
    top_k: int = 2048
    mlp: int = 2048
    experts: int = 64
    used: int = 8


def latent_model(sizes: LatentSizes, layers: int) -> tuple[dict[str, Any], Shapes]:
    """The keys and tensors of a glm-dsa or deepseek32 model in which every layer has experts and an indexer."""
    keys = common_keys(sizes, layers) | {
        "attention.head_count_kv": 1,
        "attention.key_length": sizes.kv_rank + sizes.rope,
        "attention.value_length": sizes.kv_rank,
        "attention.key_length_mla": sizes.nope + sizes.rope,
        "attention.value_length_mla": sizes.value,
        "attention.kv_lora_rank": sizes.kv_rank,
    }
    layer = expert_shapes(sizes) | {
        "attn_norm.weight": (sizes.width,),
        "attn_q_a.weight": (sizes.q_rank, sizes.width),
        "attn_q_a_norm.weight": (sizes.q_rank,),
        "attn_q_b.weight": (sizes.heads * (sizes.nope + sizes.rope), sizes.q_rank),
        "attn_kv_a_mqa.weight": (sizes.kv_rank + sizes.rope, sizes.width),
        "attn_kv_a_norm.weight": (sizes.kv_rank,),
        "attn_k_b.weight": (sizes.heads, sizes.kv_rank, sizes.nope),
        "attn_v_b.weight": (sizes.heads, sizes.value, sizes.kv_rank),
        "attn_output.weight": (sizes.width, sizes.heads * sizes.value),
        "indexer.attn_q_b.weight": (sizes.index_heads * sizes.index_dim, sizes.q_rank),
        "indexer.attn_k.weight": (sizes.index_dim, sizes.width),
        "indexer.k_norm.weight": (sizes.index_dim,),
        "indexer.k_norm.bias": (sizes.index_dim,),
        "indexer.proj.weight": (sizes.index_heads, sizes.width),
        "ffn_norm.weight": (sizes.width,),
        "exp_probs_b.bias": (sizes.experts,),
    }
    return keys, end_shapes(sizes.width) | in_layers([layer] * layers)


def dense_model(
    layers: int, width: int = 576, heads: int = 9, groups: int = 3, head_dim: int = 64, mlp: int = 1536
) -> tuple[dict[str, Any], Shapes]:
    """The same for a llama, by default with SmolLM2-135M's layers."""
    keys = {
        "block_count": layers,
        "context_length": 8192,
        "embedding_length": width,
        "feed_forward_length": mlp,
        "rope.dimension_count": head_dim,
        "attention.head_count": heads,
        "attention.head_count_kv": groups,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    layer: Shapes = {
        "attn_norm.weight": (width,),
        "attn_q.weight": (heads * head_dim, width),
        "attn_k.weight": (groups * head_dim, width),
        "attn_v.weight": (groups * head_dim, width),
        "attn_output.weight": (width, heads * head_dim),
        "ffn_norm.weight": (width,),
        "ffn_gate.weight": (mlp, width),
        "ffn_up.weight": (mlp, width),
        "ffn_down.weight": (width, mlp),
    }
    return keys, end_shapes(width) | in_layers([layer] * layers)


def common_keys(sizes: LatentSizes, layers: int) -> dict[str, Any]:
    return {
        "block_count": layers,
        "context_length": 202752,
        "embedding_length": sizes.width,
        "feed_forward_length": sizes.mlp,
        "expert_feed_forward_length": sizes.mlp,
        "expert_count": sizes.experts,
        "expert_used_count": sizes.used,
        "expert_shared_count": 1,
        "expert_gating_func": int(gguf.ExpertGatingFuncType.SIGMOID),
        "expert_weights_scale": 1.0,
        "expert_weights_norm": True,
        "rope.dimension_count": sizes.rope,
        "attention.head_count": sizes.heads,
        "attention.q_lora_rank": sizes.q_rank,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "attention.indexer.head_count": sizes.index_heads,
        "attention.indexer.key_length": sizes.index_dim,
        "attention.indexer.top_k": sizes.top_k,
    }


def expert_shapes(sizes: LatentSizes) -> Shapes:
    shapes: Shapes = {"ffn_gate_inp.weight": (sizes.experts, sizes.width)}
    for name in ("gate", "up", "down"):
        shape = (sizes.width, sizes.mlp) if name == "down" else (sizes.mlp, sizes.width)
        shapes |= {f"ffn_{name}_shexp.weight": shape, f"ffn_{name}_exps.weight": (sizes.experts, *shape)}
    return shapes


def end_shapes(width: int) -> Shapes:
    table = (VOCABULARY, width)
    return {"token_embd.weight": table, "output_norm.weight": (width,), "output.weight": table}


def in_layers(layers: list[Shapes]) -> Shapes:
    return {f"blk.{number}.{name}": shape for number, layer in enumerate(layers) for name, shape in layer.items()}


def write(
    path: Path, architecture: str, keys: Mapping[str, Any], shapes: Shapes, quantized: bool, **options: Any
) -> Path:
    """Matrices are Q8_0 or fp32. `options` are GGUFWriter's."""
    generator = np.random.default_rng(0)

    def tensor(name: str, shape: tuple[int, ...]) -> Any:
        spread = 1.0 if name == "token_embd.weight" else shape[-1] ** -0.5
        if name.endswith("norm.weight"):
            return np.ones(shape, np.float32)
        if quantized and len(shape) > 1 and not name.endswith(("gate_inp.weight", "indexer.proj.weight")):
            return _q8_0(generator, shape, spread)
        return generator.normal(0, spread, shape).astype(np.float32)

    tensors = {name: tensor(name, shape) for name, shape in shapes.items()}
    return write_tensors(path, architecture, keys, tensors, **options)


def write_tensors(
    path: Path, architecture: str, keys: Mapping[str, Any], tensors: Mapping[str, Any], **options: Any
) -> Path:
    """Arrays of bytes are Q8_0. Unless `keys` describe a tokenizer, the model has none."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    kinds = {int: gguf.GGUFValueType.UINT32, float: gguf.GGUFValueType.FLOAT32}
    for key, value in {"vocab_size": VOCABULARY, "tokenizer.ggml.model": "no_vocab", **keys}.items():
        name = key if key.startswith("tokenizer.") else f"{architecture}.{key}"
        writer.add_key_value(name, value, kinds.get(type(value)) or gguf.GGUFValueType.get_type(value))
    for name, array in tensors.items():
        writer.add_tensor(name, array, raw_dtype=gguf.GGMLQuantizationType.Q8_0 if array.dtype == np.uint8 else None)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _q8_0(generator: np.random.Generator, shape: tuple[int, ...], spread: float) -> Any:
    """Uniform codes under one scale, since quantising gigabytes of floats would take minutes."""
    block = np.dtype([("scale", np.float16), ("codes", np.int8, 32)])
    blocks = generator.integers(-127, 128, math.prod(shape) // 32 * block.itemsize, np.int8).view(block)
    blocks["scale"] = spread * math.sqrt(3) / 127
    return blocks.view(np.uint8).reshape(*shape[:-1], -1)
