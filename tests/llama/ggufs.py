"""Tiny GGUF models of each architecture that the plug-in serves."""

import dataclasses
import json

from gguf import TokenType

from indexcache.bench.models import converted_gguf, random_gguf
from indexcache.bench.models.random_gguf import LatentSizes, common_keys, end_shapes, expert_shapes, in_layers

ARCHITECTURES = ("glm-dsa", "deepseek32", "deepseek4", "qwen4exp")
# Every expert is used, so that rounding cannot change a token's route. With 32 indexer heads, scores are never tied.
SIZES = LatentSizes(
    width=64,
    heads=16,
    q_rank=32,
    kv_rank=64,
    nope=32,
    rope=64,
    value=32,
    index_heads=32,
    index_dim=128,
    top_k=16,
    mlp=32,
    experts=2,
    used=2,
)
STREAMS = 4  # of the residual, in the two models with hyper-connections


def write(path, architecture, layers=1, keys=None, without=(), **options):
    """A model with so many sparse layers, and none of the tensors whose names start with one of `without`."""
    builders = {"deepseek4": _deepseek4, "qwen4exp": _qwen4, "llama": _llama, "gpt-oss": _gpt_oss}
    build = builders.get(architecture, random_gguf.latent_model)
    own_keys, shapes = build(SIZES, layers)
    shapes = {name: shape for name, shape in shapes.items() if not name.startswith(tuple(without))}
    return random_gguf.write(path, architecture, own_keys | (keys or {}), shapes, quantized=False, **options)


def write_qwen4_with_mtp(path, layers):
    """Its last block is a multi-token-prediction layer, which has an indexer too."""
    keys, shapes = _qwen4(SIZES, layers + 1)
    width, wide = SIZES.width, STREAMS * SIZES.width
    head = {"hc_head_norm": (wide,), "hc_head_down": (8, wide), "hc_head_up": (wide, 8)}
    own = {"eh_proj": (width, 2 * width), "enorm": (width,), "hnorm": (wide,), **head}
    shapes |= {f"blk.{layers + 1}.nextn.{name}": shape for name, shape in _weights(own).items()}
    return random_gguf.write(path, "qwen4exp", keys | {"nextn_predict_layers": 1}, shapes, quantized=False)


def with_types(letters):
    return {"attention.indexer.types": [letter == "F" for letter in letters]}


def _deepseek4(sizes, layers):
    width, head, groups, rank, wide = sizes.width, 192, 2, 32, STREAMS * sizes.width
    sizes = dataclasses.replace(sizes, heads=4)  # which other kernels serve than 16
    ratios = [0, *[4] * layers, 128]
    keys = common_keys(sizes, len(ratios)) | {
        "attention.head_count_kv": 1,
        "attention.key_length": head,
        "attention.value_length": head,
        "attention.sliding_window": 8,
        "attention.output_group_count": groups,
        "attention.output_lora_rank": rank,
        "attention.compress_rope_freq_base": 160000.0,
        "attention.compress_ratios": ratios,
        "expert_gating_func": 4,  # sqrt(softplus)
        "swiglu_clamp_exp": 10.0,
        "hyper_connection.count": STREAMS,
        "hyper_connection.sinkhorn_iterations": 4,
        "hyper_connection.epsilon": 1e-6,
        "hash_layer_count": 0,
    }

    def mixer(prefix, outputs, scales):
        return {f"{prefix}_fn": (outputs, wide), f"{prefix}_base": (outputs,), f"{prefix}_scale": (scales,)}

    def compressor(prefix, size, ratio):
        columns = size * (2 if ratio == 4 else 1)
        parts = {"kv": (columns, width), "gate": (columns, width), "ape": (ratio, columns), "norm": (size,)}
        return {f"{prefix}_compressor_{name}": shape for name, shape in parts.items()}

    def layer(ratio):
        shapes = {
            "attn_norm": (width,),
            "attn_sinks": (sizes.heads,),
            "attn_q_a": (sizes.q_rank, width),
            "attn_q_a_norm": (sizes.q_rank,),
            "attn_q_b": (sizes.heads * head, sizes.q_rank),
            "attn_kv": (head, width),
            "attn_kv_a_norm": (head,),
            "attn_output_a": (groups * rank, sizes.heads * head // groups),
            "attn_output_b": (width, groups * rank),
            "ffn_norm": (width,),
            **mixer("hc_attn", (2 + STREAMS) * STREAMS, 3),
            **mixer("hc_ffn", (2 + STREAMS) * STREAMS, 3),
            **(compressor("attn", head, ratio) if ratio else {}),
        }
        if ratio == 4:
            shapes["indexer.proj"] = (sizes.index_heads, width)
            shapes["indexer.attn_q_b"] = (sizes.index_heads * sizes.index_dim, sizes.q_rank)
            shapes |= compressor("indexer", sizes.index_dim, ratio)
        return _weights(shapes) | expert_shapes(sizes) | {"exp_probs_b.bias": (sizes.experts,)}

    return keys, end_shapes(width) | _weights(mixer("output_hc", STREAMS, 1)) | in_layers(list(map(layer, ratios)))


def _qwen4(sizes, layers):
    """A recurrent layer comes first, and each sparse one's k of 16 tokens is four blocks."""
    width, head, groups, rank, state, wide = sizes.width, 64, 2, 8, 16, STREAMS * sizes.width
    keys = common_keys(dataclasses.replace(sizes, rope=32), layers + 1) | {
        "attention.head_count_kv": groups,
        "attention.key_length": head,
        "attention.value_length": head,
        "attention.compress_ratios": [0, *[4] * layers],
        "attention.recurrent_layers": [True, *[False] * layers],
        "rope.dimension_sections": [6, 5, 5, 0],
        "ssm.conv_kernel": 4,
        "ssm.inner_size": 2 * state,
        "ssm.state_size": state,
        "ssm.time_step_rank": 2,
        "ssm.group_count": 2,
        "hyper_connection.count": STREAMS,
        "hyper_connection.low_rank": rank,
    }

    def mixer(prefix):
        return {f"{prefix}_norm": (wide,), f"{prefix}_down": (rank, wide), f"{prefix}_up": (wide, rank)}

    every = mixer("hc_attn") | mixer("hc_ffn") | {"hc_attn_inject": (STREAMS, wide), "hc_ffn_inject": (STREAMS, wide)}
    every = _weights(every | {"ffn_gate_inp_shexp": (width,)}) | expert_shapes(sizes)
    recurrent = {
        "attn_qkv": (6 * state, width),
        "attn_gate": (2 * state, width),
        "ssm_conv1d": (6 * state, 4),
        "ssm_beta": (2, width),
        "ssm_alpha": (2, width),
        "ssm_norm": (state,),
        "ssm_out": (width, 2 * state),
    }
    sparse = {
        "attn_q": (2 * sizes.heads * head, width),
        "attn_k": (groups * head, width),
        "attn_v": (groups * head, width),
        "attn_output": (width, sizes.heads * head),
        "attn_q_norm": (head,),
        "attn_k_norm": (head,),
        "indexer.q_proj": (sizes.index_heads * sizes.index_dim, width),
        "indexer.k_proj": (sizes.index_dim, width),
        "indexer.q_norm": (sizes.index_dim,),
        "indexer.k_norm": (sizes.index_dim,),
    }
    ends = end_shapes(width) | _weights(mixer("output_hc"))
    del ends["output_norm.weight"]
    first = every | _weights(recurrent) | {"ssm_dt.bias": (2,), "ssm_a": (2,)}
    return keys, ends | in_layers([first, *[every | _weights(sparse)] * layers])


def _llama(sizes, layers):
    return random_gguf.dense_model(layers, sizes.width, heads=6, groups=2, head_dim=32, mlp=sizes.mlp)


def _gpt_oss(sizes, layers):
    """It has sinks, and a sliding layer comes before each of the others."""
    keys, shapes = _llama(sizes, 2 * layers)
    keys |= {"attention.sliding_window": 40, "expert_feed_forward_length": sizes.mlp}
    keys |= {"expert_count": sizes.experts, "expert_used_count": sizes.used}
    layer = {name: shape for name, shape in expert_shapes(sizes).items() if "shexp" not in name}
    layer |= {name.replace("weight", "bias"): shape[:-1] for name, shape in layer.items()}
    layer |= {"post_attention_norm.weight": (sizes.width,), "attn_sinks.weight": (6,)}
    layer |= {"attn_output.bias": (sizes.width,)}
    return keys, {name: shape for name, shape in shapes.items() if "ffn" not in name} | in_layers([layer] * 2 * layers)


def _weights(shapes):
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def write_with_tokenizer(path, model, tokenizer, quantized=False, splitting="smollm"):
    """A transformers model, with its byte-level BPE tokenizer as llama.cpp's converter states one."""
    tokens = tokenizer.convert_ids_to_tokens(range(model.config.vocab_size))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    if not merges:  # a GGUF cannot hold an empty list
        tokens[-1], merges = "~~", ["~~"]
    added = tokenizer.get_added_vocab()
    keys = {
        "ggml.model": "gpt2",
        "ggml.pre": splitting,
        "ggml.tokens": tokens,
        "ggml.token_type": [TokenType.CONTROL.value if token in added else TokenType.NORMAL.value for token in tokens],
        "ggml.merges": [" ".join(pair) for pair in merges],
        "ggml.bos_token_id": tokenizer.bos_token_id or 0,
        "ggml.eos_token_id": tokenizer.eos_token_id or 0,
        "ggml.add_bos_token": False,
        **({"chat_template": tokenizer.chat_template} if tokenizer.chat_template else {}),
    }
    return converted_gguf.write(path, model, quantized, **{f"tokenizer.{key}": value for key, value in keys.items()})
