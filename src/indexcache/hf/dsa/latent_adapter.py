"""The adapter for multi-head latent attention with a DSA indexer."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from indexcache.attention import layer
from indexcache.attention.call import KeyValues
from indexcache.attention.chunks import Tokens, only_selected, tokens_in
from indexcache.attention.indexing import IndexerQuery, Indexing, spread_outliers
from indexcache.attention.latent import Absorbed, rotate_latent
from indexcache.attention.plan import LayerPlan, Options
from indexcache.attention.positions import Positions
from indexcache.attention.rope import Rope, rotate_part, with_rope
from indexcache.attention.sharing import PASS
from indexcache.backends.row_steps import RowSteps
from indexcache.families.latent_family import LatentFamily
from indexcache.hf import index_cache, kv_cache, sharded
from indexcache.hf.absorb import ProjectionMatrix
from indexcache.hf.dsa.base_adapter import Adapter, Forward, current_pass, layer_indices, start_attention, stock_code
from indexcache.hf.fast_cpu.replacements import in_dtype_of, norm_steps
from indexcache.hf.masks import window_slots
from indexcache.ops import rows as rows_op
from indexcache.protocols import AttentionModule, Cache, IndexerModule, LatentModule


class _Rows(NamedTuple):
    latent: Tensor  # [B,1,S,*]
    rope: Tensor
    joined: Tensor | None  # both, where a cache holds them side by side
    new_latents: Tensor  # [B,1,T,*]


class LatentAdapter(Adapter):
    family: LatentFamily

    def forwards(self, attention: AttentionModule) -> dict[object, Forward]:
        if not self.family.uses_indexer(attention) and attention.sliding_window is None:
            return {}  # a dense layer
        attend = functools.partial(self.attend, kv_b_matrix=ProjectionMatrix(attention.layer_idx))
        return {attention: attend, attention.indexer: self.index}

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

        cached, rope, joined, new_latents = self._all_rows(attention, tokens, cache, kwargs, plan.options.backend)
        matrix, latent = kv_b_matrix.get(attention.kv_b_proj, cached, new_latents, has_cache=cache is not None)
        absorbed = Absorbed.from_matrix(matrix, attention.qk_nope_head_dim, attention.v_head_dim, plan.options.backend)
        heads, head_group = len(absorbed.to_latent), None
        if (attention.training or latent.requires_grad) and heads < attention.num_heads:
            head_group = sharded.head_group(attention.kv_b_proj, plan.layer)
            latent = sharded.with_summed_gradient(latent, head_group)

        if joined is not None and latent is cached:
            indices, rows = slots, joined.squeeze(1)
        else:
            indices, *parts = only_selected(slots, latent[:, 0], rope[:, 0])
            rows = torch.cat(parts, -1)
        sink = sharded.local_part(getattr(attention, "sinks", None))

        output = layer.attend(
            plan,
            current.hook,
            tokens,
            KeyValues(rows, attention.scaling, v_dim=latent.shape[-1], sink=sink, head_group=head_group),
            query=lambda chunk: layer.Query(*self.family.query(attention, chunk)),
            indices=lambda span: tokens_in(indices, span),
            project=lambda values, chunk: attention.o_proj(values.flatten(2)),
            query_width=heads * rows.shape[-1],
            training=attention.training,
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
        angles = position_embeddings if self.family.index_uses_rope(indexer) else None
        tokens = Tokens(
            hidden=_untracked(hidden_states),
            rope=Rope(*map(_untracked, angles)) if angles else None,  # Mistral Large 4 learns them
            q_resid=None if q_resid is None else _untracked(q_resid),
            position_ids=position_ids,
        )
        positions = current.positions(attention_mask, hidden_states.shape[1])
        tokens_per_key = indexer.config.index_group_size
        index_cache.check(cache, plan, positions, tokens_per_key)
        with torch.set_grad_enabled(current.hook.trains_indexers):
            keys = self.all_index_keys(indexer, tokens, attention_mask, positions, cache, plan.options)

        def queries(span: slice) -> IndexerQuery:
            chunk = tokens[span]
            q = self._rotate_index(indexer, self.family.index_query(indexer, chunk), chunk, plan.options.backend)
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
        self,
        indexer: IndexerModule,
        tokens: Tokens,
        counts: Tensor,
        positions: Positions,
        cache: Cache | None,
        options: Options,
    ) -> Tensor:
        """Caches the new tokens' keys, and returns all [B,S,D] in the order of their positions."""
        projected, layer = indexer.wk(tokens.hidden), indexer.layer_idx
        if positions.length == 1 and not options.int8 and (norm := _fusable_norm(indexer.k_norm, cache, layer)):
            width, interleaved = indexer.qk_rope_head_dim, self.family.index_rope_interleaved
            start = projected.shape[-1] - width if self.family.index_rope_last else 0
            steps = with_rope(norm, tokens.rope, start, width, interleaved=interleaved)
            if (keys := index_cache.append_token(cache, layer, projected, steps, positions, options)) is not None:
                return keys

        keys = indexer.k_norm(in_dtype_of(indexer.k_norm, projected)).to(projected.dtype)
        keys = self._rotate_index(indexer, keys[:, :, None], tokens, options.backend)[:, :, 0]
        keys = spread_outliers(keys, options.int8)
        if cache is None and positions.max_past:  # packed, which stock's helper takes only in a single row
            return positions.in_order(keys)
        keys = stock_code(indexer).prepare_indexer_keys(keys, counts)
        return index_cache.append(cache, layer, keys, counts, positions.length, int8=options.int8)

    def selects_tail(self, indexer: IndexerModule) -> bool:
        """Whether a query also attends to the latest tokens, which no key stands for yet."""
        return False

    def _rotate_index(self, indexer: IndexerModule, x: Tensor, tokens: Tokens, backend: str | None) -> Tensor:
        if tokens.rope is None:
            return x
        interleaved, last = self.family.index_rope_interleaved, self.family.index_rope_last
        return rotate_part(
            x, tokens.rope, indexer.qk_rope_head_dim, interleaved=interleaved, last=last, backend=backend
        )

    def _all_rows(
        self, attention: LatentModule, tokens: Tokens, cache: Cache | None, kwargs: dict[str, Any], backend: str | None
    ) -> _Rows:
        """Caches the new tokens' rows, and returns every token's."""
        shared_name = self.family.shared_kv_name(attention)
        if shared_name is not None and attention.is_kv_shared_layer:
            latent, rope = (part.to(tokens.hidden.device) for part in kwargs["shared_kv_states"][shared_name])
            joined = None
            if cache is not None:
                kv_cache.mirror_length(cache, attention.layer_idx, latent)
                joined = kv_cache.joined_rows(latent, rope)
            return _Rows(latent, rope, joined, new_latents=latent[:, :, -tokens.hidden.shape[1] :])

        projected = attention.kv_a_proj_with_mqa(tokens.hidden)
        rows = self._append_in_one_pass(attention, projected, tokens, cache, backend)
        if rows is None:
            parts = projected.split([attention.kv_lora_rank, attention.qk_rope_head_dim], -1)
            latent, rope = self.family.row(attention, *parts)
            new = latent[:, None], rotate_latent(rope[:, :, None], tokens.rope, backend).transpose(1, 2)
            whole = (*new, None) if cache is None else kv_cache.append_latent(cache, attention.layer_idx, *new, kwargs)
            rows = _Rows(*whole, new_latents=new[0])
        if shared_name is not None and attention.store_full_length_kv:
            kwargs["shared_kv_states"][shared_name] = rows.latent, rows.rope
        return rows

    def _append_in_one_pass(
        self, attention: LatentModule, projected: Tensor, tokens: Tokens, cache: Cache | None, backend: str | None
    ) -> _Rows | None:
        """The norm, RoPE and the append as one kernel, where it serves."""
        norm = _fusable_norm(attention.kv_a_layernorm, cache, attention.layer_idx)
        if cache is None or norm is None or type(self.family).row is not LatentFamily.row:
            return None
        steps = with_rope(norm, tokens.rope, attention.kv_lora_rank, attention.qk_rope_head_dim, interleaved=True)
        stored, added = cache.layers[attention.layer_idx], projected.shape[1]
        if not kv_cache.holds_rows(stored) or not rows_op.is_served(projected, steps, backend):
            return None
        held = stored.keys
        if (held.dtype, held.device, held.shape[:2]) != (projected.dtype, projected.device, (len(projected), 1)):
            return None
        past, joined = held.shape[2], kv_cache.lengthen_latent(stored, added)
        rows_op.append_rows(joined, projected, steps, offset=past)
        return _Rows(stored.keys, stored.values, joined, new_latents=stored.keys.narrow(2, past, added))


def _fusable_norm(norm: object, cache: Cache | None, layer: int) -> RowSteps | None:
    """The norm's steps, if they and the cache's layer allow a kernel to write straight into it."""
    return None if cache is None or kv_cache.growable_layer(cache, layer) is None else norm_steps(norm)


def _untracked(x: Tensor) -> Tensor:
    return x.detach() if x.requires_grad else x
