"""The adapter for MiniMax-M3, in which each group of heads selects its own blocks of tokens."""

from typing import Any

import torch
from torch import Tensor

from indexcache.attention.block_selection import BlockIndexing
from indexcache.attention.indexing import IndexerQuery, spread_outliers
from indexcache.attention.plan import LayerPlan
from indexcache.hf import index_cache
from indexcache.hf.dsa.base_adapter import current_pass, stock_code
from indexcache.hf.dsa.grouped_adapter import GroupedAdapter
from indexcache.protocols import Cache, IndexerModule


class MiniMaxAdapter(GroupedAdapter):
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
    ) -> tuple[Tensor, Tensor]:
        """The blocks [B,H,T,k], and their tokens' slots [B,H,T,k*block_size]."""
        current, int8, head_dim = current_pass(kwargs), plan.options.int8, indexer.head_dim
        hidden, length = hidden_states.detach(), hidden_states.shape[1]
        positions = current.positions(attention_mask, length)
        index_cache.check(cache, plan, positions, tokens_per_key=1)

        def rotated(x: Tensor, span: slice) -> Tensor:
            """By stock's function, which also rotates keys. Angles cut to a narrow head have halves that differ."""
            cos, sin = (angles[:, span, :head_dim] for angles in position_embeddings)
            return stock_code(indexer).apply_rotary_pos_emb(x, x[:, :, :0], cos, sin, unsqueeze_dim=2)[0]

        with torch.set_grad_enabled(current.hook.trains_indexers):
            new_keys = rotated(indexer.k_norm(indexer.k_proj(hidden))[:, :, None], slice(0, length))[:, :, 0]
            # Padding has keys too, so the cache is told that every slot counts.
            every_slot = torch.arange(attention_mask.shape[1], device=hidden.device) + attention_mask[:, :1]
            new_keys = spread_outliers(new_keys, int8)
            keys = index_cache.append(cache, indexer.layer_idx, new_keys, every_slot, length, int8=int8)

        def queries(span: slice) -> IndexerQuery:
            q = indexer.q_norm(indexer.q_proj(hidden[:, span]).unflatten(-1, (-1, head_dim)))
            weights = q.new_full((), head_dim**-0.5, dtype=torch.float32).expand(q.shape[:-1])
            return IndexerQuery(spread_outliers(rotated(q, span), int8), weights)

        indexing = BlockIndexing(
            plan=plan,
            positions=positions,
            keys=keys,
            queries=queries,
            heads=indexer.num_heads,
            top_k=self.top_k(indexer, plan) // indexer.block_size,
            block_size=indexer.block_size,
            local_blocks=indexer.local_blocks,
        )
        selected = current.hook.select(indexing)
        return indexing.blocks(selected).transpose(1, 2), indexing.slots(selected).transpose(1, 2)

    def slots_in(self, indexer_output: Any) -> Tensor:
        return indexer_output[1].transpose(1, 2)
