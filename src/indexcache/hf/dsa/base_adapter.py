"""What all adapters have in common."""

import abc
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from torch import Tensor

from indexcache.attention.plan import LayerPlan
from indexcache.attention.sharing import PASS, ForwardPass
from indexcache.families.base_family import Family
from indexcache.hf import index_cache
from indexcache.hf.compat import refuse_output_attentions
from indexcache.hf.masks import MaskInputs
from indexcache.protocols import AttentionModule, Cache, IndexerModule

# Takes a stock module, its layer's plan, and then the stock forward's arguments by name.
Forward = Callable[..., Any]


class Adapter(abc.ABC):
    def __init__(self, family: Family) -> None:
        self.family = family

    @abc.abstractmethod
    def forwards(self, attention: AttentionModule) -> dict[object, Forward]:
        """The modules of a layer to patch, with the forward that each gets. One that the layer lacks is None."""

    def masks(self, inputs: MaskInputs, layers: range) -> Any:
        """The decoder's `attention_mask` for running `layers`, whose caches give the past length."""
        layer_types = inputs.config.layer_types
        masks = dict.fromkeys(layer_types)
        for layer_type in {layer_types[layer] for layer in layers}:
            of_type = [layer for layer in layers if layer_types[layer] == layer_type]
            if layer_type in ("indexed_attention", "sliding_attention"):
                inputs.check_cache(of_type)
            masks[layer_type] = self.mask(inputs, layer_type, of_type[0])
        return masks

    def mask(self, inputs: MaskInputs, layer_type: str, layer: int) -> Any:
        if layer_type == "indexed_attention":
            return inputs.counts(layer)
        return inputs.window(layer) if layer_type == "sliding_attention" else inputs.stock(layer_type, layer)

    def top_k(self, indexer: IndexerModule, plan: LayerPlan) -> int:
        return plan.options.top_k or self.family.top_k(indexer)


def start_attention(attention: AttentionModule, kwargs: Mapping[str, Any]) -> ForwardPass:
    """Checks a call of an attention layer, and returns its pass."""
    if attention.training and attention.attention_dropout:
        raise ValueError("sparse attention has no dropout; set attention_dropout to 0, or call model.eval()")
    if PASS not in kwargs or "output_attentions" in kwargs:  # otherwise the decoder has checked
        refuse_output_attentions(attention.config, kwargs)
    return current_pass(kwargs)


def current_pass(kwargs: Mapping[str, Any]) -> ForwardPass:
    """A layer that is called on its own is a pass in itself."""
    return kwargs.get(PASS) or ForwardPass()


def layer_indices(
    plan: LayerPlan,
    current: ForwardPass,
    hidden: Tensor,
    cache: Cache | None,
    kwargs: Mapping[str, Any],
    run_indexer: Callable[[], Tensor],
) -> Tensor:
    """The slots [B,T,k] that a layer attends to."""
    if not plan.is_full and kwargs.get("topk_indices") is None:
        index_cache.drop(cache, plan.layer)
    indices = current.indices_for(plan, kwargs, run_indexer)
    if indices.dim() not in (3, 4) or indices.shape[:2] != hidden.shape[:2]:
        batch, length = hidden.shape[:2]
        raise ValueError(f"layer {plan.layer} needs indices of shape [{batch}, {length}, k], not {list(indices.shape)}")
    return indices.to(hidden.device)


def stock_code(module: object) -> ModuleType:
    """The transformers module that defines a layer, whose helpers own the layout of the cache."""
    return sys.modules[type(module).__module__]
