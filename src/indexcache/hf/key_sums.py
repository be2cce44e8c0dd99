"""The sum of the keys in a dense model's cache, kept so that a decode step need not read them all a second time."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from indexcache.attention.own_keys import sum_dtype
from indexcache.attention.positions import Positions
from indexcache.hf import kv_cache
from indexcache.protocols import Cache

# By the keys tensor of a dynamic cache. Whatever crops, copies or reorders a cache makes a new tensor, whose sum is
# then taken afresh.
_SUMS = WeakIdKeyDictionary()


class KeySum(NamedTuple):
    total: Tensor  # [B,G,D]
    counts: Tensor  # [B]: the valid keys in it
    stamp: object  # differs once the keys have been written to


def keep(cached_keys: Tensor, positions: Positions, total: Tensor) -> None:
    if not torch.compiler.is_compiling():
        _SUMS[cached_keys] = KeySum(total, positions.counts[:, -1], _stamp(cached_keys))


def take(cache: Cache | None, layer: int) -> KeySum | None:
    """What was kept for the layer's keys as they are now."""
    stored = None if cache is None else kv_cache.growable_layer(cache, layer)
    kept = None if stored is None or stored.keys is None else _SUMS.pop(stored.keys, None)
    return kept if stored is not None and kept is not None and kept.stamp == _stamp(stored.keys) else None


def before_queries(keys: Tensor, positions: Positions, kept: KeySum | None) -> Tensor | None:
    """The sum of the valid `keys` [B,S,G,D] before this call's."""
    if kept is not None and torch.equal(kept.counts, positions.past):
        return kept.total
    if not positions.max_past:
        return None
    slots = torch.arange(keys.shape[1], device=keys.device)
    is_past = positions.valid_slots(keys.shape[1]) & (slots < positions.query_slots()[:, :1])
    return keys.where(is_past[..., None, None], 0).sum(1, dtype=sum_dtype(keys))


def _stamp(keys: Tensor) -> object:
    """torch counts the writes to a tensor, but not in inference mode, where a few of the keys must do."""
    if not keys.is_inference():
        return keys._version
    return keys[:, :, :: max(1, keys.shape[2] // 16), 0].tolist()
