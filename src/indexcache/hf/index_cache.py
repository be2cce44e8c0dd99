"""A layer's indexer keys in a transformers cache.

They are laid out as stock has them, so either can continue. The int8 mode's are rotated and quantised instead.
"""

import torch
from torch import Tensor

from indexcache.attention import int8_keys
from indexcache.attention.plan import LayerPlan, Options
from indexcache.attention.positions import Positions
from indexcache.backends.row_steps import RowSteps
from indexcache.hf import kv_cache
from indexcache.ops import rows
from indexcache.protocols import Cache

STREAM = "indexer"


def check(cache: Cache | None, plan: LayerPlan, positions: Positions, tokens_per_key: int) -> None:
    """Raises if the cache holds tokens for which this layer has no indexer keys of its kind."""
    if cache is None or torch.compiler.is_compiling():
        return
    layer, int8 = plan.layer, plan.options.int8
    if layer >= len(cache.layers) or not hasattr(cache.layers[layer], "compressed_states"):
        raise ValueError(f"the cache has no room for layer {layer}'s indexer keys; create it with config=model.config")
    stored = cache.layers[layer]
    keys = stored.compressed_states.get(STREAM)
    is_usable = keys is not None and (keys.dtype == torch.uint8) == int8
    held_tokens = keys.shape[1] * tokens_per_key if is_usable else 0
    # The true count is read from the device only when the bound leaves doubt.
    if held_tokens < positions.max_past and held_tokens < int(positions.past.max()):
        raise ValueError(
            f"layer {layer} is Full, but the cache was filled while it ran no indexer, or one in another mode; "
            "start a new cache after changing the pattern or int8"
        )
    if not is_usable:
        stored.compressed_states.pop(STREAM, None)


def append(
    cache: Cache | None,
    layer: int,
    keys: Tensor,
    counts: Tensor,
    length: int,
    *,
    int8: bool,
    tokens_per_key: int = 1,
    stream: str = STREAM,
    tail: Tensor | None = None,
    groups: Tensor | None = None,
) -> Tensor:
    """All the keys [B,S,D], given those of `length` new tokens. With `int8`, those of a cache are encoded.

    Where a key pools several tokens, `groups` holds the new keys' tokens, and `tail` those that are left over.
    """
    if cache is None:
        return keys
    if int8:
        keys = int8_keys.encode(keys)
    kv_cache.reserve(cache, layer, stream, counts, tokens_per_key)
    return cache.update_compressed_states(keys, layer, counts, length, tokens_per_key, stream, tail, groups)


def append_token(
    cache: Cache | None, layer: int, projected: Tensor, steps: RowSteps, positions: Positions, options: Options
) -> Tensor | None:
    """As `append`, for one token whose key is `steps` of `projected` [B,1,D]. None if the kernel does not serve."""
    if cache is None or not rows.is_served(projected, steps, options.backend):
        return None
    keys = kv_cache.reserve(cache, layer, STREAM, positions.counts)
    if keys is None or (keys.dtype, keys.device, len(keys)) != (projected.dtype, projected.device, len(projected)):
        return None
    rows.append_rows(keys, projected, steps, starts=positions.past.long())
    return keys


def tail(cache: Cache | None, layer: int, stream: str = STREAM) -> Tensor | None:
    """The earlier tokens that are not yet part of a whole key."""
    return None if cache is None else cache.get_compression_tail(layer, name=stream)


def drop(cache: Cache | None, layer: int) -> None:
    """For a Shared layer: keys cached under an earlier pattern fall behind, and must not be read if it returns."""
    if cache is None or layer >= len(cache.layers):
        return
    if states := getattr(cache.layers[layer], "compressed_states", None):
        states.pop(STREAM, None)
        cache.layers[layer].compression_tails.pop(STREAM, None)
