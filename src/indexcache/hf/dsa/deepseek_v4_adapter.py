"""The adapter for DeepSeek-V4: every layer attends to a sliding window, and most also to compressed keys.

A ratio-4 layer takes the compressed keys that its indexer selects, and a ratio-128 layer all that are complete.
Both kinds of key go into one table and one row of indices, so that a single softmax with sinks covers them.
"""

from typing import Any

import torch
from torch import Tensor

from indexcache.attention import layer
from indexcache.attention.call import KeyValues
from indexcache.attention.chunks import Tokens, only_selected
from indexcache.attention.indexing import IndexerQuery, Indexing, consecutive, spread_outliers
from indexcache.attention.plan import LayerPlan
from indexcache.attention.rope import Rope, rotate_last_pairs
from indexcache.attention.sharing import PASS
from indexcache.hf import index_cache
from indexcache.hf.dsa.base_adapter import Adapter, Forward, current_pass, layer_indices, start_attention, stock_code
from indexcache.hf.masks import MaskInputs, window_slots
from indexcache.protocols import AttentionModule, Cache, IndexerModule


class DeepseekV4Adapter(Adapter):
    def forwards(self, attention: AttentionModule) -> dict[object, Forward]:
        indexer = self.family.indexer(attention)
        return {attention: self.attend, attention.compressor: self.compress, indexer: self.index}

    def masks(self, inputs: MaskInputs, layers: range) -> Any:
        inputs.check_cache(layers)
        layer_types = inputs.config.layer_types
        masks = dict.fromkeys(layer_types) | {"sliding_attention": inputs.window(layers[0])}
        if any(layer_type != "sliding_attention" for layer_type in layer_types):
            compressing = (layer for layer in layers if layer_types[layer] != "sliding_attention")
            masks["compression"] = inputs.counts(next(compressing, layers[0]))
        return masks

    def attend(
        self,
        attention: AttentionModule,
        plan: LayerPlan,
        *,
        hidden_states: Tensor,
        position_embeddings: dict[str, tuple[Tensor, Tensor]],
        position_ids: Tensor,
        attention_mask: dict[str, Tensor],
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, None]:
        current = start_attention(attention, kwargs)
        rope = Rope(*position_embeddings[attention.rope_layer_type])
        q_resid = attention.q_a_norm(attention.q_a_proj(hidden_states))

        new_rows = attention.kv_norm(attention.kv_proj(hidden_states))
        recent = rotate_last_pairs(new_rows[:, :, None], rope).transpose(1, 2)
        if cache is not None:
            recent = cache.update(recent, recent, attention.layer_idx, kwargs=kwargs)[0]
        rows, window_rows = recent[:, 0], recent.shape[2]
        window = window_slots(attention_mask["sliding_attention"])

        selected = complete = None
        if attention.compressor is not None:
            counts = attention_mask["compression"]
            compressed, selected = attention.compressor(hidden_states, q_resid, position_ids, counts, cache, **kwargs)
            if selected is None:
                complete = current.positions(counts, hidden_states.shape[1]).ends // attention.compressor.compress_rate
            else:
                selected, compressed = only_selected(selected, compressed)
            rows = torch.cat([rows, compressed], 1)

        def indices(span: slice) -> Tensor:
            if selected is not None:
                distant = (selected[:, span] + window_rows).where(selected[:, span] >= 0, -1)
            elif complete is not None:
                ends = complete[:, span] + window_rows
                distant = consecutive(torch.full_like(ends, window_rows), ends, rows.shape[1] - window_rows)
            else:
                return window[:, span]
            return torch.cat([window[:, span], distant], -1)

        def query(chunk: Tokens) -> layer.Query:
            assert chunk.rope is not None
            heads = attention.q_b_norm(attention.q_b_proj(chunk.q_resid).unflatten(-1, (-1, attention.head_dim)))
            return layer.Query(rotate_last_pairs(heads, chunk.rope))

        def project(heads: Tensor, chunk: Tokens) -> Tensor:
            assert chunk.rope is not None
            unrotated = rotate_last_pairs(heads, chunk.rope.inverse())  # the values are the rotated keys
            grouped = unrotated.reshape(*heads.shape[:2], attention.config.o_groups, -1)
            return attention.o_b_proj(attention.o_a_proj(grouped).flatten(2))

        output = layer.attend(
            plan,
            current.hook,
            Tokens(hidden_states, rope, q_resid),
            KeyValues(rows, attention.scaling, sink=attention.sinks, window=window.shape[-1], window_rows=window_rows),
            query=query,
            indices=indices,
            project=project,
            query_width=attention.num_heads * attention.head_dim,
            training=attention.training,
        )
        return output, None

    def compress(
        self,
        compressor: IndexerModule,
        plan: LayerPlan,
        *,
        hidden_states: Tensor,
        q_residual: Tensor,
        position_ids: Tensor,
        attention_mask: Tensor,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """The compressed rows [B,S,D], and the indices [B,T,k] among them if the layer selects."""
        current = current_pass(kwargs)

        def run_indexer() -> Tensor:
            return compressor.indexer(hidden_states, q_residual, position_ids, attention_mask, cache, **{PASS: current})

        selected = None
        if plan.source is not None:
            selected = layer_indices(plan, current, hidden_states, cache, kwargs, run_indexer)
        overlap = compressor.overlap_groups
        rows = _all_compressed(compressor, hidden_states, attention_mask, cache, stream="compressor", overlap=overlap)
        return rows, selected

    def index(
        self,
        indexer: IndexerModule,
        plan: LayerPlan,
        *,
        hidden_states: Tensor,
        q_residual: Tensor,
        position_ids: Tensor,
        attention_mask: Tensor,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> Tensor:
        current, int8, scorer = current_pass(kwargs), plan.options.int8, indexer.scorer
        hidden, q_resid = hidden_states.detach(), q_residual.detach()
        positions = current.positions(attention_mask, hidden.shape[1])
        index_cache.check(cache, plan, positions, indexer.compress_rate)
        with torch.set_grad_enabled(current.hook.trains_indexers):
            keys = _all_compressed(indexer, hidden, attention_mask, cache, stream="indexer", overlap=1, int8=int8)
        rope = Rope(*indexer.rotary_emb(hidden, position_ids=position_ids, layer_type="compress"))

        def queries(span: slice) -> IndexerQuery:
            q = indexer.q_b_proj(q_resid[:, span]).unflatten(-1, (indexer.num_heads, -1))
            weights = scorer.weights_proj(hidden[:, span]).float() * (scorer.weights_scaling * scorer.softmax_scale)
            return IndexerQuery(spread_outliers(rotate_last_pairs(q, rope.part(span)), int8), weights)

        indexing = Indexing(
            plan=plan,
            positions=positions,
            keys=keys,
            queries=queries,
            heads=indexer.num_heads,
            top_k=self.top_k(indexer, plan),
            tokens_per_key=indexer.compress_rate,
        )
        return current.hook.select(indexing)


def _all_compressed(
    module: IndexerModule,
    hidden: Tensor,
    counts: Tensor,
    cache: Cache | None,
    *,
    stream: str,
    overlap: int,
    int8: bool = False,
) -> Tensor:
    """Compresses the new tokens with the weights of a compressor or an indexer, and returns all rows [B,S,D]."""
    earlier_tail = index_cache.tail(cache, module.layer_idx, stream)
    rows, position_ids, tail, groups = stock_code(module).compress_kv(
        module.kv_proj(hidden), module.gate_proj(hidden), module.position_bias, counts, earlier_tail, overlap
    )
    rows = module.kv_norm(rows)
    rope = Rope(*module.rotary_emb(rows, position_ids=position_ids, layer_type="compress"))
    rows = spread_outliers(rotate_last_pairs(rows[:, :, None], rope)[:, :, 0], int8)
    pooling = {"tokens_per_key": module.compress_rate, "stream": stream, "tail": tail, "groups": groups}
    return index_cache.append(cache, module.layer_idx, rows, counts, hidden.shape[1], int8=int8, **pooling)
