"""The adapter for dense models. A Full layer scores the keys in its own cache with its own queries:

    score[t,s] = sum_h relu(q[t,h] . (k[s] - the mean of the keys that t sees))

Sliding layers, and their masks, stay as they are.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from indexcache.attention import own_keys
from indexcache.attention.indexing import IndexerQuery
from indexcache.attention.plan import LayerPlan
from indexcache.attention.positions import Positions
from indexcache.attention.sharing import ForwardPass
from indexcache.hf import kv_cache
from indexcache.hf.layers.base import Forward, layer_indices, start_attention
from indexcache.hf.layers.grouped import GroupedAdapter
from indexcache.hf.masks import MaskInputs
from indexcache.protocols import AttentionModule, Cache, GroupedModule

# For the keys tensor of a dynamic cache: how many of each row's keys are valid, and their sum. Whatever crops, copies
# or reorders a cache makes a new tensor, whose sum is then taken afresh.
_KEY_SUMS = WeakIdKeyDictionary()


class DenseAdapter(GroupedAdapter):
    def forwards(self, attention: AttentionModule) -> list[tuple[object, Forward]]:
        return [(attention, self.attend)] if self.family.uses_indexer(attention) else []

    def masks(self, inputs: MaskInputs, layers: range) -> Any:
        if not getattr(inputs.config, "is_causal", True):
            raise ValueError("this model's config makes it bidirectional, and sparse attention is causal")
        if "sliding_attention" in (getattr(inputs.config, "layer_types", None) or ()):
            return super().masks(inputs, layers)
        counts = self.mask(inputs, "full_attention", layers[0])
        window = getattr(inputs.config, "sliding_window", None)
        if window and not hasattr(inputs.config, "layer_types") and counts.shape[-1] - 1 > window:
            raise ValueError(f"the context is longer than the model's sliding window of {window} tokens")
        return counts

    def mask(self, inputs: MaskInputs, layer_type: str, layer: int) -> Any:
        """Counts have four axes here, since transformers hands on such a mask unread."""
        if layer_type != "full_attention":
            return inputs.stock(layer_type, layer)
        sequences = inputs.packed_sequences()
        if sequences is None:
            return inputs.counts(layer)[:, None, None]
        return _packed_counts(sequences.expand(len(inputs.like), -1))[:, None, None]

    def is_prepared(self, attention_mask: object) -> bool:
        if isinstance(attention_mask, Tensor):
            return attention_mask.dim() == 4 and attention_mask.dtype == torch.int64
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
        current = start_attention(attention, kwargs)
        tokens = self.with_queries(attention, self.tokens(attention, hidden_states, position_embeddings))
        new_keys = self.new_keys(attention, tokens)
        known_sum = _take_key_sum(cache, plan.layer) if plan.is_full else None
        cached_keys, cached_values = self.all_keys_and_values(attention, tokens, new_keys, cache, kwargs)
        keys, values = cached_keys.transpose(1, 2), cached_values.transpose(1, 2)

        @torch.no_grad()
        def run_indexer() -> Tensor:
            assert tokens.query is not None
            positions = current.positions(attention_mask, hidden_states.shape[1])
            mean_keys, total = own_keys.running_means(new_keys, _past_sum(keys, positions, known_sum), positions)
            if cache is not None and not torch.compiler.is_compiling():
                _KEY_SUMS[cached_keys] = positions.counts[:, -1], total
            return _select(plan, current, positions, tokens.query, keys, mean_keys)

        indices = layer_indices(plan, current, hidden_states, cache, kwargs, run_indexer)
        return self.output(attention, plan, current.hook, tokens, keys=keys, values=values, indices=indices), None


def _select(
    plan: LayerPlan, current: ForwardPass, positions: Positions, q: Tensor, keys: Tensor, mean_keys: Tensor
) -> Tensor:
    options = plan.options
    assert options.top_k is not None

    def queries(span: slice) -> IndexerQuery:
        bias = own_keys.centring_bias(q[:, span], mean_keys[:, span])
        return IndexerQuery(q[:, span], torch.ones_like(bias), bias)

    # Padding at the ends only shifts a row's keys. They are copied only where it lies between them.
    is_shifted = positions.is_contiguous() and not positions.is_unpadded()
    indexing = own_keys.OwnKeysIndexing(
        plan=plan,
        positions=positions,
        keys=keys if is_shifted else positions.in_order(keys),
        first_slots=positions.first_slots() if is_shifted else None,
        queries=queries,
        heads=q.shape[2],
        top_k=options.top_k,
        sink_tokens=options.sink_tokens,
        local_tokens=options.local_tokens,
    )
    return indexing.slots(current.hook.select(indexing))


def _take_key_sum(cache: Cache | None, layer: int) -> tuple[Tensor, Tensor] | None:
    stored = None if cache is None else kv_cache.growable_layer(cache, layer)
    return None if stored is None or stored.keys is None else _KEY_SUMS.pop(stored.keys, None)


def _past_sum(keys: Tensor, positions: Positions, known: tuple[Tensor, Tensor] | None) -> Tensor | None:
    """Of the valid `keys` [B,S,G,D] before this call's."""
    if known is not None and torch.equal(known[0], positions.past):
        return known[1]
    if not positions.max_past:
        return None
    slots = torch.arange(keys.shape[1], device=keys.device)
    is_past = positions.valid_slots(keys.shape[1]) & (slots < positions.query_slots()[:, :1])
    return keys.where(is_past[..., None, None], 0).sum(1, dtype=own_keys.sum_dtype(keys))


def _packed_counts(sequences: Tensor) -> Tensor:
    """Counts that jump at each new sequence, from each token's sequence number [B,T]."""
    counts = torch.arange(1, sequences.shape[1] + 1, device=sequences.device) + sequences
    jumps = int(sequences.max())
    unused = torch.arange(-jumps, 1, device=sequences.device).expand(len(sequences), -1)
    return torch.cat([unused, counts], 1)
