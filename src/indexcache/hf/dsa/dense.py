"""The adapter for dense models. A Full layer scores the keys in its own cache with its own queries:

    score[t,s] = sum_h relu(q[t,h] . (k[s] - the mean of the keys that t sees) - a margin)

Sliding layers, and their masks, stay as they are.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from indexcache.attention.plan import LayerPlan
from indexcache.attention.positions import Positions
from indexcache.hf import key_sums
from indexcache.hf.dsa.base_adapter import Forward, layer_indices, start_attention
from indexcache.hf.dsa.dense_selection import OwnKeys, select
from indexcache.hf.dsa.grouped_adapter import GroupedAdapter
from indexcache.hf.masks import MaskInputs
from indexcache.hf.packing import Packing
from indexcache.protocols import AttentionModule, Cache, Config, GroupedModule

_BIDIRECTIONAL = "this model attends in both directions, and sparse attention is causal"


class DenseAdapter(GroupedAdapter):
    def forwards(self, attention: AttentionModule) -> list[tuple[object, Forward]]:
        return [(attention, self.attend)] if self.family.uses_indexer(attention) else []

    def check_arguments(self, config: Config, kwargs: Mapping[str, Any]) -> None:
        if kwargs.get("is_causal", getattr(config, "is_causal", None)) is False:
            raise ValueError(_BIDIRECTIONAL)

    def makes_masks_for(self, model: object) -> bool:
        """One with a function of its own lets some tokens see later ones, which `_masks` then refuses."""
        return not hasattr(type(model), "create_masks_for_generate")

    def masks(self, inputs: MaskInputs, layers: range) -> Any:
        inputs = _packed_by_position(inputs)
        layer_types = getattr(inputs.config, "layer_types", None)
        if layer_types and "sliding_attention" in layer_types:
            return super().masks(inputs, layers)
        counts, window = self.mask(inputs, "full_attention", layers[0]), getattr(inputs.config, "sliding_window", None)
        if window and not layer_types and counts.shape[-1] - 1 > window:
            positions = Positions(counts, inputs.like.shape[1])
            if (positions.ends - positions.starts).max() > window:
                raise ValueError(f"the context is longer than the model's sliding window of {window} tokens")
        return counts

    def mask(self, inputs: MaskInputs, layer_type: str, layer: int) -> Any:
        """Counts have four axes here, since transformers hands on such a mask unread."""
        return (
            inputs.counts(layer)[:, None, None] if layer_type == "full_attention" else inputs.stock(layer_type, layer)
        )

    def is_prepared(self, attention_mask: object) -> bool:
        if isinstance(attention_mask, Tensor):
            return attention_mask.dtype == torch.int64 and attention_mask.shape[1:-1] == (1, 1)
        return super().is_prepared(attention_mask)

    def attend(
        self,
        attention: GroupedModule,
        plan: LayerPlan,
        *,
        hidden_states: Tensor,
        attention_mask: Tensor,
        position_embeddings: tuple[Tensor, Tensor] | None = None,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, None]:
        if not attention.is_causal:
            raise ValueError(_BIDIRECTIONAL)
        current = start_attention(attention, kwargs)
        tokens = self.tokens(attention, current, hidden_states, position_embeddings)
        if plan.is_full:
            tokens = self.with_queries(attention, tokens)
        new_keys = self.new_keys(attention, tokens)
        known_sum = key_sums.take(cache, plan.layer) if plan.is_full else None
        cached_keys, cached_values = self.all_keys_and_values(attention, tokens, new_keys, cache, kwargs)
        keys, values = cached_keys.transpose(1, 2), cached_values.transpose(1, 2)

        def run_indexer() -> Tensor:
            assert tokens.query is not None
            own = OwnKeys(
                tokens.query, new_keys, cached_keys, known_sum, attention.scaling, is_cached=cache is not None
            )
            return select(plan, current, attention_mask, own)

        indices = layer_indices(plan, current, hidden_states, cache, kwargs, run_indexer)
        return self.output(attention, plan, current.hook, tokens, keys=keys, values=values, indices=indices), None


def _packed_by_position(inputs: MaskInputs) -> MaskInputs:
    """Packing as breaks in the positions, which is how the sliding masks of transformers are told of it.

    With no mask and no cache, transformers takes any break for a new sample, even a jump ahead.
    """
    packing, padding, position_ids = inputs.packing, inputs.padding, inputs.position_ids
    if packing is None and position_ids is not None and padding is None and inputs.cache is None:
        sequences = functional.pad((position_ids.diff() != 1).cumsum(-1), (1, 0)).expand(len(inputs.like), -1)
        packing = Packing(sequences, int(sequences.max()))
    if packing is None:
        return inputs
    if padding is not None and not padding.all():
        raise ValueError("packed sequences cannot be padded too; make the padding a sequence of its own")
    position_ids = torch.arange(inputs.like.shape[1], device=inputs.like.device) + packing.sequences
    return MaskInputs(inputs.config, inputs.like, None, None, position_ids, packing)
