"""What the plugin reads from a VllmConfig."""

import copy
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from indexcache.pattern import Pattern
from indexcache.pattern.config import PATTERN_KEYS, read_config, read_letters

_FP8 = ("fp8", "fp8_e4m3", "fp8_ds_mla")


def check(config: Any) -> None:
    """Raises for anything that would otherwise be ignored."""
    model, parallel = config.model_config.hf_config, config.parallel_config
    for key in ("index_topk", "q_lora_rank"):
        if not isinstance(getattr(model, key, None), int) or getattr(model, key) < 1:
            raise ValueError(f"the model's config has no {key}, so it is not a DSA model that indexcache can serve")
    unsupported = {
        "LoRA": config.lora_config is not None,
        "context parallelism": parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1,
        "a KV connector": config.kv_transfer_config is not None,
        "VLLM_MLA_DISABLE": not config.model_config.use_mla,
    }
    if asked := [name for name, is_asked in unsupported.items() if is_asked]:
        raise ValueError(f"indexcache does not serve DSA models with {asked[0]}")
    pattern(config), is_fp8(config), rope_scaling(model)


def pattern(config: Any) -> Pattern:
    """The config's, unless --hf-overrides has a key for it: transformers fills indexer_types before those apply."""
    keys, overrides = read_config(config.model_config.hf_config), config.model_config.hf_overrides
    given = [key for key in PATTERN_KEYS if isinstance(overrides, dict) and overrides.get(key) is not None]
    outranking = PATTERN_KEYS[: min(2, PATTERN_KEYS.index(given[0]))] if given else ()
    return Pattern(read_letters({key: value for key, value in keys.items() if key not in outranking}))


def is_fp8(config: Any) -> bool:
    """Whether both caches are quantised."""
    name, model = config.cache_config.cache_dtype, config.model_config.hf_config
    if name not in ("auto", str(config.model_config.dtype).removeprefix("torch."), *_FP8):
        raise ValueError(f"--kv-cache-dtype must be auto or fp8, not {name}")
    if name in _FP8 and (model.kv_lora_rank, model.qk_rope_head_dim) != (512, 64):
        raise ValueError("--kv-cache-dtype fp8 needs rows of 512 + 64")
    return name in _FP8


class RopeScaling(NamedTuple):
    frequencies: Tensor
    factor: float = 1.0  # on cosine and sine
    softmax_factor: float = 1.0


def rope_scaling(model: Any) -> RopeScaling:
    """As transformers has it."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope, width = model.rope_parameters, model.qk_rope_head_dim
    kind = rope.get("rope_type", "default")
    if kind == "default":
        return RopeScaling(1 / rope["rope_theta"] ** (torch.arange(0, width, 2, dtype=torch.float32) / width))
    if kind not in ("yarn", "linear", "llama3", "longrope") or rope.get("short_factor") != rope.get("long_factor"):
        raise ValueError(f"indexcache needs RoPE with fixed frequencies, and this model's is {kind}")
    sized = copy.copy(model)
    sized.head_dim = width
    frequencies, factor = ROPE_INIT_FUNCTIONS[kind](sized)
    mscale = 1 + 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(max(1, rope.get("factor") or 1))
    return RopeScaling(frequencies, factor, mscale**2)
