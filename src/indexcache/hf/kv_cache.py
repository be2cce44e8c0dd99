"""Growing a dynamic cache in place.

transformers copies a layer's whole cache to add one token, which at long contexts takes longer than attention.
Here the cache's tensors are the first rows of a longer buffer. Only the newest such tensor may grow into the rest,
so a cache that was copied, cropped or reordered moves to a buffer of its own, and no earlier tensor loses a row.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from indexcache.protocols import Cache

_HUGE_BYTES, _LINE_BYTES = 4 << 20, 64

_BUFFERS = WeakIdKeyDictionary()  # for each tensor that may grow, its buffer
_PAIRS = WeakIdKeyDictionary()  # the same for keys whose values have a buffer of their own


@dataclass
class _Pair:
    keys: Tensor
    values: Tensor
    values_view: Tensor | None = None  # the one that the cache was given with those keys


def append(cache: Cache, layer: int, keys: Tensor, values: Tensor, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """`cache.update` for the new tokens' keys and values [B,G,T,D]."""
    stored = growable_layer(cache, layer)
    if stored is not None and not stored.is_sliding and not stored.get_seq_length():
        stored.lazy_initialization(keys, values)
        stored.keys, stored.values = keys[:, :, :0], values[:, :, :0]
    elif not _can_append(stored, keys):
        return cache.update(keys, values, layer, kwargs=kwargs)
    past, added = stored.keys.shape[2], keys.shape[2]
    buffers = _PAIRS.pop(stored.keys, None)
    if buffers is None or buffers.values_view is not stored.values or not _has_room(buffers.keys, past + added):
        buffers = _Pair(_grown(stored.keys, past + added), _grown(stored.values, past + added))
    buffers.keys.narrow(2, past, added).copy_(keys)
    buffers.values.narrow(2, past, added).copy_(values)
    stored.keys = buffers.keys.narrow(2, 0, past + added)
    stored.values = buffers.values_view = buffers.values.narrow(2, 0, past + added)
    _PAIRS[stored.keys] = buffers
    return stored.keys, stored.values


def append_latent(
    cache: Cache, layer: int, latent: Tensor, rope: Tensor, kwargs: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """`cache.update` for the two parts [B,1,T,*] of the new tokens' rows, which end up side by side."""
    stored = growable_layer(cache, layer)
    if not _can_append(stored, latent):
        return cache.update(latent, rope, layer, kwargs=kwargs)
    past, width = stored.keys.shape[2:]
    length = past + latent.shape[2]
    buffer = _take_buffer(stored.keys, length)
    if buffer is None or stored.values.data_ptr() != buffer[..., width:].data_ptr():
        buffer = _new_buffer(latent, length, width + rope.shape[-1])
        buffer[..., :past, :width] = stored.keys
        buffer[..., :past, width:] = stored.values
    buffer[..., past:length, :width] = latent
    buffer[..., past:length, width:] = rope
    stored.keys, stored.values = buffer[..., :length, :width], buffer[..., :length, width:]
    _BUFFERS[stored.keys] = buffer
    return stored.keys, stored.values


def joined_rows(latent: Tensor) -> Tensor | None:
    """The rows [B,S,D] whose first part `append_latent` has just returned, if both parts lie side by side."""
    buffer = None if torch.compiler.is_compiling() else _BUFFERS.get(latent)
    return None if buffer is None else buffer[:, 0, : latent.shape[2]]


def reserve(cache: Cache, layer: int, stream: str, counts: Tensor, tokens_per_key: int = 1) -> None:
    """Lengthens a stream of compressed states with zeros, as `cache.update_compressed_states` is about to."""
    stored = growable_layer(cache, layer)
    states = None if stored is None else stored.compressed_states.get(stream)
    if states is None:
        return
    past = states.shape[1]
    length = max(past, (counts.shape[-1] + tokens_per_key - 2) // tokens_per_key)
    if length == past and not states.is_inference():  # a tensor from inference mode cannot be written outside it
        return
    buffer = _take_buffer(states, length)
    if buffer is None:
        buffer = _grown(states, length)
    buffer[:, past:length] = 0
    states = stored.compressed_states[stream] = buffer[:, :length]
    _BUFFERS[states] = buffer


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


def _can_append(stored: Any, new: Tensor) -> bool:
    if stored is None or stored.is_sliding or not stored.get_seq_length():
        return False
    return (stored.keys.dtype, stored.keys.device, stored.keys.shape[:2]) == (new.dtype, new.device, new.shape[:2])


def _take_buffer(stored: Tensor, length: int) -> Tensor | None:
    buffer = _BUFFERS.pop(stored, None)
    return buffer if buffer is not None and _has_room(buffer, length) else None


def _has_room(buffer: Tensor, length: int) -> bool:
    return buffer.shape[-2] >= length and buffer.is_inference() == torch.is_inference_mode_enabled()


def _grown(stored: Tensor, length: int) -> Tensor:
    """A buffer that starts with `stored` [...,S,D], and has room for `length` rows."""
    buffer = _new_buffer(stored, length, stored.shape[-1])
    buffer[..., : stored.shape[-2], :] = stored
    return buffer


def _new_buffer(like: Tensor, length: int, width: int) -> Tensor:
    shape = (*like.shape[:-2], length + max(64, length // 16), width)
    size = math.prod(shape) * like.element_size()
    if not like.is_cpu or type(like) is not Tensor or size < _HUGE_BYTES:
        return like.new_empty(shape)
    # Attention gathers rows from all over, which is up to half faster on huge pages. NumPy asks Linux for those.
    memory = torch.from_numpy(numpy.empty(size + _LINE_BYTES, numpy.uint8))
    start = -memory.data_ptr() % _LINE_BYTES
    return memory[start : start + size].view(like.dtype).view(shape)
