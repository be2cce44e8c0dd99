"""What the plugin reads from a VllmConfig."""

import os
from typing import Any

import torch

from indexcache import families
from indexcache.attention import dense
from indexcache.attention.plan import LOCAL_KEY, SINK_KEY, LayerPlan, Options, sources
from indexcache.engines.vllm import MODELS
from indexcache.engines.vllm.scaled_rope import rope_scaling
from indexcache.pattern import Pattern
from indexcache.pattern.config import PATTERN_KEYS, Layers, read_config, read_letters
from indexcache.pattern.letters import check_count

LAYERS_SWITCH = "INDEXCACHE_VLLM_LAYERS"
ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}  # of every published DSA model

_FP8 = ("fp8", "fp8_e4m3", "fp8_ds_mla")


def is_dsa(config: Any) -> bool:
    return config.model_config is not None and config.model_config.architecture in MODELS


def is_dense(config: Any) -> bool:
    """Whether the model has no indexer, and its config asks for a selection all the same."""
    if config.model_config is None or is_dsa(config):
        return False
    model = config.model_config.hf_config
    stated = (vars(x).items() for x in (getattr(model, "text_config", None) or model, model))
    keys = {key: value for items in stated for key, value in items if value is not None}
    is_asked = keys.keys() & {"index_topk", *PATTERN_KEYS}
    return bool(is_asked) and families.by_config(keys | {"model_type": model.model_type}).is_dense


def check(config: Any) -> None:
    """Raises for anything that would otherwise be ignored."""
    parallel, model = config.parallel_config, config.model_config
    unsupported = {
        "context parallelism": parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1,
        "a KV connector": config.kv_transfer_config is not None or config.cache_config.kv_offloading_size is not None,
    }
    if is_dsa(config):
        _check_dsa(config)
        unsupported |= {
            "LoRA": config.lora_config is not None,
            "--model-impl transformers": model.model_impl == "transformers",
            "VLLM_MLA_DISABLE": not model.use_mla,
        }
    else:
        _check_dense(config)
        unsupported |= {
            "a model that has no attention": model.is_attention_free,
            "latent attention that has no indexer": model.use_mla,
            "image tokens that see later ones; try --language-model-only": model.is_mm_prefix_lm,
            "--kv-sharing-fast-prefill": config.cache_config.kv_sharing_fast_prefill,
        }
    if asked := [name for name, is_asked in unsupported.items() if is_asked]:
        raise ValueError(f"indexcache does not serve sparse attention with {asked[0]}")
    pattern(config)


def _check_dsa(config: Any) -> None:
    from indexcache.checkpoint.schemes import scheme_of

    model = config.model_config.hf_config
    for key in ("index_topk", "q_lora_rank"):
        if not isinstance(getattr(model, key, None), int) or getattr(model, key) < 1:
            raise ValueError(f"the model's config has no {key}, so it is not a DSA model that indexcache can serve")
    # Each of these raises for a setting that it cannot read.
    is_fp8(config)
    uses_our_layers(config)
    rope_scaling(model)
    scheme_of(getattr(model, "quantization_config", None))


def _check_dense(config: Any) -> None:
    model, cache_dtype = config.model_config.hf_config, config.cache_config.cache_dtype
    dense_options(model)
    keys = _keys(model)
    if not families.by_config(keys).indexed_layers(keys, keys["num_hidden_layers"]):
        raise ValueError("every layer of this model has a sliding window or no attention; remove index_topk")
    if keys.get("is_causal") is False:
        raise ValueError("this model attends in both directions, and sparse attention is causal")
    if not is_own_dtype(config, cache_dtype):
        raise ValueError(f"a dense model selects only with --kv-cache-dtype auto, not {cache_dtype}")


def dense_letters(config: Any) -> dict[int, str]:
    """By the number of each layer that sees the whole context."""
    return dict(zip(Layers.of(_keys(config.model_config.hf_config)).indexed, str(pattern(config)), strict=True))


def dense_options(model: Any) -> Options:
    """With the defaults of `patch`."""
    keys = _keys(model)
    if "index_topk" not in keys:
        raise ValueError("a dense model needs index_topk beside its pattern, to say how many keys to select")
    top_k = check_count("index_topk", keys["index_topk"], minimum=1)
    sink, local = (check_count(key, keys[key], minimum=0) if key in keys else None for key in (SINK_KEY, LOCAL_KEY))
    return dense.checked_options(top_k, sink, local)


def uses_our_layers(config: Any) -> bool:
    """Whether a DSA model's linear layers and experts are ours. They are vLLM's where it has kernels for them."""
    choice = os.environ.get(LAYERS_SWITCH, "").strip().lower() or "auto"
    if choice not in ("auto", "indexcache", "vllm"):
        raise ValueError(f"{LAYERS_SWITCH} must be auto, indexcache or vllm, not {choice!r}")
    model, parallel = config.model_config, config.parallel_config
    quantization = getattr(model.hf_config, "quantization_config", None)
    only_in_vllm = {
        "expert or data parallelism": parallel.enable_expert_parallel or parallel.data_parallel_size > 1,
        "quantising at start-up": model.quantization is not None and not quantization,
        "this model's router": any(getattr(model.hf_config, key, value) != value for key, value in ROUTER.items()),
    }
    needs = [name for name, is_needed in only_in_vllm.items() if is_needed]
    if choice == "indexcache" and needs:
        raise ValueError(f"only vLLM's layers serve {needs[0]}, but {LAYERS_SWITCH} is indexcache")
    if choice != "auto":
        return choice == "indexcache"
    has_amx = model.dtype == torch.bfloat16 and torch.cpu._is_amx_tile_supported()
    has_amx_kernels = has_amx and not any(word in str(quantization).lower() for word in ("nvfp4", "mxfp8", "modelopt"))
    return config.device_config.device_type == "cpu" and not has_amx_kernels and not needs


def plans(config: Any, options: Options) -> dict[int, LayerPlan]:
    letters = str(pattern(config))
    return {layer: LayerPlan(layer, source, options) for layer, source in sources(range(len(letters)), letters).items()}


def pattern(config: Any) -> Pattern:
    """The config's, unless --hf-overrides has a key for it: transformers fills indexer_types before those apply."""
    keys, overrides = _keys(config.model_config.hf_config), config.model_config.hf_overrides
    given = {key for key in PATTERN_KEYS if isinstance(overrides, dict) and overrides.get(key) is not None}
    for key in ("indexer_types", "index_topk_pattern"):  # each outranks the keys after it
        if key in given or not given:
            break
        keys.pop(key, None)
    return Pattern(read_letters(keys))


def is_fp8(config: Any) -> bool:
    """Whether both caches are quantised."""
    name, model = config.cache_config.cache_dtype, config.model_config.hf_config
    if name not in _FP8 and not is_own_dtype(config, name):
        raise ValueError(f"--kv-cache-dtype must be auto or fp8, not {name}")
    if name in _FP8 and (model.kv_lora_rank, model.qk_rope_head_dim) != (512, 64):
        raise ValueError("--kv-cache-dtype fp8 needs rows of 512 + 64")
    return name in _FP8


def is_own_dtype(config: Any, cache_dtype: str) -> bool:
    return cache_dtype in ("auto", str(config.model_config.dtype).removeprefix("torch."))


def _keys(model: Any) -> dict[str, Any]:
    """The text model's. For a model with a vision tower, --hf-overrides puts ours on the config around it."""
    outer = {key: getattr(model, key, None) for key in ("index_topk", SINK_KEY, LOCAL_KEY, *PATTERN_KEYS)}
    return read_config(model) | {key: value for key, value in outer.items() if value is not None}
