"""The adapter for multi-head latent attention with a DSA indexer."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from indexcache.attention import layer
from indexcache.attention.call import KeyValues
from indexcache.attention.chunks import Tokens, only_selected
from indexcache.attention.indexing import IndexerQuery, Indexing, spread_outliers
from indexcache.attention.latent import Absorbed, rotate_latent
from indexcache.attention.plan import LayerPlan
from indexcache.attention.rope import Rope, rotate_part
from indexcache.families.latent import LatentFamily
from indexcache.hf import index_cache, kv_cache
from indexcache.hf.absorb import ProjectionMatrix
from indexcache.hf.layers.base import PASS, Adapter, Forward, current_pass, layer_indices, start_attention, stock_code
from indexcache.hf.linear import in_dtype_of
from indexcache.hf.masks import window_slots
from indexcache.protocols import AttentionModule, Cache, IndexerModule, LatentModule


class _Rows(NamedTuple):
    latent: Tensor  # [B,1,S,*]
    rope: Tensor
    new_latents: Tensor  # [B,1,T,*]


class LatentAdapter(Adapter):
    family: LatentFamily

    def forwards(self, attention: AttentionModule) -> list[tuple[object, Forward]]:
        if not self.family.uses_indexer(attention) and attention.sliding_window is None:
            return []  # a dense layer
        attend = functools.partial(self.attend, kv_b_matrix=ProjectionMatrix(attention.layer_idx))
        if attention.indexer is None:
            return [(attention, attend)]
        return [(attention, attend), (attention.indexer, self.index)]

    def attend(
        self,
        attention: LatentModule,
        plan: LayerPlan,
        *,
        kv_b_matrix: ProjectionMatrix,
        hidden_states: Tensor,
        attention_mask: Tensor,
        position_embeddings: tuple[Tensor, Tensor] | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor | None, ...]:
        current = start_attention(attention, kwargs)
        q_resid = self.family.query_residual(attention, hidden_states)
        tokens = Tokens(hidden_states, position_embeddings and Rope(*position_embeddings), q_resid, position_ids)

        def run_indexer() -> Tensor:
            return attention.indexer(
                hidden_states=hidden_states,
                q_resid=q_resid,
                position_embeddings=position_embeddings,
                position_ids=position_ids,
                attention_mask=attention_mask,
                cache=cache,
                **{PASS: current},
            )

        if plan.source is None:
            slots = window_slots(attention_mask)
        else:
            slots = layer_indices(plan, current, hidden_states, cache, kwargs, run_indexer)

        latent, rope, new_latents = self._all_rows(attention, tokens, cache, kwargs)
        indices, rows = slots, kv_cache.joined_rows(latent)
        if rows is None:
            indices, *parts = only_selected(slots, latent[:, 0], rope[:, 0])
            rows = torch.cat(parts, -1)

        matrix = kv_b_matrix.get(attention.kv_b_proj, new_latents, has_cache=cache is not None)
        absorbed = Absorbed.from_matrix(matrix, attention.qk_nope_head_dim, attention.v_head_dim, plan.options.backend)

        output = layer.attend(
            plan,
            current.hook,
            tokens,
            KeyValues(rows, attention.scaling, v_dim=latent.shape[-1], sink=getattr(attention, "sinks", None)),
            query=lambda chunk: layer.Query(*self.family.query(attention, chunk)),
            indices=lambda span: indices[:, span],
            project=lambda heads, chunk: attention.o_proj(heads.flatten(2)),
            query_width=len(absorbed.to_latent) * rows.shape[-1],
            absorbed=absorbed,
        )
        return (output, None, slots) if self.family.returns_indices else (output, None)

    def index(
        self,
        indexer: IndexerModule,
        plan: LayerPlan,
        *,
        hidden_states: Tensor,
        attention_mask: Tensor,
        q_resid: Tensor | None = None,
        position_embeddings: tuple[Tensor, Tensor] | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> Tensor:
        current, int8 = current_pass(kwargs), plan.options.int8
        tokens = Tokens(
            hidden=hidden_states.detach(),
            rope=Rope(*position_embeddings) if position_embeddings and self.family.index_uses_rope(indexer) else None,
            q_resid=None if q_resid is None else q_resid.detach(),
            position_ids=position_ids,
        )
        positions = current.positions(attention_mask, hidden_states.shape[1])
        tokens_per_key = indexer.config.index_group_size
        index_cache.check(cache, plan, positions, tokens_per_key)
        with torch.set_grad_enabled(current.hook.trains_indexers):
            keys = self.all_index_keys(indexer, tokens, attention_mask, cache, int8)

        def queries(span: slice) -> IndexerQuery:
            chunk = tokens[span]
            q = self._rotate_index(indexer, self.family.index_query(indexer, chunk), chunk)
            weights = indexer.weights_proj(in_dtype_of(indexer.weights_proj, chunk.hidden)).float()
            return IndexerQuery(spread_outliers(q, int8), weights * (indexer.n_heads**-0.5 * indexer.softmax_scale))

        indexing = Indexing(
            plan=plan,
            positions=positions,
            keys=keys,
            queries=queries,
            heads=indexer.n_heads,
            top_k=self.top_k(indexer, plan) // tokens_per_key,
            tokens_per_key=tokens_per_key,
        )
        return indexing.slots(current.hook.select(indexing), with_tail=self.selects_tail(indexer))

    def all_index_keys(
        self, indexer: IndexerModule, tokens: Tokens, counts: Tensor, cache: Cache | None, int8: bool
    ) -> Tensor:
        """Caches the new tokens' keys, and returns all [B,S,D] in the order of their positions."""
        projected = indexer.wk(tokens.hidden)
        keys = indexer.k_norm(in_dtype_of(indexer.k_norm, projected)).to(projected.dtype)
        keys = self._rotate_index(indexer, keys[:, :, None], tokens)[:, :, 0]
        keys = stock_code(indexer).prepare_indexer_keys(spread_outliers(keys, int8), counts)
        return index_cache.append(cache, indexer.layer_idx, keys, counts, tokens.hidden.shape[1])

    def selects_tail(self, indexer: IndexerModule) -> bool:
        """Whether a query also attends to the latest tokens, which no key stands for yet."""
        return False

    def _rotate_index(self, indexer: IndexerModule, x: Tensor, tokens: Tokens) -> Tensor:
        if tokens.rope is None:
            return x
        layout = {"interleaved": self.family.index_rope_interleaved, "last": self.family.index_rope_last}
        return rotate_part(x, tokens.rope, indexer.qk_rope_head_dim, **layout)

    def _all_rows(self, attention: LatentModule, tokens: Tokens, cache: Cache | None, kwargs: dict[str, Any]) -> _Rows:
        """Caches the new tokens' rows, and returns every token's."""
        shared_name = self.family.shared_kv_name(attention)
        if shared_name is not None and attention.is_kv_shared_layer:
            latent, rope = (part.to(tokens.hidden.device) for part in kwargs["shared_kv_states"][shared_name])
            if cache is not None:
                kv_cache.mirror_length(cache, attention.layer_idx, latent)
            return _Rows(latent, rope, new_latents=latent[:, :, -tokens.hidden.shape[1] :])

        projected = attention.kv_a_proj_with_mqa(tokens.hidden)
        parts = projected.split([attention.kv_lora_rank, attention.qk_rope_head_dim], -1)
        latent, rope = self.family.row(attention, *parts)
        rows = latent[:, None], rotate_latent(rope[:, :, None], tokens.rope).transpose(1, 2)
        if cache is not None:
            rows = kv_cache.append_latent(cache, attention.layer_idx, *rows, kwargs)
        if shared_name is not None and attention.store_full_length_kv:
            kwargs["shared_kv_states"][shared_name] = rows
        return _Rows(*rows, new_latents=latent[:, None])
