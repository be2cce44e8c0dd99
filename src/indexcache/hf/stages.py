"""`run_layers`: a run of a patched model's layers, with the shared indices carried by the caller."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from indexcache.attention.sharing import ForwardPass
from indexcache.hf.dsa.base_adapter import PASS
from indexcache.hf.installation import Installation, installation_of
from indexcache.hf.layout import ModelLayout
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
    if reason := why_inseparable(installation.layout, layers):
        raise ValueError(reason)

    current = ForwardPass(keep_all=torch.is_grad_enabled())
    if (source := _source_across(installation, layers.start)) is not None:
        if indices is None:
            raise ValueError(f"indices is missing: layer {layers.start} or a later one shares those of layer {source}")
        current.indices[source] = indices

    hidden_states = run_stage(installation, layers, input_ids, hidden_states, current, **kwargs)
    source = _source_across(installation, layers.stop)
    return Stage(hidden_states, None if source is None else current.indices[source])


def run_stage(
    installation: Installation,
    layers: range,
    input_ids: Tensor,
    hidden_states: Tensor | None,
    current: ForwardPass,
    **kwargs: Any,
) -> Tensor:
    """`run_layers` without its checks, as part of a pass that the caller keeps."""
    installation.prepare_arguments(input_ids, kwargs, layers)
    if kwargs.get("position_ids") is None and not installation.layout.adapter.counts_positions(
        kwargs["attention_mask"]
    ):
        past = _past_length(kwargs.get("cache"), layers)
        kwargs["position_ids"] = torch.arange(input_ids.shape[1], device=input_ids.device)[None] + past
    view = _view(installation, layers, hidden_states)
    return type(view).forward(view, input_ids=input_ids, **{**kwargs, "use_cache": False, PASS: current})[0]


def why_inseparable(layout: ModelLayout, layers: range) -> str | None:
    """Why these layers need more from earlier ones than their hidden states and indices, if they do."""
    for layer in layers:
        if (owner := layout.family.kv_source(layout.config, layer)) not in layers:
            return f"layer {layer} reads the keys and values of layer {owner}, so they must run together"
    return None


def _source_across(installation: Installation, boundary: int) -> int | None:
    """The layer before `boundary` whose indices a layer at or after it shares."""
    sources = (plan.source for plan in installation.plans.values() if plan.layer >= boundary)
    return next((source for source in sources if source is not None and source < boundary), None)


def _past_length(cache: Cache | None, layers: range) -> int | Tensor:
    """The decoder would ask layer 0, which another stage owns."""
    from transformers.cache_utils import CacheLayerMixin

    owned = [] if cache is None else cache.layers[layers.start : layers.stop]
    return next((layer.get_seq_length() for layer in owned if isinstance(layer, CacheLayerMixin)), 0)


def _view(installation: Installation, layers: range, hidden_states: Tensor | None) -> Any:
    """A shallow copy of the decoder in which the parts outside the stage do nothing.

    Its stock forward then supplies each family's rotary embeddings and layer arguments.
    """
    decoder, family = installation.decoder, installation.layout.family
    before = [_StandIn(hidden_states, family.returns_indices) for _ in range(layers.start)]
    after = [_StandIn(None, family.returns_indices) for _ in range(layers.stop, decoder.config.num_hidden_layers)]

    parts = dict(vars(decoder)["_modules"])
    parts["layers"] = nn.ModuleList([*before, *(decoder.layers[layer] for layer in layers), *after])
    if hidden_states is not None:
        # Only the shape, dtype and device of the embeddings matter past layer 0.
        parts["embed_tokens"] = _StandIn(hidden_states.flatten(2)[..., :1].detach(), returns_pair=False)
    if after:
        parts |= {name: nn.Identity() for name in family.final_modules if name in parts}
    view = copy.copy(decoder)
    vars(view)["_modules"] = parts
    return view


class _StandIn(nn.Module):
    """Returns `result`, or else its input."""

    def __init__(self, result: Tensor | None, returns_pair: bool) -> None:
        super().__init__()
        self.result, self.returns_pair = result, returns_pair

    def forward(self, hidden_states: Tensor, **kwargs: Any) -> Tensor | tuple[Tensor, None]:
        result = hidden_states if self.result is None else self.result
        return (result, None) if self.returns_pair else result
