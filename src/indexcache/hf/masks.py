"""Making the masks of transformers without a [T,S] tensor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from indexcache import ops
from indexcache.hf import kv_cache
from indexcache.hf.packing import Packing
from indexcache.protocols import Cache, Config


@dataclass(frozen=True)
class MaskInputs:
    """What a forward pass's masks are made from. Each method makes one kind, for the cache of one layer."""

    config: Config
    like: Tensor  # [B,T,...], with the model's dtype; its values are not read
    padding: Tensor | None  # [B,past+T]
    cache: Cache | None
    position_ids: Tensor | None
    packing: Packing | None

    def check_cache(self, layers: Sequence[int]) -> None:
        """Raises unless one mask suits all of these layers. Those that read another's cache have none to check."""
        if self.cache is not None:
            sources = getattr(self.config, "kv_source_layers", None)
            kv_cache.check_lengths(self.cache, [layer for layer in layers if not sources or sources[layer] == layer])

    def counts(self, layer: int) -> Tensor:
        """For a layer that selects. attention/positions.py says what these are."""
        from transformers import masking_utils

        if self.packing is not None:
            counts = self.packing.counts(self.padding)
            return counts if self.cache is None else counts[0]  # which is how a cache is told of packing
        make: Any = masking_utils.create_compression_mask
        return make(**self._common(layer))

    def stock(self, layer_type: str, layer: int) -> Any:
        """For a layer that is left as it is."""
        from transformers import masking_utils

        make: Any = masking_utils.LAYER_PATTERN_TO_MASK_FUNCTION_MAPPING[layer_type]
        return make(**self._common(layer), position_ids=self.position_ids)

    def window(self, layer: int) -> Tensor:
        """For a sliding layer that we run: the slots [B,T,W] that each query sees, and -1."""
        (batch, length), device = self.like.shape[:2], self.like.device
        past, dropped = 0, 0  # tokens before this call, and those of them that the cache no longer holds
        if self.cache is not None:
            past = self.cache.get_query_offset(layer)
            dropped = self.cache.get_mask_sizes(length, layer)[1]
        queries = torch.arange(length, dtype=torch.int32, device=device) + past
        keys = queries[:, None] + torch.arange(1 - self.config.sliding_window, 1, dtype=torch.int32, device=device)
        valid, readable = (keys >= dropped).expand(batch, -1, -1), keys.clamp_min(0)
        if self.padding is not None:
            valid = valid & self.padding.to(device, torch.bool)[:, readable]
        if self.packing is not None:
            sequences = self.packing.sequences
            valid = valid & (sequences[:, readable] == sequences[..., None])
        return (keys - dropped).where(valid, -1)

    def _common(self, layer: int) -> dict[str, Any]:
        return {
            "config": self.config,
            "inputs_embeds": self.like,
            "attention_mask": self.padding,
            "cache": self.cache,
            "layer_idx": layer,
        }


def window_slots(mask: object) -> Tensor:
    """The key slots [B,T,W] of a sliding layer, from `MaskInputs.window` or from a dense mask made elsewhere."""
    if not isinstance(mask, Tensor) or mask.dim() not in (3, 4):
        raise ValueError("a sliding layer needs an explicit attention_mask")
    if mask.dim() == 3:
        return mask
    allowed = mask[:, 0] if mask.dtype == torch.bool else mask[:, 0] == 0
    return ops.topk(torch.where(allowed, 0.0, -torch.inf), max(1, int(allowed.sum(-1).max())))
