"""Sending a dense decoder's attention and masks to our functions, and running its passes."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from indexcache.attention.plan import LayerPlan
from indexcache.hf import kv_cache
from indexcache.hf.compat import ROUTED, stock_implementation
from indexcache.hf.dense import attention_function, mask_function
from indexcache.hf.layout import ModelLayout
from indexcache.hf.overrides import Overrides, current_forward
from indexcache.hf.packing import prepare_packing
from indexcache.protocols import AttentionModule, Cache, Config


class DenseDecoder:
    def __init__(self, layout: ModelLayout) -> None:
        self._layout = layout

    def install(self, model: nn.Module, plans: dict[AttentionModule, LayerPlan], overrides: Overrides) -> None:
        from transformers.masking_utils import create_masks_for_generate

        for attention, plan in plans.items():
            overrides.attribute(attention, attention_function.PLAN, plan)
        config = self._layout.config
        for module in self._layout.holders(model):
            # `generate` and a multimodal wrapper make masks before the decoder's pass, and so before `prepare`.
            if hasattr(type(module), "prepare_inputs_for_generation"):
                make_masks = getattr(module, "create_masks_for_generate", create_masks_for_generate)
                overrides.attribute(module, "create_masks_for_generate", functools.partial(_routed, config, make_masks))
            if module.config is not config:
                overrides.forward(module, _wrapper_forward, config, current_forward(module))
            if start := getattr(module, "init_continuous_batching", None):
                overrides.attribute(module, "init_continuous_batching", functools.partial(_unrouted, config, start))
        _route(config)

    def remove(self) -> None:
        _unroute(self._layout.config)

    def prepare(self, tokens: Tensor, kwargs: dict[str, Any], layers: range | None) -> None:
        """transformers makes the masks, but it finds packed samples in fewer cases than `prepare_packing` does."""
        from transformers.masking_utils import create_masks_for_generate

        config, padding = self._layout.config, kwargs.get("attention_mask")
        if not _is_ordinary_cache(kwargs.get("cache")):
            return
        _route(config)  # again, if `set_attn_implementation` or another model with this config has undone it
        is_padding = padding is None or (isinstance(padding, Tensor) and padding.dim() == 2)
        if not is_padding or (packing := prepare_packing(tokens, kwargs)) is None:
            return
        if padding is not None and not padding.all():
            raise ValueError("packed sequences cannot be padded too; make the padding a sequence of its own")
        with_breaks = torch.arange(tokens.shape[1], device=tokens.device) + packing.sequences
        like = torch.empty((*tokens.shape[:2], 0), dtype=self._layout.whole_decoder.dtype, device=tokens.device)
        kwargs["attention_mask"] = create_masks_for_generate(config, like, None, None, with_breaks)

    def run(self, forward: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
        cache, config = kwargs.get("cache"), self._layout.config
        if attention_function.is_batched_continuously(kwargs):  # between passes, that needs its own implementation
            _route(config)
            try:
                return forward(**kwargs)
            finally:
                _unroute(config)
        if cache is None or kv_cache.growable_layer(cache, self._layout.layers.indexed[0]) is None:
            return forward(**kwargs)
        if "update" in vars(cache):  # it is somebody else's
            return forward(**kwargs)
        vars(cache)["update"] = functools.partial(_update_in_place, copy.copy(cache))
        try:
            return forward(**kwargs)
        finally:
            del vars(cache)["update"]


def _update_in_place(
    cache: Cache, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    """Has the signature of `Cache.update`, and takes its place for one pass."""
    return kv_cache.append(cache, layer_idx, key_states, value_states, kwargs.get("kwargs", {}))


def _is_ordinary_cache(cache: object) -> bool:
    """The other kind is continuous batching's."""
    import transformers

    return cache is None or isinstance(cache, transformers.Cache)


def _route(config: Config) -> None:
    """The name keeps that of the implementation which serves what we leave."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    name = str(config._attn_implementation)
    if name.startswith(ROUTED) and name in ALL_ATTENTION_FUNCTIONS:  # not yet, in a process that unpickled the model
        return
    stock = stock_implementation(config)
    AttentionInterface.register(ROUTED + stock, functools.partial(attention_function.attention, stock))
    AttentionMaskInterface.register(ROUTED + stock, functools.partial(mask_function.mask, stock))
    config._attn_implementation = {"": ROUTED + stock}  # a plain name would go to the sub-configs too


def _unroute(config: Config) -> None:
    config._attn_implementation = {"": stock_implementation(config)}


def _routed(config: Config, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if _is_ordinary_cache(kwargs.get("cache")):
        _route(config)
    return function(*args, **kwargs)


def _wrapper_forward(wrapper: nn.Module, config: Config, stock: Callable[..., Any], /, **kwargs: Any) -> Any:
    return _routed(config, stock, **kwargs)


def _unrouted(config: Config, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Continuous batching takes only the implementations that it knows by name."""
    _unroute(config)
    return function(*args, **kwargs)
