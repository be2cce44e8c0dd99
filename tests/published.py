"""Miniatures of the published checkpoints, written from their tensor names and config keys, with dequantised twins.

Nothing here goes through our own readers, and only `write_as_saved` through `save_pretrained`.
"""

import json
import re

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

import tiny

_LATENT = {
    "attention_bias": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "first_k_dense_replace": 1,
    "hidden_act": "silu",
    "hidden_size": 64,
    "index_head_dim": 16,
    "index_n_heads": 24,
    "index_topk": tiny.TOP_K,
    "intermediate_size": 96,
    "kv_lora_rank": 32,
    "max_position_embeddings": 512,
    "moe_intermediate_size": 32,
    "moe_layer_freq": 1,
    "n_group": 1,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_attention_heads": 4,
    "num_experts_per_tok": 2,
    "num_hidden_layers": 4,
    "num_key_value_heads": 4,
    "num_nextn_predict_layers": 1,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,  # so kv_a_proj_with_mqa has 40 rows, and a short last block
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
    "tie_word_embeddings": False,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "v_head_dim": 16,
    "vocab_size": 256,
}
_YARN = {"beta_fast": 32, "beta_slow": 1, "factor": 4, "original_max_position_embeddings": 128, "type": "yarn"}
CONFIGS = {
    "v3.2": {
        **_LATENT,
        "architectures": ["DeepseekV32ForCausalLM"],
        "model_type": "deepseek_v32",
        "rms_norm_eps": 1e-6,
        "rope_scaling": {**_YARN, "mscale": 1.0, "mscale_all_dim": 1.0},
        "rope_theta": 10000,
        "torch_dtype": "bfloat16",
    },
    "glm-5.2": {
        **_LATENT,
        "architectures": ["GlmMoeDsaForCausalLM"],
        "model_type": "glm_moe_dsa",
        "dtype": "bfloat16",
        "indexer_rope_interleave": True,
        "indexer_types": ["full", "full", "shared", "full"],
        "rms_norm_eps": 1e-5,
        "rope_interleave": True,
        "rope_parameters": {"rope_theta": 8000000, "rope_type": "default"},
    },
    "v4": {
        **{key: _LATENT[key] for key in ("hidden_size", "moe_intermediate_size", "vocab_size", "q_lora_rank")},
        **{key: _LATENT[key] for key in ("n_routed_experts", "num_experts_per_tok", "max_position_embeddings")},
        **{key: _LATENT[key] for key in ("index_head_dim", "index_n_heads", "num_attention_heads", "qk_rope_head_dim")},
        "architectures": ["DeepseekV4ForCausalLM"],
        "model_type": "deepseek_v4",
        "compress_ratios": [0, 4, 128, 4, 4, 0],
        "compress_rope_theta": 160000,
        "expert_dtype": "fp4",
        "hc_mult": 2,
        "hc_sinkhorn_iters": 2,
        "head_dim": 32,
        "index_topk": 3,
        "n_shared_experts": 1,
        "num_hash_layers": 1,
        "num_hidden_layers": 5,
        "num_key_value_heads": 1,
        "num_nextn_predict_layers": 1,
        "o_groups": 2,
        "o_lora_rank": 16,
        "rope_scaling": _YARN,
        "rope_theta": 10000,
        "scoring_func": "sqrtsoftplus",
        "sliding_window": 6,
        "swiglu_limit": 10.0,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
    },
}
LARGEST_INT8_CODE = 127
_NEVER_QUANTISED = re.compile(r"embed|head\.|\.gate\.|weights_proj|eh_proj|compressor\.")
NVIDIA_SCHEMES = ["modelopt-file", "modelopt", "modelopt-mixed", "fp8+nvfp4"]
# What the mixed miniature makes of each module whose name holds the key. The first that matches counts.
_MIXED = {
    ".experts.": "NVFP4",
    "shared_experts": "MXFP8",
    "o_proj": "FP8_PER_CHANNEL_PER_TOKEN",
    "q_b_proj": "FP8_PB_WO",
    "": "FP8",
}
_FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def write(folder, model, scheme, block=16, **overrides):
    """Returns the folders of the miniature and of its twin, whose weights are fp32."""
    config = CONFIGS[model] | overrides
    torch.manual_seed(0)
    tensors = _v4_tensors(config) if model == "v4" else _latent_tensors(config)
    return _write(folder, tensors, config, scheme, block)


def write_as_saved(folder, model, scheme):
    """For a family whose published names are those that transformers saves."""
    model.save_pretrained(folder / "saved")
    config = json.loads((folder / "saved/config.json").read_text())
    return _write(folder, read(folder / "saved"), config, scheme, block=16)


def _write(folder, tensors, config, scheme, block):
    stored, twin, algorithms = {}, {}, {}
    for name, tensor in tensors.items():
        parts, twin[name] = {"weight": tensor}, tensor
        if scheme != "bf16" and tensor.dim() == 2 and name.endswith(".weight") and not _NEVER_QUANTISED.search(name):
            if algorithm := _modelopt_algorithm(name, scheme):
                parts, twin[name] = _as_modelopt(tensor.float(), algorithm)
                algorithms[name.removesuffix(".weight")] = algorithm
            elif not scheme.startswith("modelopt"):
                parts, twin[name] = _quantise(tensor.float(), scheme, block, is_expert=".experts." in name)
        elif scheme == "fp8" and (table := re.fullmatch(r"(.*ngram_embedding)\.shard_\d+\.weight", name)):
            scale = stored[f"{table[1]}.weight_scale"] = torch.tensor([0.003]).bfloat16()
            parts["weight"] = (tensor / scale).to(torch.float8_e4m3fn)
            twin[name] = parts["weight"].float() * scale
        stem = name.removesuffix("weight")
        stored |= {name if role == "weight" else stem + role: part for role, part in parts.items()}
    if scheme.startswith("modelopt"):
        stored |= {f"model.layers.0.self_attn.{x}_proj.{x}_scale": torch.tensor(1.0) for x in "kv"}

    keys, file = _quantization_config(scheme, block), None
    if scheme in NVIDIA_SCHEMES:
        keys, file = _modelopt_configs(scheme, block, algorithms)
    twin = {name: x.float() if x.is_floating_point() else x for name, x in twin.items()}
    _save(folder / scheme, stored, config | ({"quantization_config": keys} if keys else {}))
    if file:
        (folder / scheme / "hf_quant_config.json").write_text(json.dumps(file))
    return folder / scheme, _save(folder / "twin", twin, config)


def read(folder):
    return {name: x for file in sorted(folder.glob("*.safetensors")) for name, x in load_file(file).items()}


def size(folder):
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def _save(folder, tensors, config, shards=7):
    """A weight and its scales may lie in different shards."""
    folder.mkdir(parents=True)
    names, weight_map = list(tensors), {}
    for number in range(shards):
        file = f"model-{number + 1:05d}-of-{shards:06d}.safetensors"
        own = names[number * len(names) // shards : (number + 1) * len(names) // shards]
        save_file({name: tensors[name].contiguous() for name in own}, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(own, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps({"top_p": 0.95, "do_sample": True}))
    _save_tokenizer(folder)
    return folder


def _save_tokenizer(folder):
    """Each byte is a token."""
    level = tokenizers.pre_tokenizers.ByteLevel
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(sorted(level.alphabet()))}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = level(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def _matrix(rows, columns):
    """Its rows differ in size, so that a scale which is applied to the wrong ones shows."""
    return (0.12 * torch.randn(rows, columns) * (0.5 + torch.rand(rows, 1))).bfloat16()


def _norm(size):
    return (1 + 0.2 * torch.randn(size)).bfloat16()


def _mlp(prefix, hidden, inner, names=("gate_proj", "up_proj", "down_proj")):
    shapes = (inner, hidden), (inner, hidden), (hidden, inner)
    return {f"{prefix}.{name}.weight": _matrix(*shape) for name, shape in zip(names, shapes, strict=True)}


def _latent_tensors(config):
    hidden, heads, depth = config["hidden_size"], config["num_attention_heads"], config["num_hidden_layers"]
    q_rank, kv_rank, index_dim = config["q_lora_rank"], config["kv_lora_rank"], config["index_head_dim"]
    nope, rope, v = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    tensors = {"model.embed_tokens.weight": _matrix(config["vocab_size"], hidden)}
    for layer, kind in enumerate([*(config.get("indexer_types") or ["full"] * depth), "full"]):
        own = {
            "input_layernorm.weight": _norm(hidden),
            "post_attention_layernorm.weight": _norm(hidden),
            "self_attn.q_a_proj.weight": _matrix(q_rank, hidden),
            "self_attn.q_a_layernorm.weight": _norm(q_rank),
            "self_attn.q_b_proj.weight": _matrix(heads * (nope + rope), q_rank),
            "self_attn.kv_a_proj_with_mqa.weight": _matrix(kv_rank + rope, hidden),
            "self_attn.kv_a_layernorm.weight": _norm(kv_rank),
            "self_attn.kv_b_proj.weight": _matrix(heads * (nope + v), kv_rank),
            "self_attn.o_proj.weight": _matrix(hidden, heads * v),
        }
        if kind == "full":
            own |= {
                "self_attn.indexer.wq_b.weight": _matrix(config["index_n_heads"] * index_dim, q_rank),
                "self_attn.indexer.wk.weight": _matrix(index_dim, hidden),
                "self_attn.indexer.k_norm.weight": _norm(index_dim).float(),
                "self_attn.indexer.k_norm.bias": _norm(index_dim).float() - 1,
                "self_attn.indexer.weights_proj.weight": _matrix(config["index_n_heads"], hidden),
            }
        if layer < config["first_k_dense_replace"]:
            own |= _mlp("mlp", hidden, config["intermediate_size"])
        else:
            own["mlp.gate.weight"] = _matrix(config["n_routed_experts"], hidden)
            own["mlp.gate.e_score_correction_bias"] = 0.1 * torch.randn(config["n_routed_experts"])
            for expert in ("shared_experts", *(f"experts.{n}" for n in range(config["n_routed_experts"]))):
                own |= _mlp(f"mlp.{expert}", hidden, config["moe_intermediate_size"])
        if layer == depth:  # multi-token prediction
            own |= {"enorm.weight": _norm(hidden), "hnorm.weight": _norm(hidden)}
            own |= {"eh_proj.weight": _matrix(hidden, 2 * hidden), "shared_head.norm.weight": _norm(hidden)}
        tensors |= {f"model.layers.{layer}.{name}": tensor for name, tensor in own.items()}
    return tensors | {"model.norm.weight": _norm(hidden), "lm_head.weight": _matrix(config["vocab_size"], hidden)}


def _v4_tensors(config):
    hidden, heads, width = config["hidden_size"], config["num_attention_heads"], config["head_dim"]
    q_rank, experts, streams = config["q_lora_rank"], config["n_routed_experts"], config["hc_mult"]
    low_rank, vocabulary = config["o_groups"] * config["o_lora_rank"], config["vocab_size"]

    def compressor(prefix, ratio, size):
        wide = size * (2 if ratio == 4 else 1)
        own = {"wkv.weight": _matrix(wide, hidden), "wgate.weight": _matrix(wide, hidden), "norm.weight": _norm(size)}
        return {f"{prefix}.{name}": x for name, x in (own | {"ape": torch.randn(ratio, wide)}).items()}

    def mixer(prefix, outputs, scales):
        own = {"fn": _matrix(outputs, streams * hidden), "base": _norm(outputs) - 1, "scale": _norm(scales)}
        return {f"hc_{prefix}_{name}": x.float() for name, x in own.items()}

    tensors = {"embed.weight": _matrix(vocabulary, hidden)}
    for layer, ratio in enumerate(config["compress_ratios"]):
        own = {
            "attn_norm.weight": _norm(hidden),
            "ffn_norm.weight": _norm(hidden),
            "attn.attn_sink": torch.randn(heads),
            "attn.wq_a.weight": _matrix(q_rank, hidden),
            "attn.q_norm.weight": _norm(q_rank),
            "attn.wq_b.weight": _matrix(heads * width, q_rank),
            "attn.wkv.weight": _matrix(width, hidden),
            "attn.kv_norm.weight": _norm(width),
            "attn.wo_a.weight": _matrix(low_rank, heads * width // config["o_groups"]),
            "attn.wo_b.weight": _matrix(hidden, low_rank),
            "ffn.gate.weight": _matrix(experts, hidden),
            **mixer("attn", (2 + streams) * streams, 3),
            **mixer("ffn", (2 + streams) * streams, 3),
        }
        if ratio:
            own |= compressor("attn.compressor", ratio, width)
        if ratio == 4:
            own |= compressor("attn.indexer.compressor", ratio, config["index_head_dim"])
            own["attn.indexer.wq_b.weight"] = _matrix(config["index_n_heads"] * config["index_head_dim"], q_rank)
            own["attn.indexer.weights_proj.weight"] = _matrix(config["index_n_heads"], hidden)
        if layer < config["num_hash_layers"]:
            own["ffn.gate.tid2eid"] = torch.rand(vocabulary, experts).argsort()[:, : config["num_experts_per_tok"]]
        else:
            own["ffn.gate.bias"] = 0.1 * torch.randn(experts)
        for expert in ("shared_experts", *(f"experts.{n}" for n in range(experts))):
            own |= _mlp(f"ffn.{expert}", hidden, config["moe_intermediate_size"], names=("w1", "w3", "w2"))
        prefix = f"layers.{layer}" if layer < config["num_hidden_layers"] else "mtp.0"
        tensors |= {f"{prefix}.{name}": tensor for name, tensor in own.items()}
    last = {"norm.weight": _norm(hidden), "head.weight": _matrix(vocabulary, hidden)}
    return tensors | last | mixer("head", streams, 1)


def _block_maxima(weight, rows, columns):
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % columns, 0, -weight.shape[0] % rows))
    return padded.abs().unflatten(1, (-1, columns)).unflatten(0, (-1, rows)).amax((1, 3))


def _spread(scales, like, rows, columns):
    return torch.kron(scales.float().contiguous(), torch.ones(rows, columns))[: like.shape[0], : like.shape[1]]


def _fp4(scaled):
    codes = (scaled[..., None] - _FP4_VALUES).abs().argmin(-1)
    return (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8), _FP4_VALUES[codes]


def _modelopt_algorithm(name, scheme):
    if scheme == "modelopt-mixed":
        return next(algorithm for word, algorithm in _MIXED.items() if word in name)
    quantised = {"modelopt-file": r"\.mlp\.|o_proj", "modelopt": r"\.experts\.", "fp8+nvfp4": r"^(?!mtp).*\.experts\."}
    return "NVFP4" if scheme in quantised and re.search(quantised[scheme], name) else None


def _as_modelopt(weight, algorithm):
    """As `_quantise`."""
    rows, columns = weight.shape
    if algorithm == "NVFP4":
        overall = weight.abs().max() / (448 * 6)
        scales = (_block_maxima(weight, 1, 16) / 6 / overall).clamp(max=448).to(torch.float8_e4m3fn)
        codes, values = _fp4(weight / (factors := _spread(scales.float() * overall, weight, 1, 16)))
        parts = {"weight": codes, "weight_scale": scales, "weight_scale_2": overall}
        return parts | {"input_scale": torch.tensor(0.01)}, values * factors
    if algorithm == "MXFP8":
        exponents = (_block_maxima(weight, 1, 32) / 448).log2().ceil()
        scales, factors = (exponents + 127).to(torch.uint8), _spread(exponents.exp2(), weight, 1, 32)
    elif algorithm == "FP8_PB_WO":
        maxima = _block_maxima(weight, 128, 128) / 448
        scales, factors = maxima[:, None, :, None], _spread(maxima, weight, 128, 128)
    else:
        scales = (weight.abs().max() if algorithm == "FP8" else weight.abs().amax(1)) / 448
        factors = scales.reshape(-1, 1).expand(rows, columns)
    codes = (weight / factors).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scales}, codes.float() * factors


def _modelopt_configs(scheme, block, algorithms):
    """The `quantization_config`, if there is one, and hf_quant_config.json."""
    producer, excluded = {"name": "modelopt", "version": "0.46.0"}, ["lm_head", "model.layers.*.self_attn.indexer*"]
    stated = {"quant_algo": "NVFP4", "group_size": 16}
    if scheme == "modelopt":
        excluded += ["model.layers.0*", "*.self_attn*", "*.shared_experts*"]
    elif scheme != "modelopt-file":
        layers = {name: {"quant_algo": algorithm} for name, algorithm in algorithms.items()}
        stated, excluded = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}, ["lm_head"]
    file = {"producer": producer, "quantization": stated | {"kv_cache_quant_algo": None, "exclude_modules": excluded}}
    keys = stated | {"ignore": excluded, "producer": producer, "quant_method": "modelopt"}
    if scheme == "fp8+nvfp4":
        keys |= _quantization_config("fp8+fp4", block) | {"moe_quant_algo": "NVFP4", "group_size": 16}
    return None if scheme == "modelopt-file" else keys, file


def _quantise(weight, scheme, block, is_expert):
    """Its tensors by their suffix, and the values that they stand for."""
    if scheme == "mxfp8":
        parts, values = _as_modelopt(weight, "MXFP8")
        return {"weight": parts["weight"], "weight_scale_inv": parts["weight_scale"]}, values
    if scheme in ("fp8+fp4", "fp8+nvfp4") and is_expert:
        scales = (_block_maxima(weight, 1, 32) / 6).log2().ceil().exp2()
        codes, values = _fp4(weight / (factors := _spread(scales, weight, 1, 32)))
        return {"weight": codes.view(torch.int8), "scale": scales.to(torch.float8_e8m0fnu)}, values * factors
    if scheme.startswith("fp8"):
        scales = _block_maxima(weight, block, block) / 448
        scales = scales if scheme == "fp8" else scales.log2().ceil().exp2().to(torch.float8_e8m0fnu)
        codes = (weight / (factors := _spread(scales, weight, block, block))).clamp(-448, 448).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale_inv" if scheme == "fp8" else "scale": scales}, codes.float() * factors
    if scheme == "w8a8":
        scales = (weight.abs().amax(1, keepdim=True) / LARGEST_INT8_CODE).bfloat16()
        codes = (weight / scales).round().clamp(-LARGEST_INT8_CODE - 1, LARGEST_INT8_CODE).to(torch.int8)
        return {"weight": codes, "weight_scale": scales, "input_scale": torch.ones(1)}, codes * scales.float()
    if scheme == "nvfp4":
        overall = 448 * 6 / weight.abs().max()
        scales = (_block_maxima(weight, 1, 16) / 6 * overall).clamp(max=448).to(torch.float8_e4m3fn)
        codes, values = _fp4(weight / (factors := _spread(scales.float() / overall, weight, 1, 16)))
        parts = {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": overall[None]}
        return parts | {"input_global_scale": torch.ones(1)}, values * factors

    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    scales = (_block_maxima(weight, 1, 16) / 6).bfloat16()
    zeros = torch.randint(-1, 2, scales.shape) * (scheme == "w4a16-asymmetric")
    factors, offsets = _spread(scales, weight, 1, 16), _spread(zeros, weight, 1, 16)
    codes = (weight / factors + offsets).round().clamp(-8, 7).to(torch.int8)
    parts = {"weight_packed": pack_to_int32(codes, 4), "weight_scale": scales}
    if scheme == "w4a16-asymmetric":
        parts["weight_zero_point"] = pack_to_int32(zeros.to(torch.int8), 4, packed_dim=0)
    return parts | {"weight_shape": torch.tensor(weight.shape)}, (codes - offsets) * factors


def _quantization_config(scheme, block):
    if scheme == "bf16":
        return None
    if scheme == "mxfp8":
        return {"quant_method": "mxfp8", "weight_block_size": [1, 32], "ignored_layers": ["lm_head"]}
    if scheme in ("fp8", "fp8+fp4"):
        keys = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [block] * 2}
        return keys | {"scale_fmt": "ue8m0"} if scheme == "fp8+fp4" else keys
    int4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 16, "symmetric": scheme == "w4a16"}
    int8 = {"num_bits": 8, "type": "int", "symmetric": True, "dynamic": False}
    fp4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16, "symmetric": True}
    format, weights, inputs = {
        "w8a8": ("int-quantized", int8 | {"strategy": "channel"}, int8 | {"strategy": "tensor"}),
        "nvfp4": ("nvfp4-pack-quantized", fp4, fp4 | {"dynamic": "local"}),
    }.get(scheme, ("pack-quantized", int4, None))
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}},
        "ignore": ["lm_head", r"re:.*\.gate$", "re:.*weights_proj$", "re:.*eh_proj$"],
    }
