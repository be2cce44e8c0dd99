"""Growing a dynamic cache in place.

transformers copies a layer's whole cache to add one token, which at long contexts takes longer than attention.
Here the cache's tensors are the first rows of a longer buffer. Only the newest view of a buffer may grow into the
rest, so a cache that was copied, cropped or reordered moves to a buffer of its own, and no earlier tensor loses a row.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from indexcache.backends.cpu import empty_on_huge_pages
from indexcache.protocols import Cache

# The offset, shape and strides of the newest view of each buffer. This refers to no tensor, so a buffer is found only
# through what the cache holds now, and is freed with that.
_NEWEST: weakref.WeakKeyDictionary[torch.UntypedStorage, object] = weakref.WeakKeyDictionary()


def append(cache: Cache, layer: int, keys: Tensor, values: Tensor, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """`cache.update` for the new tokens' keys [B,G,T,D] and values [B,G,T,V]."""
    stored = growable_layer(cache, layer)
    if stored is None or stored.is_sliding or keys.dim() != 4 or values.dim() != 4:
        return cache.update(keys, values, layer, kwargs=kwargs)
    if not stored.get_seq_length():
        stored.lazy_initialization(keys, values)
        stored.keys, stored.values = keys[:, :, :0], values[:, :, :0]
    if not _continues(stored.keys, keys) or not _continues(stored.values, values):
        return cache.update(keys, values, layer, kwargs=kwargs)
    stored.keys, stored.values = _appended(stored.keys, keys), _appended(stored.values, values)
    return stored.keys, stored.values


def append_latent(
    cache: Cache, layer: int, latent: Tensor, rope: Tensor, kwargs: dict[str, Any]
) -> tuple[Tensor, Tensor, Tensor | None]:
    """`cache.update` for the two parts [B,1,T,*] of the new tokens' rows, and then the `joined_rows`, if any."""
    stored, added = growable_layer(cache, layer), latent.shape[2]
    if not holds_rows(stored) or not _continues(stored.keys, latent) or not _continues(stored.values, rope):
        latent, rope = cache.update(latent, rope, layer, kwargs=kwargs)
        return latent, rope, None
    rows = lengthen_latent(stored, added)
    stored.keys[:, :, -added:] = latent
    stored.values[:, :, -added:] = rope
    return stored.keys, stored.values, rows


def holds_rows(stored: Any) -> bool:
    """Whether a `growable_layer` has tokens, and keeps them all."""
    return stored is not None and not stored.is_sliding and stored.get_seq_length() > 0


def lengthen_latent(stored: Any, added: int) -> Tensor:
    """Adds tokens to a latent layer that `holds_rows`. Returns all rows [B,1,S,D], the new ones not yet set."""
    _, _, past, width = stored.keys.shape
    rows = joined_rows(stored.keys, stored.values)
    if rows is None:
        rows = _in_new_buffer([stored.keys, stored.values], past + added)
    else:
        rows = _lengthened(rows, past + added)
    stored.keys, stored.values = rows[..., :width], rows[..., width:]
    return rows


def joined_rows(latent: Tensor, rope: Tensor) -> Tensor | None:
    """The rows [B,1,S,D] whose two parts a cache holds, if those lie side by side in a buffer."""
    if torch.compiler.is_compiling():
        return None
    storage, strides = latent.untyped_storage(), latent.stride()
    if storage not in _NEWEST or rope.untyped_storage() is not storage or rope.stride() != strides:
        return None
    *tokens, width = latent.shape
    *rope_tokens, rope_width = rope.shape
    if rope_tokens != tokens or rope.storage_offset() != latent.storage_offset() + width * strides[3]:
        return None
    return latent.as_strided((*tokens, width + rope_width), strides)


def check_lengths(cache: Cache, layers: list[int]) -> None:
    """Raises unless these layers, which are given one mask, hold the same tokens."""
    if cache.is_compileable or not layers or layers[-1] >= len(cache.layers):
        return
    expected = cache.layers[layers[0]].get_seq_length()
    for layer in layers:
        stored = cache.layers[layer]
        length = stored.get_seq_length()
        if length != expected:
            raise ValueError(
                f"the cache's layers have different lengths: layer {layers[0]} holds {expected} tokens and "
                f"layer {layer} holds {length}, but they share one mask; cut all layers alike"
            )
        if length and stored.is_sliding and stored.keys.shape[2] < stored.get_mask_sizes(0)[0]:
            raise ValueError(f"the cache's layer {layer} was cut to a length below that of its sliding window")


def reserve(cache: Cache, layer: int, stream: str, counts: Tensor, tokens_per_key: int = 1) -> Tensor | None:
    """Lengthens a stream of compressed states with zeros, as `cache.update_compressed_states` is about to.

    Returns the states, if they are ours to write to.
    """
    stored = growable_layer(cache, layer)
    states = None if stored is None else stored.compressed_states.get(stream)
    if states is None:
        return None
    past = states.shape[1]
    length = max(past, (counts.shape[-1] + tokens_per_key - 2) // tokens_per_key)
    if length == past and not states.is_inference():  # a tensor from inference mode cannot be written outside it
        return states
    states = stored.compressed_states[stream] = _lengthened(states, length)
    states.narrow(1, past, length - past).zero_()
    return states


def mirror_length(cache: Cache, layer: int, rows: Tensor) -> None:
    """Gives a layer that attends to another's `rows` [B,1,S,D] a view of their first column.

    transformers crops a layer's indexer keys to the length of its own rows. With none, a rejected draft drops them all.
    """
    from transformers.cache_utils import DynamicCompressedLayer

    if layer < len(cache.layers) and isinstance(stored := cache.layers[layer], DynamicCompressedLayer):
        column = rows.detach()[..., :1]
        stored.lazy_initialization(column, column)
        stored.keys = stored.values = column


def growable_layer(cache: Cache, layer: int) -> Any:
    """The cache's layer, unless something needs the stock update: a subclass, offloading, autograd or a compiler."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return None
    cache_class, layer_classes = _dynamic_classes()
    if type(cache) is not cache_class or cache.offloading or layer >= len(cache.layers):
        return None
    return cache.layers[layer] if type(cache.layers[layer]) in layer_classes else None


@functools.cache
def _dynamic_classes() -> tuple[object, tuple[type, ...]]:
    from transformers import cache_utils as stock

    layers = stock.DynamicLayer, stock.DynamicCompressedLayer, stock.DynamicSlidingWindowCompressedLayer
    return stock.DynamicCache, layers


def _continues(rows: Tensor, new: Tensor) -> bool:
    """Whether `new` [B,G,T,D] can be copied after `rows` as it is. Otherwise stock promotes it, or says why not."""
    if type(new) is not Tensor or rows.dtype != new.dtype or rows.device != new.device:
        return False
    held, given = rows.shape, new.shape
    return held[0] == given[0] and held[1] == given[1] and held[3] == given[3]


def _appended(rows: Tensor, new: Tensor) -> Tensor:
    past = rows.shape[2]
    rows = _lengthened(rows, past + new.shape[2])
    rows[:, :, past:] = new
    return rows


def _lengthened(rows: Tensor, length: int) -> Tensor:
    """[...,length,D] that starts with `rows` [...,S,D]. The other rows are not set."""
    shape, strides, offset, storage = rows.shape, rows.stride(), rows.storage_offset(), rows.untyped_storage()
    is_newest = _NEWEST.pop(storage, None) == (offset, shape, strides)
    has_room = length * strides[-2] <= strides[-3]
    if not is_newest or not has_room or rows.is_inference() != torch.is_inference_mode_enabled():
        return _in_new_buffer([rows], length)
    *leading, _, width = shape
    longer = (*leading, length, width)
    _NEWEST[storage] = offset, longer, strides
    return rows.as_strided(longer, strides)


def _in_new_buffer(parts: list[Tensor], length: int) -> Tensor:
    """As `_lengthened`, for rows whose `parts` are to lie side by side."""
    widths = [part.shape[-1] for part in parts]
    shape = (*parts[0].shape[:-2], length + max(64, length // 16), sum(widths))
    rows = empty_on_huge_pages(parts[0], shape, parts[0].dtype).narrow(-2, 0, length)
    for place, part in zip(rows.narrow(-2, 0, parts[0].shape[-2]).split(widths, -1), parts, strict=True):
        place.copy_(part)
    _NEWEST[rows.untyped_storage()] = rows.storage_offset(), rows.shape, rows.stride()
    return rows
