"""Making the masks of transformers without a [T,S] tensor."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from indexcache import ops
from indexcache.protocols import Cache, Config


@dataclass(frozen=True)
class MaskInputs:
    """What a forward pass's masks are made from. Each method makes one kind, for the cache of one layer."""

    config: Config
    like: Tensor  # [B,T,...], with the model's dtype; its values are not read
    padding: Tensor | None  # [B,past+T]
    cache: Cache | None
    position_ids: Tensor | None
    cu_seq_lens: Tensor | None  # the edges of packed sequences

    def counts(self, layer: int) -> Tensor:
        """For a layer that selects. attention/positions.py says what these are."""
        from transformers import masking_utils

        make: Any = masking_utils.create_compression_mask
        return make(**self._common(layer), cu_seq_lens_q=self.cu_seq_lens)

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
        elif (sequences := self.packed_sequences()) is not None:
            valid = valid & (sequences[:, readable] == sequences[..., None])
        return (keys - dropped).where(valid, -1)

    def packed_sequences(self) -> Tensor | None:
        """Each token's sequence number [B,T]. As in transformers, a break in the positions starts a new one."""
        if self.cu_seq_lens is not None:
            tokens = torch.arange(self.like.shape[1], device=self.like.device)
            return torch.searchsorted(self.cu_seq_lens[1:].to(tokens), tokens, right=True, out_int32=True)[None]
        if self.position_ids is None or self.padding is not None or self.cache is not None:
            return None
        return functional.pad((self.position_ids.diff() != 1).cumsum(-1, dtype=torch.int32), (1, 0))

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
