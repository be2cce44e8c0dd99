"""What the adapters for grouped-query attention have in common. They read transformers' caches where they lie."""

from typing import Any

from torch import Tensor

from indexcache.attention import layer
from indexcache.attention.call import KeyValues
from indexcache.attention.chunks import Tokens, by_chunks, tokens_in
from indexcache.attention.hooks import Hook
from indexcache.attention.plan import LayerPlan
from indexcache.attention.rope import Rope, rotate_first
from indexcache.attention.sharing import PASS
from indexcache.families.grouped_family import GroupedFamily, split_heads
from indexcache.hf import kv_cache
from indexcache.hf.dsa.base_adapter import Adapter, Forward, layer_indices, start_attention
from indexcache.protocols import AttentionModule, Cache, GroupedModule


class GroupedAdapter(Adapter):
    family: GroupedFamily
    index: Forward  # each subclass's method, which returns what the stock indexer does

    def forwards(self, attention: AttentionModule) -> dict[object, Forward]:
        return {} if attention.indexer is None else {attention: self.attend, attention.indexer: self.index}

    def attend(
        self,
        attention: GroupedModule,
        plan: LayerPlan,
        *,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor | None, ...]:
        """For a layer whose indexer has weights of its own, and reads only the layer's input."""
        current = start_attention(attention, kwargs)

        def run_indexer() -> Tensor:
            arguments = hidden_states, position_embeddings, attention_mask, cache
            return self.slots_in(attention.indexer(*arguments, **{PASS: current}))

        indices = layer_indices(plan, current, hidden_states, cache, kwargs, run_indexer)
        tokens = Tokens(hidden_states, Rope(*position_embeddings))
        keys, values = self.all_keys_and_values(attention, plan, tokens, cache, kwargs)
        kv = KeyValues(keys.transpose(1, 2), attention.scaling, values=values.transpose(1, 2))
        return self.output(attention, plan, current.hook, tokens, kv, indices), None

    def slots_in(self, indexer_output: Any) -> Tensor:
        return indexer_output

    def query(self, attention: GroupedModule, plan: LayerPlan, tokens: Tokens) -> layer.Query:
        if tokens.query is not None:
            return layer.Query(tokens.query)
        heads, gate = self.family.query(attention, tokens.hidden)
        return layer.Query(rotate_first(heads, tokens.rope, plan.options.backend), gate)

    def all_keys_and_values(
        self, attention: GroupedModule, plan: LayerPlan, tokens: Tokens, cache: Cache | None, kwargs: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        """Caches the new tokens' keys and values, and returns every token's, as [B,G,S,D]."""

        def new_keys(span: slice) -> Tensor:
            chunk = tokens[span]
            heads = attention.k_norm(split_heads(attention, attention.k_proj(chunk.hidden)))
            return rotate_first(heads, chunk.rope, plan.options.backend)

        keys = by_chunks(tokens.hidden, tokens.hidden.shape[-1], new_keys).transpose(1, 2)
        values = split_heads(attention, attention.v_proj(tokens.hidden)).transpose(1, 2)
        if cache is None:  # a group's rows are gathered faster when they are neighbours
            return keys.contiguous(), values.contiguous()
        return kv_cache.append(cache, attention.layer_idx, keys, values, kwargs)

    def output(
        self, attention: GroupedModule, plan: LayerPlan, hook: Hook, tokens: Tokens, kv: KeyValues, indices: Tensor
    ) -> Tensor:
        """The keys and values of `kv` are [B,S,G,D]."""
        assert isinstance(kv.keys, Tensor)
        return layer.attend(
            plan,
            hook,
            tokens,
            kv,
            query=lambda chunk: self.query(attention, plan, chunk),
            indices=lambda span: tokens_in(indices, span),
            project=lambda heads, chunk: attention.o_proj(heads.flatten(2)),
            query_width=attention.num_key_value_groups * kv.keys.shape[2] * kv.keys.shape[3],
            training=attention.training,
        )
