"""The adapter for Qwen's indexer, whose keys are means of a few tokens, and whose heads all weigh the same."""

from typing import Any

import torch
from torch import Tensor

from indexcache.attention.indexing import IndexerQuery, Indexing, spread_outliers
from indexcache.attention.plan import LayerPlan, Options
from indexcache.attention.rope import Rope, rotate_first
from indexcache.hf import index_cache
from indexcache.hf.dsa.base_adapter import current_pass, stock_code
from indexcache.hf.dsa.grouped_adapter import GroupedAdapter
from indexcache.protocols import Cache, IndexerModule


class Qwen4Adapter(GroupedAdapter):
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
    ) -> Tensor:
        current, options, rope = current_pass(kwargs), plan.options, Rope(*position_embeddings)
        heads, head_dim, tokens_per_key = indexer.index_n_heads, indexer.index_head_dim, indexer.compress_ratio
        positions = current.positions(attention_mask, hidden_states.shape[1])
        index_cache.check(cache, plan, positions, tokens_per_key)
        with torch.set_grad_enabled(current.hook.trains_indexers):
            projected = indexer.index_qk_proj(hidden_states.detach())
            token_queries, token_keys = projected.split([heads * head_dim, head_dim], -1)
            keys = _all_keys(indexer, token_keys, rope, attention_mask, cache, options)

        def queries(span: slice) -> IndexerQuery:
            q = indexer.q_layernorm(token_queries[:, span].unflatten(-1, (heads, head_dim)))
            weights = q.new_full((), head_dim**-0.5, dtype=torch.float32).expand(q.shape[:-1])
            return IndexerQuery(
                spread_outliers(rotate_first(q, rope.part(span), options.backend), options.int8), weights
            )

        indexing = Indexing(
            plan=plan,
            positions=positions,
            keys=keys,
            queries=queries,
            heads=heads,
            top_k=self.top_k(indexer, plan) // tokens_per_key,
            tokens_per_key=tokens_per_key,
        )
        return indexing.slots(current.hook.select(indexing), with_tail=True)


def _all_keys(
    indexer: IndexerModule, token_keys: Tensor, rope: Rope, counts: Tensor, cache: Cache | None, options: Options
) -> Tensor:
    """Caches the keys that the new tokens complete, and returns all [B,S,D]."""
    layer, size, (batch, length, head_dim) = indexer.layer_idx, indexer.compress_ratio, token_keys.shape
    # A key is rotated as its first token is, so the angles wait in the cache with the tokens of an unfinished one.
    states = torch.cat([token_keys, *(angles.expand(batch, -1, -1) for angles in rope)], -1)
    groups, tail = stock_code(indexer).prepare_compression_groups(states, counts, size, index_cache.tail(cache, layer))
    means = groups[..., :head_dim].float().mean(2).to(token_keys.dtype)
    first_rope = Rope(*groups[:, :, 0, head_dim:].chunk(2, -1))
    rotated = rotate_first(indexer.k_layernorm(means)[:, :, None], first_rope, options.backend)[:, :, 0]
    keys = spread_outliers(rotated, options.int8)
    return index_cache.append(
        cache, layer, keys, counts, length, int8=options.int8, tokens_per_key=size, tail=tail, groups=groups
    )
