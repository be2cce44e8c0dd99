"""A tiny random model with the architecture of a real one: the same layers and kinds of attention, but narrow."""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from indexcache.protocols import Config

VOCABULARY = 64

_TWO_HEADS = 0  # as a width: that of two heads
_MAX_WEIGHTS = 1 << 27
# The most that each config key which matches is left with. A head keeps its size, since many keys depend on that.
_LIMITS = {
    r"\w*vocab_size\w*": VOCABULARY,
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size)\w*|n_inner|\w+_lora_rank|\w*(state_size|d_state)": 32,
    r"(moe_)?(n|num)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok\w*|top_k_experts|moe_(top_?)?k|linear_num_\w*heads|o_groups": 2,
    r"n_groups?|topk_group|mamba_n_groups|depth": 1,
}
_WIDTHS = ("hidden_size", "n_embd", "d_model", "word_embed_proj_dim")
_HEADS = ("num_attention_heads", "n_head", "num_heads", "decoder_attention_heads")


@contextlib.contextmanager
def aside() -> Iterator[None]:
    """Inside, work is on the CPU and quiet, and the caller's modes and random numbers are neither used nor changed."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    with contextlib.ExitStack() as stack:
        stack.callback(logging.set_verbosity, verbosity)
        logging.set_verbosity_error()
        modes = torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False)
        for context in (*modes, torch.random.fork_rng([]), warnings.catch_warnings()):
            stack.enter_context(context)
        if torch.get_default_device().type != "cpu":  # the mode that this sets would turn our shortcuts off
            stack.enter_context(torch.device("cpu"))
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        yield


def miniature(build: Callable[[Config], nn.Module], config: Config, **changes: Any) -> Any:
    """`build` of a small config like `config`, in fp32. None if stock transformers cannot build and run one."""
    keys = config.to_dict() | changes
    keys.pop("quantization_config", None)
    for candidate in (*(_shrunk(keys, width) for width in (64, _TWO_HEADS, None)), keys):
        with contextlib.suppress(Exception):  # sizes may depend on each other in ways that only the model knows
            small = type(config).from_dict(candidate)
            with torch.device("meta"):
                if build(small).num_parameters() > _MAX_WEIGHTS:  # type: ignore[operator]
                    continue
            model = build(small).float().eval()
            _randomise(model)
            model(input_ids=torch.ones(1, 2, dtype=torch.int64))
            return model
    return None


def _shrunk(keys: dict[str, Any], width: int | None) -> dict[str, Any]:
    """Without a `width`, the heads and the hidden size stay."""

    def shrunk(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [shrunk(key, item) for item in value]
        if isinstance(value, dict):
            return _shrunk(value, width)
        if type(value) is not int:
            return value
        if re.search(r"token_(id|index)$", key):
            return value % VOCABULARY
        return min([value, *(limit for name, limit in _LIMITS.items() if re.fullmatch(name, key))])

    limited = {key: shrunk(str(key), value) for key, value in keys.items()}
    return limited if width is None else _with_two_heads(limited, width)


def _with_two_heads(keys: dict[str, Any], width: int) -> dict[str, Any]:
    """They set the width, unless the config states a head's size apart from it."""
    wide, heads = (next((keys[x] for x in names if type(keys.get(x)) is int), None) for names in (_WIDTHS, _HEADS))
    if wide is None or heads is None or heads <= 2:
        return keys
    narrow = min(wide, width) if width != _TWO_HEADS and keys.get("head_dim") else 2 * (wide // heads)
    sizes = dict.fromkeys(_WIDTHS, narrow) | dict.fromkeys(_HEADS, 2)
    sizes["num_key_value_heads"] = 2 if keys.get("num_key_value_heads") == heads else 1
    # Mamba's heads must fill its inner width.
    inner = narrow * keys.get("mamba_expand", keys.get("expand", 2))
    sizes |= {"mamba_d_ssm": inner, "mamba_n_heads": 2, "mamba_d_head": inner // 2, "mamba_num_heads": 2}
    return keys | {key: size for key, size in sizes.items() if keys.get(key) is not None}


def _randomise(model: nn.Module) -> None:
    """Stock's first values leave attention flat, and norms, gates and sinks without effect."""
    for weight in model.parameters():
        if weight.dim() > 1:
            weight.normal_(std=max(weight.shape[-2:]) ** -0.5)
        else:
            weight.add_(torch.randn_like(weight), alpha=0.2)
