"""`run_layers`: a run of a patched model's layers, with the shared indices carried by the caller."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from indexcache.attention.sharing import ForwardPass
from indexcache.hf.installation import Installation, installation_of
from indexcache.hf.layout import ModelLayout
from indexcache.hf.partial import PartialRunner
from indexcache.protocols import Cache


class Stage(NamedTuple):
    hidden_states: Tensor  # after the model's last layer, these have had the final norm
    indices: Tensor | None  # int32 [B,T,k], if the next indexer layer is Shared


def run_layers(
    model: nn.Module,
    layers: range | int,
    input_ids: Tensor,
    hidden_states: Tensor | None = None,
    indices: Tensor | None = None,
    **kwargs: Any,
) -> Stage:
    """Runs one layer or consecutive layers of a patched model, as a pipeline stage does.

    Every stage gets the same `input_ids` [B,T] and keywords (`attention_mask`, `position_ids`, `cache`). A stage
    that does not start at layer 0 also gets the two results of the stage before it. Only the stage's own
    weights and layers of the cache are read; the first stage owns the embedding and the last the final norm.

    >>> import indexcache
    >>> handle = indexcache.patch(model, "FSSF")
    >>> first = indexcache.run_layers(model, range(0, 2), input_ids)
    >>> last = indexcache.run_layers(model, range(2, 4), input_ids, first.hidden_states, first.indices)
    >>> model.lm_head(last.hidden_states).allclose(model(input_ids).logits)
    True
    """
    installation = installation_of(model)
    depth = installation.layout.config.num_hidden_layers
    layers = range(layers, layers + 1) if isinstance(layers, int) else layers
    if not isinstance(layers, range) or layers.step != 1 or not 0 <= layers.start < layers.stop <= depth:
        raise ValueError(f"layers must be one layer or a range of consecutive ones within {depth}, not {layers!r}")
    if not isinstance(input_ids, Tensor) or input_ids.dim() != 2 or not input_ids.numel():
        raise ValueError("input_ids must be a [batch, tokens] tensor with at least one token")
    if (hidden_states is None) != (layers.start == 0):
        raise ValueError("hidden_states must be given to every stage but the one that starts at layer 0")
    if hidden_states is not None and hidden_states.shape[:2] != input_ids.shape:
        raise ValueError(f"hidden_states {list(hidden_states.shape)} does not match input_ids {list(input_ids.shape)}")
    if installation.is_hooked:
        raise ValueError("record and replay follow whole forward passes, not run_layers")
    for layer in layers:
        if (owner := installation.layout.family.kv_source(installation.layout.config, layer)) not in layers:
            raise ValueError(f"layer {layer} reads the keys and values of layer {owner}, so they must run together")

    current = ForwardPass(keep_all=torch.is_grad_enabled())
    if (source := _source_across(installation, layers.start)) is not None:
        if indices is None:
            raise ValueError(f"indices is missing: layer {layers.start} or a later one shares those of layer {source}")
        current.indices[source] = indices

    if kwargs.get("cache") is not None:
        kwargs["cache"] = _own_layers(kwargs["cache"], layers, installation.layout)
    hidden_states = PartialRunner(installation.layout).run(layers, input_ids, hidden_states, current, **kwargs)
    source = _source_across(installation, layers.stop)
    return Stage(hidden_states, None if source is None else current.indices[source])


def _source_across(installation: Installation, boundary: int) -> int | None:
    """The layer before `boundary` whose indices a layer at or after it shares."""
    sources = (plan.source for plan in installation.plans.values() if plan.layer >= boundary)
    return next((source for source in sources if source is not None and source < boundary), None)


def _own_layers(cache: Cache, layers: range, layout: ModelLayout) -> Cache:
    """The cache as a stage's decoder sees it. That asks the first layer of each type for the past's length, and
    another stage may have lengthened that one already, or hold it elsewhere.
    """
    from transformers.cache_utils import CacheLayerMixin

    while cache.layer_class_to_replicate is not None and len(cache.layers) < layout.config.num_hidden_layers:
        cache.layers.append(cache.layer_class_to_replicate())
    owned = cache.layers[layers.start : layers.stop]
    with_tokens = [layer for layer in owned if isinstance(layer, CacheLayerMixin)]

    def stand_in(other: Any) -> Any:
        return next(iter([layer for layer in owned if type(layer) is type(other)] or with_tokens), other)

    view = copy.copy(cache)
    view.layers = [layer if place in layers else stand_in(layer) for place, layer in enumerate(cache.layers)]
    return view
