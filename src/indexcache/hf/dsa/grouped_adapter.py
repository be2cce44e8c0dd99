"""What the adapters for grouped-query attention have in common. They read transformers' caches where they lie."""

import abc
from typing import Any

from torch import Tensor

from indexcache.attention import layer
from indexcache.attention.call import KeyValues
from indexcache.attention.chunks import Tokens, by_chunks, tokens_in
from indexcache.attention.hooks import Hook
from indexcache.attention.plan import LayerPlan
from indexcache.attention.rope import rotate_first
from indexcache.attention.sharing import PASS, ForwardPass
from indexcache.families.grouped_family import GroupedFamily, split_heads
from indexcache.hf import kv_cache
from indexcache.hf.dsa.base_adapter import Adapter, Forward, layer_indices, start_attention
from indexcache.protocols import AttentionModule, Cache, GroupedModule, IndexerModule


class GroupedAdapter(Adapter):
    family: GroupedFamily

    def tokens(
        self,
        attention: GroupedModule,
        current: ForwardPass,
        hidden: Tensor,
        position_embeddings: tuple[Tensor, Tensor] | None,
    ) -> Tokens:
        if position_embeddings is None or not self.family.uses_rope(attention):
            return Tokens(hidden)
        return Tokens(hidden, current.halves_rope(*position_embeddings))

    def query(self, attention: GroupedModule, tokens: Tokens) -> layer.Query:
        if tokens.query is not None:
            return layer.Query(tokens.query)
        heads, gate = self.family.query(attention, tokens.hidden)
        return layer.Query(rotate_first(heads, tokens.rope), gate)

    def with_queries(self, attention: GroupedModule, tokens: Tokens) -> Tokens:
        """Makes all the queries ahead of attention, for a layer that also selects with them."""
        hidden = tokens.hidden
        heads = by_chunks(hidden, hidden.shape[-1], lambda span: self.query(attention, tokens[span]).heads)
        return Tokens(hidden, tokens.rope, query=heads)

    def new_keys(self, attention: GroupedModule, tokens: Tokens) -> Tensor:
        """[B,T,G,D]."""

        def keys(span: slice) -> Tensor:
            chunk = tokens[span]
            return rotate_first(self.family.key(attention, chunk.hidden), chunk.rope)

        return by_chunks(tokens.hidden, tokens.hidden.shape[-1], keys)

    def all_keys_and_values(
        self, attention: GroupedModule, tokens: Tokens, new_keys: Tensor, cache: Cache | None, kwargs: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        """Caches the new tokens' keys and values, and returns every token's, as [B,G,S,D]."""
        new_values = split_heads(attention, attention.v_proj(tokens.hidden))
        keys, values = new_keys.transpose(1, 2), new_values.transpose(1, 2)
        if cache is None:  # a group's rows are gathered faster when they are neighbours
            return keys.contiguous(), values.contiguous()
        return kv_cache.append(cache, attention.layer_idx, keys, values, kwargs)

    def output(
        self,
        attention: GroupedModule,
        plan: LayerPlan,
        hook: Hook,
        tokens: Tokens,
        *,
        keys: Tensor,
        values: Tensor,
        indices: Tensor,
    ) -> Tensor:
        """`keys` and `values` are [B,S,G,D]."""
        return layer.attend(
            plan,
            hook,
            tokens,
            KeyValues(keys, attention.scaling, values=values),
            query=lambda chunk: self.query(attention, chunk),
            indices=lambda span: tokens_in(indices, span),
            project=lambda heads, chunk: attention.o_proj(heads.flatten(2)),
            query_width=attention.num_key_value_groups * keys.shape[2] * keys.shape[3],
            training=attention.training,
        )


class IndexedGroupedAdapter(GroupedAdapter):
    """For layers whose indexer has weights of its own, and reads only the layer's input."""

    def forwards(self, attention: AttentionModule) -> list[tuple[object, Forward]]:
        if attention.indexer is None:
            return []
        attend: Forward = self.attend
        index: Forward = self.index
        return [(attention, attend), (attention.indexer, index)]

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
    ) -> tuple[Tensor, None]:
        current = start_attention(attention, kwargs)

        def run_indexer() -> Tensor:
            arguments = hidden_states, position_embeddings, attention_mask, cache
            return self.slots_in(attention.indexer(*arguments, **{PASS: current}))

        indices = layer_indices(plan, current, hidden_states, cache, kwargs, run_indexer)
        tokens = self.tokens(attention, current, hidden_states, position_embeddings)
        keys, values = self.all_keys_and_values(attention, tokens, self.new_keys(attention, tokens), cache, kwargs)
        output = self.output(
            attention,
            plan,
            current.hook,
            tokens,
            keys=keys.transpose(1, 2),
            values=values.transpose(1, 2),
            indices=indices,
        )
        return output, None

    @abc.abstractmethod
    def index(
        self,
        indexer: IndexerModule,
        plan: LayerPlan,
        *,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> Any:
        """Returns what the stock indexer does."""

    def slots_in(self, indexer_output: Any) -> Tensor:
        return indexer_output
