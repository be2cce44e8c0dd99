"""DSA attention for vLLM's DeepSeek decoder layer. The weights have the names that its loader expects."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.layernorm import LayerNorm, RMSNorm
from vllm.model_executor.models.utils import extract_layer_index

from indexcache import families, ops
from indexcache.attention import layer as sparse_layer
from indexcache.attention.call import KeyValues
from indexcache.attention.chunks import Tokens
from indexcache.attention.hooks import Hook
from indexcache.attention.latent import Absorbed, rotate_latent
from indexcache.attention.plan import LayerPlan, sources
from indexcache.attention.rope import Rope, rotate_part
from indexcache.engines.vllm import settings
from indexcache.engines.vllm.caches import Cache
from indexcache.families.latent import LatentFamily


class Attention(nn.Module):
    def __init__(
        self,
        *,
        vllm_config: Any,
        config: Any,
        quant_config: Any,
        prefix: str,
        topk_indices_buffer: Tensor | None,
        reduce_results: bool = True,
        **unused: Any,
    ) -> None:
        super().__init__()
        layer, pattern = extract_layer_index(prefix), settings.pattern(vllm_config)
        # A multi-token-prediction layer stands outside the pattern, and is its own source.
        self.plan = LayerPlan(layer, sources(range(len(pattern)), str(pattern)).get(layer, layer))
        self.skip_topk = not self.plan.is_full
        if topk_indices_buffer is None:
            lacks = "neither an indexer nor a buffer of shared indices" if self.skip_topk else "no buffer for indices"
            raise ValueError(f"layer {layer} has {lacks}")
        self.topk_indices_buffer = topk_indices_buffer
        heads, ranks = config.num_attention_heads, get_tensor_model_parallel_world_size()
        if heads % ranks:
            raise ValueError(f"{ranks} tensor-parallel ranks cannot divide {heads} heads")

        self.heads, self.q_rank, self.latent_dim = heads // ranks, config.q_lora_rank, config.kv_lora_rank
        self.nope_dim, self.rope_dim, self.v_dim = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        self.row_width = self.latent_dim + self.rope_dim
        self.frequencies, self.rope_factor, softmax_factor = settings.rope_scaling(config)
        self.scale = softmax_factor * (self.nope_dim + self.rope_dim) ** -0.5

        def projection(kind: Any, name: str, *sizes: Any, bias: bool = False, **options: Any) -> Any:
            return kind(*sizes, bias=bias, quant_config=quant_config, prefix=f"{prefix}.{name}", **options)

        bias, hidden_size = getattr(config, "attention_bias", False), config.hidden_size
        merged, column, row = linear.MergedColumnParallelLinear, linear.ColumnParallelLinear, linear.RowParallelLinear
        self.fused_qkv_a_proj = projection(
            merged, "fused_qkv_a_proj", hidden_size, [self.q_rank, self.row_width], bias=bias, disable_tp=True
        )
        self.q_a_layernorm = RMSNorm(self.q_rank, eps=config.rms_norm_eps)
        self.kv_a_layernorm = RMSNorm(self.latent_dim, eps=config.rms_norm_eps)
        self.q_b_proj = projection(column, "q_b_proj", self.q_rank, heads * (self.nope_dim + self.rope_dim))
        self.kv_b_proj = projection(column, "kv_b_proj", self.latent_dim, heads * (self.nope_dim + self.v_dim))
        self.o_proj = projection(
            row, "o_proj", heads * self.v_dim, hidden_size, bias=bias, reduce_results=reduce_results
        )
        self.indexer = None if self.skip_topk else Indexer(vllm_config, config, quant_config, f"{prefix}.indexer")
        coding = (656, "fp8_ds_mla") if settings.is_fp8(vllm_config) else (self.row_width, None)
        self.attn = Cache(vllm_config, f"{prefix}.attn", *coding)

    @property
    def mla_attn(self) -> "Attention":
        """Where vLLM's drafter sets `skip_topk` and moves the buffer's rows, for index_share_for_mtp_iteration."""
        return self

    def absorb(self) -> None:
        """Finds the matrix of `kv_b_proj`, whose weight vLLM may have packed or quantised by now."""
        like = self.kv_a_layernorm.weight
        matrix = self.kv_b_proj(torch.eye(self.latent_dim, dtype=like.dtype, device=like.device))[0].mT
        views = Absorbed.from_matrix(matrix, self.nope_dim, self.v_dim)
        self.absorbed = Absorbed(views.to_latent.contiguous(), views.to_values.contiguous())
        self.frequencies = self.frequencies.to(like.device)

    def forward(self, positions: Tensor, hidden_states: Tensor, llama_4_scaling: Tensor | None = None) -> Tensor:
        step = self.attn.step()
        if step is None:
            return self.o_proj(hidden_states.new_zeros((len(hidden_states), self.heads * self.v_dim)))[0]

        length = len(step.ends)  # vLLM may pad the batch beyond this
        hidden = hidden_states[:length]
        q_resid, latent, rope = self.fused_qkv_a_proj(hidden)[0].split(
            [self.q_rank, self.latent_dim, self.rope_dim], -1
        )
        tokens = Tokens(
            hidden=hidden[None],
            rope=self._rope(positions[:length], hidden.dtype),
            q_resid=self.q_a_layernorm(q_resid.contiguous())[None],
            query_scale=None if llama_4_scaling is None else llama_4_scaling[None, :length],
        )
        indices = self.topk_indices_buffer[:length]
        if self.indexer is not None and not self.skip_topk:
            self.indexer(tokens, indices)
        parts = self.kv_a_layernorm(latent.contiguous()), rotate_latent(rope[None, :, None], tokens.rope)[0, :, 0]
        rows = self.attn.extended(step, torch.cat(parts, -1))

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
            absorbed=self.absorbed,
        )
        return self.o_proj(functional.pad(heads[0], (0, 0, 0, len(hidden_states) - length)))[0]

    def _rope(self, positions: Tensor, dtype: torch.dtype) -> Rope:
        angles = (positions[:, None].float() * self.frequencies)[None]
        return Rope((angles.cos() * self.rope_factor).to(dtype), (angles.sin() * self.rope_factor).to(dtype))

    def _query(self, tokens: Tokens) -> sparse_layer.Query:
        assert tokens.q_resid is not None
        heads = self.q_b_proj(tokens.q_resid[0])[0].unflatten(-1, (self.heads, -1))[None]
        return sparse_layer.Query(heads if tokens.query_scale is None else (heads * tokens.query_scale).to(heads.dtype))


class Indexer(nn.Module):
    """Every tensor-parallel rank has all of it, and so the same indices."""

    def __init__(self, vllm_config: Any, config: Any, quant_config: Any, prefix: str) -> None:
        super().__init__()
        self.heads, self.head_dim, self.rope_dim = config.index_n_heads, config.index_head_dim, config.qk_rope_head_dim
        family = families.by_model_type(vllm_config.model_config.hf_config.model_type)
        is_interleaved = isinstance(family, LatentFamily) and family.index_rope_interleaved
        self.interleaved = getattr(config, "indexer_rope_interleave", is_interleaved)
        self.wq_b = linear.ReplicatedLinear(
            config.q_lora_rank,
            self.heads * self.head_dim,
            bias=False,
            quant_config=quant_config,
            prefix=f"{prefix}.wq_b",
        )
        self.wk_weights_proj = linear.MergedColumnParallelLinear(
            config.hidden_size,
            [self.head_dim, self.heads],
            bias=False,
            disable_tp=True,
            prefix=f"{prefix}.wk_weights_proj",
        )
        self.k_norm = LayerNorm(self.head_dim, eps=1e-6, dtype=torch.float32)
        coding = (self.head_dim + 4, "fp8") if settings.is_fp8(vllm_config) else (self.head_dim, None)
        self.k_cache = Cache(vllm_config, f"{prefix}.k_cache", *coding)

    def forward(self, tokens: Tokens, out: Tensor) -> None:
        def rotated(x: Tensor) -> Tensor:
            return rotate_part(x[None], tokens.rope, self.rope_dim, interleaved=self.interleaved)[0]

        step = self.k_cache.step()
        assert step is not None
        assert tokens.q_resid is not None
        k, weights = self.wk_weights_proj(tokens.hidden[0])[0].split([self.head_dim, self.heads], -1)
        q = rotated(self.wq_b(tokens.q_resid[0])[0].unflatten(-1, (self.heads, self.head_dim)))
        keys = self.k_cache.extended(step, rotated(self.k_norm(k)[:, None])[:, 0])
        # The usual positive scales of the weights would not change which keys win.
        ops.select(q, keys, weights, out.shape[1], ends=step.ends, out=out)
