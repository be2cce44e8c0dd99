"""Small random models of every supported family, and inputs for them."""

import copy
import functools

import tokenizers
import torch
import transformers

TOP_K = 8
VOCAB = 96

_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "moe_intermediate_size": 16,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "index_topk": TOP_K,
    # With few heads, ReLU leaves exact ties at 0, which stock breaks arbitrarily.
    "index_n_heads": 24,
    "index_head_dim": 16,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_LATENT = {
    **_COMMON,
    "intermediate_size": 64,
    "num_key_value_heads": 4,
    "kv_lora_rank": 24,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 12,
    "v_head_dim": 10,
    "n_group": 1,
    "topk_group": 1,
    "mlp_layer_types": ["dense", "dense", "sparse", "dense"],
}
_LOW_RANK = {**_LATENT, "q_lora_rank": 20}
_ALL_FULL = {"indexer_types": ["full"] * 4}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 1.0}
_FULL = "full_attention"
_INDEXED, _SLIDING, _CSA = "indexed_attention", "sliding_attention", "compressed_sparse_attention"

_GROUPED = {
    **{key: _COMMON[key] for key in ("vocab_size", "hidden_size", "initializer_range")},
    **{key: _COMMON[key] for key in ("pad_token_id", "bos_token_id", "eos_token_id")},
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SHARED_EXPERT = {**_EXPERTS, "shared_expert_intermediate_size": 16}
_QWEN4 = {
    **_GROUPED,
    "num_hidden_layers": 5,
    "layer_types": [_INDEXED, "linear_attention", _INDEXED, _INDEXED, _INDEXED],
    **{f"linear_{kind}_head_dim": 8 for kind in ("key", "value")},
    **{f"linear_num_{kind}_heads": 2 for kind in ("key", "value")},
    "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
    "hc_count": 2,
    "hc_lowrank": 8,
    "indexer_n_heads": 24,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": TOP_K,
    "indexer_compress_ratio": 4,
}
_PER_LAYER_EMBEDDINGS = {"ple_layer_ids": [2], "heads_per_ngram": 2, "ngram_vocab_size_base": 64, "eos_token_id": 2}
_DENSE = {**_GROUPED, "intermediate_size": 64, "max_position_embeddings": 512}


def _with_second(layer_type):
    return {"num_hidden_layers": 5, "layer_types": [_FULL, layer_type, _FULL, _FULL, _FULL]}


_SOME_SLIDING = _with_second(_SLIDING)
_QWEN3_5 = {
    **_DENSE,
    **_with_second("linear_attention"),
    **{key: value for key, value in _QWEN4.items() if key.startswith(("linear_", "rope_"))},
}
_GRANITE = {"attention_multiplier": 0.4, "embedding_multiplier": 2.0, "residual_multiplier": 0.7, "logits_scaling": 3.0}

# Every model has four layers that select.
_SETTINGS = {
    "glm_moe_dsa": _LOW_RANK,
    "deepseek_v32": {
        **_LOW_RANK,
        "max_position_embeddings": 256,
        "rope_parameters": {**_YARN, "original_max_position_embeddings": 64},
    },
    "deepseek_v4": {
        **_COMMON,
        "num_hidden_layers": 6,
        "layer_types": [_SLIDING, _CSA, "heavily_compressed_attention", _CSA, _CSA, _CSA],
        "compress_rates": {_CSA: 4, "heavily_compressed_attention": 16},
        "mlp_layer_types": ["hash_moe"] + ["moe"] * 5,
        "index_topk": 3,
        "head_dim": 32,
        "partial_rotary_factor": 0.25,
        "q_lora_rank": 20,
        "o_groups": 2,
        "o_lora_rank": 12,
        "sliding_window": 6,
        "hc_mult": 2,
        "hc_sinkhorn_iters": 2,
    },
    "hy_v4": {**_LOW_RANK, **_ALL_FULL, "hc_mult": 2},
    "axk2": _LOW_RANK,
    "mistral_large4": {**_LATENT, **_ALL_FULL, "no_rope_layers": [1, 0, 1, 1], "kv_source_layers": [0, 1, 2, 2]},
    "glm5_next": {
        **_LOW_RANK,
        "num_hidden_layers": 5,
        "layer_types": [_INDEXED, "linear_attention", _INDEXED, _INDEXED, _INDEXED],
        "mlp_layer_types": ["dense"] * 5,
        "qk_rope_head_dim": 0,
        "index_kpool": 4,
        "linear_head_dim": 8,
        "linear_num_heads": 2,
        "hc_mult": 2,
        "hc_sinkhorn_iters": 2,
    },
    "dots3_note": {
        **_LOW_RANK,
        "num_hidden_layers": 5,
        "layer_types": [_INDEXED, _SLIDING, _INDEXED, _INDEXED, _INDEXED],
        "mlp_layer_types": ["dense"] * 5,
        "head_dim": 20,
        "sliding_window": 6,
        "swa_num_attention_heads": 2,
        "swa_num_key_value_heads": 2,
        "swa_q_lora_rank": 16,
        "swa_kv_lora_rank": 16,
        "swa_head_dim": 16,
        "swa_qk_nope_head_dim": 8,
        "swa_v_head_dim": 8,
    },
    "qwen4_moe": {**_QWEN4, **_SHARED_EXPERT},
    "kolibri1_1": {
        **_GROUPED,
        **_SHARED_EXPERT,
        "num_hidden_layers": 5,
        "layer_types": [_INDEXED, _SLIDING, _INDEXED, _INDEXED, _INDEXED],
        "index_layers": [0, 2],
        "kv_source_layers": [0, 1, 2, 2, 4],
        "sliding_window": 6,
        "mlp_only_layers": [0, 1, 2, 3],
        "mlp_only_intermediate_size": 64,
        "index_topk": 5,
        "index_num_sink_tokens": 1,
        "index_num_local_tokens": 2,
        "index_pool_size": 16,
        "index_compression": 4,
        "index_num_heads": 3,
    },
    "minimax_m3_vl": {
        **_GROUPED,
        "num_hidden_layers": 5,
        "layer_types": [_INDEXED, "full_attention", _INDEXED, _INDEXED, _INDEXED],
        "mlp_layer_types": ["dense"] * 5,
        "dense_intermediate_size": 64,
        "rotary_dim": 8,
        "index_n_heads": 2,
        "index_head_dim": 16,
        "index_block_size": 3,
        "index_topk_blocks": 3,
    },
}
FAMILIES = list(_SETTINGS)
MAIN_FAMILIES = ["glm_moe_dsa", "deepseek_v32", "deepseek_v4"]

# These differ from one of the above only outside the layers that we run.
_VARIANTS = {
    "qwen4": {**_QWEN4, "intermediate_size": 64},
    "qwen4_exp": {**_QWEN4, **_SHARED_EXPERT, **_PER_LAYER_EMBEDDINGS},
    "hy_v4_vl": {**_SETTINGS["hy_v4"], "rope_parameters": {"rope_theta": 1e4, "mrope_section": [2, 1, 1]}},
}
VARIANTS = list(_VARIANTS)

_DENSE_SETTINGS = {
    "llama": _DENSE,
    "mistral": _DENSE,  # its window is longer than its context
    "ministral": {**_DENSE, **_SOME_SLIDING, "sliding_window": 6},
    "mixtral": {**_DENSE, "num_local_experts": 4},
    "qwen2": {**_DENSE, **_SOME_SLIDING, "sliding_window": 6, "use_sliding_window": True},
    "qwen2_moe": {**_DENSE, **_SHARED_EXPERT},
    "qwen3": _DENSE,
    "qwen3_moe": {**_DENSE, **_EXPERTS},
    "smollm3": {**_DENSE, "no_rope_layers": [1, 0, 1, 1]},
    "gemma": _DENSE,
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": {**_QWEN3_5, **_SHARED_EXPERT},
    "qwen3_vl": {**_DENSE, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}},
    "gemma3": {**_DENSE, **_SOME_SLIDING, "sliding_window": 6, "query_pre_attn_scalar": 12},
    "gemma4": {
        **_DENSE,
        "num_hidden_layers": 6,
        "layer_types": [_FULL, _SLIDING, _FULL, _FULL, _SLIDING, _FULL],
        "sliding_window": 6,
        "global_head_dim": 32,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": VOCAB,
        "hidden_size_per_layer_input": 8,
        "final_logit_softcapping": 3.0,
        "use_bidirectional_attention": "vision",
    },
    "gpt_oss": {**_DENSE, **_SOME_SLIDING, "sliding_window": 6, "num_local_experts": 4, "num_experts_per_tok": 2},
    "granite": {**_DENSE, **_GRANITE},
    "granitemoehybrid": {
        **_DENSE,
        **_GRANITE,
        **_with_second("linear_attention"),
        **{"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8, "position_embedding_type": "rope"},
        **{"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 32},
    },
    "lfm2": {**_DENSE, **_with_second("conv")},
    "nemotron_h": {
        **{key: value for key, value in _DENSE.items() if key != "num_hidden_layers"},
        "layers_block_type": [_FULL, "linear_attention", _FULL, "mlp", _FULL, _FULL],
        **{"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 8, "n_groups": 1, "chunk_size": 8},
    },
    "phi3": {key: value for key, value in _DENSE.items() if key != "head_dim"},
    "olmo3": {**_DENSE, **_SOME_SLIDING, "sliding_window": 6},
    "ministral3": {
        **_DENSE,
        "max_position_embeddings": 64,
        "rope_parameters": {**_YARN, "original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.5},
    },
}
DENSE_FAMILIES = list(_DENSE_SETTINGS)
_MULTIMODAL = ("mistral_large4", "glm5_next", "hy_v4_vl", "qwen4", "qwen3_vl")

IMAGE_TOKEN = 5
_QWEN_VISION = {
    **{"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48},
    **{"patch_size": 2, "temporal_patch_size": 1, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
}
_QWEN_TOKENS = {"image_token_id": IMAGE_TOKEN, "video_token_id": 6, "vision_start_token_id": 7}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 2}
# The model type of each family's vision wrapper, and its config's other keys.
WRAPPERS = {
    "qwen3_5": ("qwen3_5", {"vision_config": _QWEN_VISION, **_QWEN_TOKENS}),
    "qwen3_5_moe": ("qwen3_5_moe", {"vision_config": _QWEN_VISION, **_QWEN_TOKENS}),
    "qwen3_vl": ("qwen3_vl", {"vision_config": _QWEN_VISION, **_QWEN_TOKENS}),
    "gemma3": (
        "gemma3",
        {"vision_config": {**_TOWER, "image_size": 8}, "mm_tokens_per_image": 4, "image_token_index": IMAGE_TOKEN},
    ),
    "gemma4": (
        "gemma4",
        {
            "vision_config": {**_TOWER, "num_key_value_heads": 2, "head_dim": 8, "pooling_kernel_size": 2},
            "image_token_id": IMAGE_TOKEN,
        },
    ),
    "ministral3": (
        "mistral3",
        {"vision_config": {**_TOWER, "model_type": "pixtral", "image_size": 8}, "image_token_index": IMAGE_TOKEN},
    ),
}


def make_config(family, wrapped=False, **overrides):
    settings = copy.deepcopy({**(_SETTINGS | _VARIANTS | _DENSE_SETTINGS)[family], **overrides})
    if wrapped or family == "qwen3_vl":
        model_type, keys = copy.deepcopy(WRAPPERS[family])
        text = settings | ({} if model_type == family else {"model_type": family})
        return transformers.AutoConfig.for_model(model_type, text_config=text, **keys)
    if family == "mistral_large4":
        vision = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
        return transformers.MistralLarge4Config(
            text_config=settings, vision_config={**vision, "num_attention_heads": 2}
        )
    if family == "glm5_next":
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48}
        return transformers.Glm5NextConfig(
            text_config=settings, vision_config={**vision, "projection_intermediate_size": 16}
        )
    if family == "qwen4":
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48}
        return transformers.Qwen4Config(text_config=settings, vision_config=vision)
    if family == "hy_v4_vl":
        vision = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        return transformers.HYV4VLConfig(text_config=settings, vision_config={**vision, "out_hidden_size": 48})
    has_text_config = f"{family}_text" in transformers.CONFIG_MAPPING
    return transformers.AutoConfig.for_model(f"{family}_text" if has_text_config else family, **settings)


def make_model(family, dtype=torch.float32, **overrides):
    """A model whose every parameter is random, so that no norm, bias, sink or gate can be skipped unnoticed."""
    if not overrides and dtype == torch.float32:
        return copy.deepcopy(_default_model(family))
    return _build(family, dtype, overrides)


@functools.cache
def _default_model(family):
    return _build(family, torch.float32, {})


def _build(family, dtype, overrides):
    torch.manual_seed(0)
    multimodal = family in _MULTIMODAL or overrides.get("wrapped")
    auto = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
    model = auto.from_config(make_config(family, **overrides), dtype=dtype).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() == 1 or "position_bias" in name or "kpool" in name:
                parameter.add_(0.2 * torch.randn_like(parameter))
        model.get_input_embeddings().weight[0].normal_(std=0.15)  # a zero padding row would tie every score
    model.generation_config.pad_token_id, model.generation_config.eos_token_id = 0, None
    return model


def make_tokens(batch=2, length=40, seed=1):
    return torch.randint(12, VOCAB, (batch, length), generator=torch.Generator().manual_seed(seed))


def left_padded(ids, padding=(0, 7)):
    mask = (torch.arange(ids.shape[1]) >= torch.tensor(padding)[:, None]).long()
    return {"input_ids": ids * mask, "attention_mask": mask}


def indexers(model):
    return [module for module in model.modules() if type(module).__name__.endswith("Indexer")]


def watch_indexers(model):
    """A list that receives (indexer's number, sorted valid indices as lists) at each indexer call."""
    calls = []
    for number, indexer in enumerate(indexers(model)):

        def note(module, args, out, number=number):
            calls.append(
                (number, [[sorted(i for i in row if i >= 0) for row in rows] for rows in _slots(out).tolist()])
            )

        indexer.register_forward_hook(note)
    return calls


def _slots(output):
    """[B,T,k] from what an indexer returns. Where each head has a list, its number is added in thousands."""
    if not isinstance(output, tuple):
        return output
    if output[0].dim() == 3:
        return output[0]
    slots = output[1].transpose(1, 2)
    return (slots + 1000 * torch.arange(slots.shape[2])[:, None]).where(slots >= 0, -1).flatten(2)


def with_top_k(family, top_k):
    """The config overrides that give a family this k."""
    if family == "minimax_m3_vl":
        return {"index_topk_blocks": top_k // 3}
    return {"indexer_budget" if family.startswith("qwen4") else "index_topk": top_k}


def share_by_hooks(model, pattern):
    """The oracle for sharing: a stock model whose S indexers have their output replaced by the last F's."""
    latest = []
    for letter, indexer in zip(pattern, indexers(model), strict=True):
        if letter == "F":
            indexer.register_forward_hook(lambda module, args, out: latest.append(out))
        else:
            indexer.register_forward_hook(lambda module, args, out: latest[-1])
    return model


def new_cache(model, kind="dynamic", length=80):
    if kind == "static":
        return transformers.StaticCache(config=model.config, max_cache_len=length)
    return transformers.DynamicCache(config=model.config)


def assert_close(actual, expected, mask=None):
    """Equal up to fp32 rounding, at the positions that `mask` marks as valid."""
    if mask is not None:
        actual, expected = actual[mask.bool()], expected[mask.bool()]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def save_llama(folder, kind="llama", dtype=torch.float32, **overrides):
    """A Llama-style checkpoint with a byte tokenizer."""
    sizes = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
    rest = {"initializer_range": 0.15, "bos_token_id": None, "eos_token_id": None}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes | heads | rest | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data.add_(0.2 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder
