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
_ROOMS = WeakIdKeyDictionary()  # the same for a layer's keys and values together, by the keys


@dataclass
class Room:
    """The buffers [B,G,capacity,*] whose first rows are a cache layer's keys and values."""

    keys: Tensor
    values: Tensor
    rows: Tensor | None = None  # [B,capacity,*]: both side by side, for a latent layer
    values_view: Tensor | None = None  # the newest that a cache was given
    decode_step: object = None  # prepared for these buffers, and so dropped with them

    def publish(self, stored: Any, length: int) -> tuple[Tensor, Tensor]:
        """Makes the first `length` rows the cache layer's keys and values."""
        _ROOMS.pop(stored.keys, None)
        stored.keys = self.keys.narrow(2, 0, length)
        stored.values = self.values_view = self.values.narrow(2, 0, length)
        _ROOMS[stored.keys] = self
        return stored.keys, stored.values


def append(cache: Cache, layer: int, keys: Tensor, values: Tensor, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """`cache.update` for the new tokens' keys and values [B,G,T,D]."""
    stored = growable_layer(cache, layer)
    if stored is not None and not stored.is_sliding and not stored.get_seq_length():
        stored.lazy_initialization(keys, values)
        stored.keys, stored.values = keys[:, :, :0], values[:, :, :0]
    elif not can_append(stored, keys, groups=keys.shape[1]):
        return cache.update(keys, values, layer, kwargs=kwargs)
    return _append(stored, keys, values, side_by_side=False)


def append_latent(
    cache: Cache, layer: int, latent: Tensor, rope: Tensor, kwargs: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """`cache.update` for the two parts [B,1,T,*] of the new tokens' rows, which end up side by side."""
    stored = growable_layer(cache, layer)
    if not can_append(stored, latent, groups=1):
        return cache.update(latent, rope, layer, kwargs=kwargs)
    return _append(stored, latent, rope, side_by_side=True)


def can_append(stored: Any, new: Tensor, groups: int) -> bool:
    """Whether a `growable_layer` holds tokens like `new` [B,...]."""
    if stored is None or stored.is_sliding or not stored.get_seq_length():
        return False
    keys = stored.keys
    return (keys.dtype, keys.device, keys.shape[:2]) == (new.dtype, new.device, (new.shape[0], groups))


def spare_room(stored: Any, added: int) -> Room | None:
    """The buffers that a `growable_layer` already lies in, if it may grow by so many tokens there."""
    room = None if stored.keys is None else _ROOMS.get(stored.keys)
    if room is None or room.values_view is not stored.values:
        return None
    return room if _has_room(room.keys, stored.keys.shape[2] + added) else None


def room_for(stored: Any, added: int, *, side_by_side: bool = False) -> Room:
    """Buffers that start with the layer's keys and values, and have room for more. Write those, and `publish`."""
    keys, values = stored.keys, stored.values
    past = keys.shape[2]
    if (room := spare_room(stored, added)) and (room.rows is not None) == side_by_side:
        return room
    if not side_by_side:
        return Room(_grown(keys, past + added), _grown(values, past + added))
    width = keys.shape[3]
    buffer = _new_buffer(keys, past + added, width + values.shape[3])
    buffer[..., :past, :width], buffer[..., :past, width:] = keys, values
    return Room(buffer[..., :width], buffer[..., width:], rows=buffer[:, 0])


def joined_rows(latent: Tensor) -> Tensor | None:
    """The rows [B,S,D] whose first part is a cache's `latent`, if both parts lie side by side."""
    room = None if torch.compiler.is_compiling() else _ROOMS.get(latent)
    return None if room is None or room.rows is None else room.rows.narrow(1, 0, latent.shape[2])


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
    buffer = _take_buffer(states, length)
    if buffer is None:
        buffer = _grown(states, length)
    buffer.narrow(1, past, length - past).zero_()
    states = stored.compressed_states[stream] = buffer[:, :length]
    _BUFFERS[states] = buffer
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


def _append(stored: Any, keys: Tensor, values: Tensor, *, side_by_side: bool) -> tuple[Tensor, Tensor]:
    past, added = stored.keys.shape[2], keys.shape[2]
    room = room_for(stored, added, side_by_side=side_by_side)
    room.keys.narrow(2, past, added).copy_(keys)
    room.values.narrow(2, past, added).copy_(values)
    return room.publish(stored, past + added)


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
