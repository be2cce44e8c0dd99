"""The function that a dense model's attention layers call with their finished queries, keys and values."""

import copy
import functools
import sys
import warnings
from typing import Any

import torch
from torch import Tensor

from indexcache.attention import dense
from indexcache.attention.call import KeyValues
from indexcache.attention.hooks import Hook
from indexcache.attention.own_keys import Kept
from indexcache.attention.plan import LayerPlan
from indexcache.attention.sharing import PASS, ForwardPass
from indexcache.hf.dense import mask_function

PLAN = "_indexcache_plan"  # the attribute of each attention module that selects or shares


class StaysDense(UserWarning):
    """A layer that has a letter in the pattern was left to transformers."""


def attention(
    implementation: str, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    """`query` is [B,H,T,D], and `key` and `value` [B,G,S,*]. What cannot be sparse goes to `implementation`."""
    plan, current = getattr(module, PLAN, None), kwargs.pop(PASS, None)
    if plan is not None:
        reason = _obstacle(attention_mask, current, kwargs)
        if reason is None:
            if not query.is_cpu and not torch.compiler.is_compiling():
                _warn_of_no_gain(query.device.type)
            return _sparse(plan, current, query, key, value, attention_mask, kwargs), None
        if not torch.compiler.is_compiling():
            warnings.warn(f"attention stays dense, since {reason}", StaysDense, stacklevel=1)
    return _stock(implementation, module, query, key, value, attention_mask, kwargs)


@functools.cache
def _warn_of_no_gain(device_type: str) -> None:
    warnings.warn(
        f"sparse attention in a dense model has shown a gain only on CPUs. On {device_type} it may well be slower "
        "than the model's own attention, so time both",
        stacklevel=1,
    )


def _obstacle(mask: object, current: ForwardPass | None, kwargs: dict[str, Any]) -> str | None:
    if kwargs.get("softcap") is not None:
        return "its logits are soft-capped"
    if kwargs.get("position_bias") is not None:
        return "a bias is added to its logits"
    if kwargs.get("dropout"):
        return "it has dropout; set that to 0, or call model.eval()"
    if current is None:
        return "the layer is not given its decoder's keywords"
    if is_batched_continuously(kwargs):
        return None if kwargs.get("block_table") is None else "FlashAttention reads its pages itself"
    if not mask_function.is_counts(mask) or kwargs.get("is_causal") is False:
        return "its mask is not a causal one with padding or packing"
    return None


def _sparse(
    plan: LayerPlan, current: ForwardPass, query: Tensor, key: Tensor, value: Tensor, mask: Any, kwargs: dict[str, Any]
) -> Tensor:
    q, keys, values = query.transpose(1, 2), _by_slot(key), _by_slot(value)
    scale = q.shape[-1] ** -0.5 if kwargs.get("scaling") is None else kwargs["scaling"]
    length, options = q.shape[1], plan.options

    def select() -> Tensor:
        assert options.top_k is not None
        if is_batched_continuously(kwargs):
            kept = Kept.of(*_request_bounds(length, kwargs), options.sink_tokens, options.local_tokens)
            return dense.select(q, keys, scale, kept, options)
        positions = current.positions(mask, length)
        indexing = dense.DenseIndexing(plan=plan, positions=positions, keys=keys, top_k=options.top_k, q=q, scale=scale)
        return indexing.slots(current.hook.select(indexing))

    if not is_batched_continuously(kwargs):
        _check_length(plan, mask, length, keys.shape[1])
    is_short = _is_short_prompt(plan, current, length, keys.shape[1], mask, kwargs)
    earlier = next(iter(current.indices.values()), None) if is_short else None  # every layer would list the same keys
    indices = current.indices_for(plan, kwargs, select if earlier is None else lambda: earlier).to(q.device)
    if indices.shape[1] > length:  # Gemma 4 runs its last layers only for the tokens whose logits are wanted
        indices = indices[:, -length:]
    if is_short and kwargs.get("s_aux") is None and dense.is_dense_faster(length):
        return dense.attend_to_all(query, key, value, scale)
    indices = indices[..., :length] if is_short else indices  # the rest are -1
    return dense.attend(plan, q, KeyValues(keys, scale, values, sink=kwargs.get("s_aux")), indices, current.hook)


def _is_short_prompt(
    plan: LayerPlan, current: ForwardPass, length: int, slots: int, mask: Any, kwargs: dict[str, Any]
) -> bool:
    """Whether the indices are simply the causal mask, and nobody has asked for them or for a back end to be used."""
    if not length == slots <= (plan.options.top_k or 0) or is_batched_continuously(kwargs):
        return False
    is_steered = type(current.hook) is not Hook or plan.options.backend or kwargs.get("topk_indices") is not None
    return not is_steered and current.positions(mask, length).is_unpadded()


def _by_slot(rows: Tensor) -> Tensor:
    """[B,S,G,D]. A group's rows are gathered faster when they are neighbours, as they are in a cache."""
    return (rows if rows.stride(2) == rows.shape[3] else rows.contiguous()).transpose(1, 2)


def _check_length(plan: LayerPlan, counts: Tensor, length: int, slots: int) -> None:
    expected = counts.shape[-1] - 1
    # The counts of packed sequences, which have no past, start with an unused entry for each boundary.
    if slots != expected and not (slots == length > 1 and counts[0, 0, 0, 0] < 0):
        raise ValueError(
            f"layer {plan.layer} has {slots} keys where the mask has {expected}; "
            "layers share their indices, so all must keep the same tokens in the cache"
        )


def is_batched_continuously(kwargs: dict[str, Any]) -> bool:
    """As `generate_batch` does: one row holds the queries of many requests, and another their keys."""
    return "read_index" in kwargs


def _request_bounds(length: int, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """The `starts` and `ends` [1,T] of the keys that each of those queries sees."""
    query_stops, key_edges = kwargs["cu_seq_lens_q"][1:], kwargs["cu_seq_lens_k"]
    rows = torch.arange(length, dtype=query_stops.dtype, device=query_stops.device)
    requests = torch.searchsorted(query_stops, rows, right=True).clamp_max(len(query_stops) - 1)
    later_queries = query_stops[requests] - rows - 1
    return key_edges[requests][None], (key_edges[requests + 1] - later_queries)[None]


def _stock(
    implementation: str, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, kwargs: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    if mask_function.is_counts(mask):
        mask = mask_function.as_stock(implementation, mask, query, key.shape[2], module.config)
    if implementation == "eager":
        function = sys.modules[type(module).forward.__module__].eager_attention_forward
    else:
        function = ALL_ATTENTION_FUNCTIONS[implementation]
    if "flash" in implementation:  # which finds its kernel by the name in the module's config
        module = copy.copy(module)
        module.config = copy.copy(module.config)
        module.config._attn_implementation = {"": implementation}
    return function(module, query, key, value, mask, **kwargs)
