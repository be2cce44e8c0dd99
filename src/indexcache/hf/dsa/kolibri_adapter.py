"""The adapter for Kolibri 1.1, whose indexed layers select and attend with keys rounded to NVFP4.

Some layers first choose a pool of groups of tokens for each query. They and the layers after them then score only the
tokens of that pool. A Shared layer makes no pool, so the last one that was made stays in use.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from indexcache import ops
from indexcache.attention.call import KeyValues
from indexcache.attention.chunks import Tokens, by_chunks, only_selected
from indexcache.attention.indexing import IndexerQuery, consecutive
from indexcache.attention.own_keys import OwnKeysIndexing
from indexcache.attention.plan import LayerPlan
from indexcache.attention.positions import Positions
from indexcache.attention.rope import Rope
from indexcache.attention.sharing import PASS
from indexcache.hf.dsa.base_adapter import Forward, current_pass, layer_indices, start_attention, stock_code
from indexcache.hf.dsa.grouped_adapter import GroupedAdapter
from indexcache.hf.masks import window_slots
from indexcache.protocols import AttentionModule, Cache, GroupedModule, IndexerModule

_TEMPORARIES = 8  # that rounding to NVFP4 makes


class KolibriAdapter(GroupedAdapter):
    def forwards(self, attention: AttentionModule) -> dict[object, Forward]:
        return {attention: self.attend, attention.indexer: self.index}

    def attend(
        self,
        attention: GroupedModule,
        plan: LayerPlan,
        *,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor,
        cache: Cache | None = None,
        shared_kv_states: Any = None,
        index_pool: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, None, Tensor | None]:
        current = start_attention(attention, kwargs)
        tokens = Tokens(hidden_states, Rope(*position_embeddings) if attention.is_sliding else None)
        # All the queries are made ahead of attention, since the layer also selects with them.
        width = hidden_states.shape[-1]
        tokens.query = by_chunks(hidden_states, width, lambda span: self.query(attention, plan, tokens[span]).heads)
        if attention.is_kv_shared_layer:
            keys, values = (x.to(hidden_states.device) for x in shared_kv_states[str(attention.kv_source_layer)])
        else:
            keys, values = self.all_keys_and_values(attention, plan, tokens, cache, kwargs)
        if attention.store_full_length_kv:
            shared_kv_states[str(attention.layer_idx)] = keys, values

        def run_indexer() -> Tensor:
            nonlocal index_pool
            assert tokens.query is not None
            arguments = tokens.query.transpose(1, 2), keys, attention_mask, index_pool
            slots, index_pool = attention.indexer(*arguments, **{PASS: current})
            return slots

        rows = [keys.transpose(1, 2), values.transpose(1, 2)]
        if attention.is_sliding:
            indices = window_slots(attention_mask)
        else:
            slots = layer_indices(plan, current, hidden_states, cache, kwargs, run_indexer)
            indices, *rows = only_selected(slots, *rows)
            rows = [_rounded_straight_through(x, stock_code(attention).nvfp4_fake_quantize) for x in rows]
        kv = KeyValues(rows[0], attention.scaling, values=rows[1])
        return self.output(attention, plan, current.hook, tokens, kv, indices), None, index_pool

    @torch.no_grad()
    def index(
        self,
        indexer: IndexerModule,
        plan: LayerPlan,
        *,
        query_states: Tensor,
        key_states: Tensor,
        attention_mask: Tensor,
        index_pool: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """The slots [B,T,k], and the pool as each query's groups [B,T,n]. A short context has no pool."""
        current, to_nvfp4 = current_pass(kwargs), stock_code(indexer).nvfp4_fake_quantize
        positions = current.positions(attention_mask, query_states.shape[2])
        keys = positions.in_order(key_states[:, 0])

        def queries(span: slice) -> IndexerQuery:
            q = to_nvfp4(query_states[:, : indexer.num_heads, span]).transpose(1, 2)
            return IndexerQuery(q, q.new_ones((), dtype=torch.float32).expand(q.shape[:-1]))

        if indexer.is_pool_source:
            is_short = keys.shape[1] <= indexer.pool_size
            index_pool = None if is_short else _choose_pool(indexer, plan, positions, keys, queries)
            current.store_pool(plan, index_pool)
        elif index_pool is None and PASS in kwargs:
            index_pool = current.lookup_pool(plan)

        def candidates(span: slice) -> Tensor:
            assert index_pool is not None
            members = torch.arange(indexer.compression, dtype=torch.int32, device=keys.device)
            tokens = (index_pool[:, span, :, None].to(keys.device) * indexer.compression + members).flatten(2)
            return tokens.where((tokens >= 0) & (tokens < positions.ends[:, span, None]), -1)

        if index_pool is not None and positions.length * indexer.pool_size < keys.shape[1]:
            rounded = _rounded_at(keys, candidates(slice(0, positions.length)), to_nvfp4)
        else:
            rounded = by_chunks(keys, _TEMPORARIES * keys.shape[-1], lambda span: to_nvfp4(keys[:, span]))
        indexing = OwnKeysIndexing(
            plan=plan,
            positions=positions,
            keys=rounded,
            queries=queries,
            heads=indexer.num_heads,
            top_k=self.top_k(indexer, plan) + indexer.num_sink_tokens + indexer.num_local_tokens,
            sink_tokens=indexer.num_sink_tokens,
            local_tokens=indexer.num_local_tokens,
            candidates=None if index_pool is None else candidates,
            candidates_width=0 if index_pool is None else indexer.pool_size,
        )
        return indexing.slots(current.hook.select(indexing)), index_pool


def _choose_pool(
    indexer: IndexerModule,
    plan: LayerPlan,
    positions: Positions,
    keys: Tensor,
    queries: Callable[[slice], IndexerQuery],
) -> Tensor:
    size, count, options = indexer.compression, indexer.pool_size // indexer.compression, plan.options
    means = keys[:, : keys.shape[1] // size * size].float().unflatten(1, (-1, size)).mean(2)
    summaries = stock_code(indexer).nvfp4_fake_quantize(means)

    def choose(span: slice) -> Tensor:
        query, complete = queries(span), positions.ends[:, span] // size
        best = ops.select(
            query.q, summaries, query.weights, count, ends=complete, int8=options.int8, backend=options.backend
        )
        # The unfinished group scores 0, which beats no other, so it is in the pool only while there is room for all.
        return best.where(complete[..., None] >= count, consecutive(torch.zeros_like(complete), complete + 1, count))

    return by_chunks(positions.ends, max(count, indexer.num_heads * keys.shape[-1]), choose)


def _rounded_at(keys: Tensor, candidates: Tensor, to_nvfp4: Callable[[Tensor], Tensor]) -> Tensor:
    """`keys` [B,S,D] with only the candidates' rows filled in, which spares a decode step its long context."""
    rows = torch.arange(len(keys), device=keys.device)[:, None], candidates.flatten(1).clamp_min(0)
    rounded = torch.empty_like(keys)
    rounded[rows] = to_nvfp4(keys[rows])
    return rounded


def _rounded_straight_through(rows: Tensor, to_nvfp4: Callable[[Tensor], Tensor]) -> Tensor:
    """Rounded values, with the gradient of the unrounded ones."""

    def rounded(span: slice) -> Tensor:
        part = rows[:, span]
        return part + (to_nvfp4(part) - part).detach()

    return by_chunks(rows, _TEMPORARIES * rows[0, 0].numel(), rounded)
