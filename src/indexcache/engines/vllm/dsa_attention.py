"""DSA attention for vLLM's DeepSeek decoder layer."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from vllm.distributed import get_tensor_model_parallel_world_size, tensor_model_parallel_all_reduce
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.models.utils import extract_layer_index

from indexcache import families, ops
from indexcache.attention import layer as sparse_layer
from indexcache.attention.call import KeyValues
from indexcache.attention.chunks import Tokens
from indexcache.attention.hooks import Hook
from indexcache.attention.latent import Absorbed, rotate_latent
from indexcache.attention.plan import LayerPlan, Options
from indexcache.attention.rope import Rope, rotate_part
from indexcache.checkpoint.stored_weights import values_of
from indexcache.engines.vllm import settings
from indexcache.engines.vllm.paged_caches import LayerCache
from indexcache.engines.vllm.scaled_rope import rope_scaling
from indexcache.engines.vllm.stored import ShardedLinear, Stored
from indexcache.engines.vllm.weight_loading import Weights
from indexcache.families.latent_family import LatentFamily

_KEY_NORM_EPS = 1e-6


class Common:
    """What is worked out once for all the layers of a model."""

    rope: Rope  # of the current step's tokens

    def __init__(self, vllm_config: Any) -> None:
        self.plans = settings.plans(vllm_config, Options())
        self.weights = Weights(vllm_config)
        self.rope_scaling = rope_scaling(vllm_config.model_config.hf_config)

    def start_step(self, positions: Tensor) -> None:
        self.weights.prepare()
        self.rope = self.rope_scaling.at(positions, self.weights.context.dtype)


class DsaAttention(nn.Module):
    def __init__(
        self,
        common: Common,
        *,
        vllm_config: Any,
        config: Any,
        prefix: str,
        topk_indices_buffer: Tensor | None,
        reduce_results: bool = True,
        **unused: Any,
    ) -> None:
        super().__init__()
        layer, weights = extract_layer_index(prefix), common.weights
        # A multi-token-prediction layer stands outside the pattern, and is its own source.
        self.common, self.plan = common, common.plans.get(layer, LayerPlan(layer, layer))
        self.skip_topk = not self.plan.is_full
        if topk_indices_buffer is None:
            lacks = "neither an indexer nor a buffer of shared indices" if self.skip_topk else "no buffer for indices"
            raise ValueError(f"layer {layer} has {lacks}")
        self.topk_indices_buffer, self.reduce_results = topk_indices_buffer, reduce_results
        heads, ranks = config.num_attention_heads, get_tensor_model_parallel_world_size()
        if heads % ranks:
            raise ValueError(f"{ranks} tensor-parallel ranks cannot divide {heads} heads")

        self.heads, self.latent_dim, self.rope_dim = heads // ranks, config.kv_lora_rank, config.qk_rope_head_dim
        self.v_dim, self.row_width = config.v_head_dim, self.latent_dim + self.rope_dim
        query_dim = config.qk_nope_head_dim + self.rope_dim
        self.scale = common.rope_scaling.softmax_factor * query_dim**-0.5

        bias, hidden_size, q_rank = getattr(config, "attention_bias", False), config.hidden_size, config.q_lora_rank
        self.q_a_proj = weights.projection(f"{prefix}.q_a_proj", (q_rank, hidden_size), axis=None, bias=bias)
        self.q_a_layernorm = RMSNorm(q_rank, eps=config.rms_norm_eps)
        self.q_b_proj = weights.projection(f"{prefix}.q_b_proj", (heads * query_dim, q_rank), axis=0)
        self.kv_a_proj_with_mqa = weights.projection(
            f"{prefix}.kv_a_proj_with_mqa", (self.row_width, hidden_size), axis=None, bias=bias
        )
        self.kv_a_layernorm = RMSNorm(self.latent_dim, eps=config.rms_norm_eps)
        self.kv_b_proj = weights.add(_AbsorbedLinear(f"{prefix}.kv_b_proj", weights, config))
        self.o_proj = weights.projection(f"{prefix}.o_proj", (hidden_size, heads * self.v_dim), axis=1, bias=bias)
        self.indexer = None if self.skip_topk else DsaIndexer(vllm_config, config, weights, f"{prefix}.indexer")
        coding = (656, "fp8_ds_mla") if settings.is_fp8(vllm_config) else (self.row_width, None)
        self.attn = LayerCache(vllm_config, f"{prefix}.attn", *coding)

    @property
    def mla_attn(self) -> "DsaAttention":
        """Where vLLM's drafter sets `skip_topk` and moves the buffer's rows, for index_share_for_mtp_iteration."""
        return self

    def forward(self, positions: Tensor, hidden_states: Tensor, llama_4_scaling: Tensor | None = None) -> Tensor:
        step = self.attn.step()
        if step is None:
            return self._output(hidden_states.new_zeros((len(hidden_states), self.heads * self.v_dim)))

        length = len(step.ends)  # vLLM may pad the batch beyond this
        hidden = hidden_states[:length]
        tokens = Tokens(
            hidden=hidden[None],
            rope=self.common.rope.part(slice(length)),
            q_resid=self.q_a_layernorm(self.q_a_proj(hidden))[None],
            query_scale=None if llama_4_scaling is None else llama_4_scaling[None, :length],
        )
        indices = self.topk_indices_buffer[:length]
        if self.indexer is not None and not self.skip_topk:
            self.indexer(tokens, indices)
        latent, unrotated = self.kv_a_proj_with_mqa(hidden).split([self.latent_dim, self.rope_dim], -1)
        rotated = rotate_latent(unrotated[None, :, None], tokens.rope, backend=None)[0, :, 0]
        rows = self.attn.extended(step, torch.cat([self.kv_a_layernorm(latent.contiguous()), rotated], -1))

        # The output projection takes all the tokens at once, since it ends in a sum over the ranks.
        heads = sparse_layer.attend(
            self.plan,
            Hook(),
            tokens,
            KeyValues(rows, self.scale, v_dim=self.latent_dim),
            query=self._query,
            indices=lambda span: indices[None, span],
            project=lambda attended, chunk: attended.flatten(2),
            query_width=self.heads * self.row_width,
            training=False,
            absorbed=self.kv_b_proj.absorbed,
        )
        return self._output(functional.pad(heads[0], (0, 0, 0, len(hidden_states) - length)))

    def _query(self, tokens: Tokens) -> sparse_layer.Query:
        assert tokens.q_resid is not None
        heads = self.q_b_proj(tokens.q_resid[0]).unflatten(-1, (self.heads, -1))[None]
        return sparse_layer.Query(heads if tokens.query_scale is None else (heads * tokens.query_scale).to(heads.dtype))

    def _output(self, heads: Tensor) -> Tensor:
        partial = self.o_proj(heads)
        return tensor_model_parallel_all_reduce(partial) if self.reduce_results else partial


class _AbsorbedLinear(ShardedLinear):
    """`kv_b_proj`, whose matrix is applied to the queries and the outputs."""

    absorbed: Absorbed

    def __init__(self, name: str, weights: Weights, config: Any) -> None:
        self._nope_dim, self._v_dim = config.qk_nope_head_dim, config.v_head_dim
        shape = config.num_attention_heads * (self._nope_dim + self._v_dim), config.kv_lora_rank
        super().__init__(name, weights.context, shape, weights.split(0), bias=False)

    def prepare(self) -> None:
        super().prepare()
        views = Absorbed.from_matrix(values_of(self.weight, self.context.dtype), self._nope_dim, self._v_dim)
        self.absorbed = Absorbed(views.to_latent.contiguous(), views.to_values.contiguous())


class DsaIndexer(nn.Module):
    """Every tensor-parallel rank has all of it, and so the same indices."""

    def __init__(self, vllm_config: Any, config: Any, weights: Weights, prefix: str) -> None:
        super().__init__()
        self.heads, self.head_dim, self.rope_dim = config.index_n_heads, config.index_head_dim, config.qk_rope_head_dim
        family = families.by_model_type(vllm_config.model_config.hf_config.model_type)
        is_interleaved = isinstance(family, LatentFamily) and family.index_rope_interleaved
        self.interleaved = getattr(config, "indexer_rope_interleave", is_interleaved)
        self.wq_b = weights.linear(f"{prefix}.wq_b", (self.heads * self.head_dim, config.q_lora_rank))
        self.wk = weights.linear(f"{prefix}.wk", (self.head_dim, config.hidden_size))
        self.weights_proj = weights.linear(f"{prefix}.weights_proj", (self.heads, config.hidden_size))
        row = (self.head_dim,)
        self.k_norm = weights.add(Stored(f"{prefix}.k_norm", weights.context, weight=row, bias=row))
        coding = (self.head_dim + 4, "fp8") if settings.is_fp8(vllm_config) else (self.head_dim, None)
        self.k_cache = LayerCache(vllm_config, f"{prefix}.k_cache", *coding)

    def forward(self, tokens: Tokens, out: Tensor) -> None:
        def rotated(x: Tensor) -> Tensor:
            return rotate_part(x[None], tokens.rope, self.rope_dim, interleaved=self.interleaved, backend=None)[0]

        step, hidden = self.k_cache.step(), tokens.hidden[0]
        assert step is not None
        assert tokens.q_resid is not None
        k = functional.layer_norm(self.wk(hidden).float(), (self.head_dim,), **self.k_norm.tensors, eps=_KEY_NORM_EPS)
        keys = self.k_cache.extended(step, rotated(k.to(hidden.dtype)[:, None])[:, 0])
        q = rotated(self.wq_b(tokens.q_resid[0]).unflatten(-1, (self.heads, self.head_dim)))
        # The usual positive scales of the weights would not change which keys win.
        ops.select(q, keys, self.weights_proj(hidden), out.shape[1], ends=step.ends, out=out)
