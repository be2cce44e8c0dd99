"""vLLM's attention back end for a dense model's layers, whose own queries and keys are the indexer."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl
from vllm.v1.kv_cache_layout import KVCacheLayout

from indexcache import ops
from indexcache.attention import dense
from indexcache.attention.indexing import consecutive
from indexcache.attention.own_keys import Kept
from indexcache.engines.vllm import settings
from indexcache.engines.vllm.paged_caches import Builder
from indexcache.engines.vllm.step import Step
from indexcache.ops.paged import cache_kernels


@dataclass(frozen=True, eq=False)
class DenseStep:
    """What all layers need of a step, worked out once."""

    rows: Step
    kept: Kept | None = None
    # If no request has more than k tokens, nothing is scored:
    everything: Tensor | None = None  # the indices [1,T,*]
    prompts: list[int] | None = None  # and, if the rows are all of whole prompts, their lengths


class DenseBuilder(Builder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._options = settings.dense_options(self.vllm_config.model_config.hf_config)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        common, options = common_attn_metadata, self._options
        if common.causal is not True:
            raise ValueError("this model attends in both directions, and sparse attention is causal")
        rows = super().build(common_prefix_len, common)
        ends = rows.ends[None]
        starts = torch.zeros_like(ends)
        if common.max_seq_len > (options.top_k or 0):
            return DenseStep(rows, kept=Kept.of(starts, ends, options.sink_tokens, options.local_tokens))
        is_dense = ends.is_cpu and dense.is_dense_faster(common.max_query_len)
        lengths = common.seq_lens[: common.num_reqs].tolist() if is_dense else []
        prompts = lengths if sum(lengths) == len(rows.ends) else None
        return DenseStep(rows, everything=consecutive(starts, ends, common.max_seq_len), prompts=prompts)


class DenseImpl(AttentionImpl):  # type: ignore[misc]
    indices: Tensor  # of a Full layer, in the latest step

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        *,
        is_full: bool,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        config = get_current_vllm_config()
        obstacles = {
            "a bias that is added to its logits": alibi_slopes is not None,
            "soft-capped logits": logits_soft_cap,
            "a sliding window": sliding_window is not None and sliding_window < config.model_config.max_model_len,
            "attention that is not causal": attn_type != "decoder",
            "a quantised cache": not settings.is_own_dtype(config, kv_cache_dtype),
            **{f"the option {name}": value is not None for name, value in others.items()},
        }
        if found := [name for name, is_there in obstacles.items() if is_there]:
            raise ValueError(f"a layer with {found[0]} cannot select; remove index_topk")
        self.num_heads, self.num_kv_heads, self.head_size, self.scale = num_heads, num_kv_heads, head_size, scale
        self.kv_cache_dtype, self.sliding_window, self.sinks = kv_cache_dtype, None, sinks
        self._options = settings.dense_options(config.model_config.hf_config)
        self._has_all_heads = config.parallel_config.tensor_parallel_size == 1
        self._cache: Tensor | None = None

        # A pipeline stage's first layer has none before it to share with, so it is Full whatever its letter.
        built = (getattr(layer, "impl", None) for layer in config.compilation_config.static_forward_context.values())
        earlier = [impl for impl in built if isinstance(impl, DenseImpl)]
        self._source: DenseImpl = self if is_full or not earlier else earlier[-1]._source

    def do_kv_cache_update(self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slots: Tensor) -> None:
        """vLLM's slots and shapes are right, and the op's checks would take a tenth of a small model's step."""
        for pages, rows in zip(self._pages(kv_cache), (key, value), strict=True):
            self._write(pages, slots, rows[: len(slots)], None, False)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: DenseStep | None,
        output: Tensor,
        **unused: None,
    ) -> Tensor:
        if (step := attn_metadata) is None:  # while vLLM measures memory
            return output.zero_()
        if step.prompts and self.sinks is None and layer.kv_sharing_target_layer_name is None:
            parts = (x[: sum(step.prompts)].split(step.prompts) for x in (output, query, key, value))
            for out, *inputs in zip(*parts, strict=True):
                q, k, v = (x.transpose(0, 1)[None] for x in inputs)
                out.copy_(dense.attend_to_all(q, k, v, self.scale)[0])
            return output

        rows, length = step.rows, len(step.rows.ends)
        keys, values = (ops.PagedCache(x, rows.block_table, None, rows.requests) for x in self._pages(kv_cache))
        q = query[None, :length]
        if step.kept is not None and self._source is self:
            pool = None if self._has_all_heads else tensor_model_parallel_all_reduce
            self.indices = dense.select(q, keys, self.scale, step.kept, self._options, pool)
        indices = self._source.indices if step.everything is None else step.everything
        output[:length] = ops.sparse_attention(q, keys, indices, scale=self.scale, v=values, sink=self.sinks)[0][0]
        return output

    def _pages(self, cache: Tensor) -> tuple[Tensor, Tensor]:
        """[N,P,G,*] from vLLM's [N,G,P,*]. Its page holds our keys and then our values, so scoring reads no values."""
        if cache is not self._cache:
            count, groups, page_size, width = cache.shape
            pages = cache.as_strided((count, page_size * groups * width), (cache.stride(0), 1))
            parts = pages.tensor_split([page_size * groups * self.head_size], 1)
            self._cache, (self._keys, self._values) = cache, (x.unflatten(1, (page_size, groups, -1)) for x in parts)
            self._write = cache_kernels(cache.device, "write_cache", self._keys).write_cache
        return self._keys, self._values


class DenseBackend(AttentionBackend):  # type: ignore[misc]
    # As in vLLM's own back ends, so the compiled graph is the same as theirs.
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # the name that vLLM keeps for plugins

    @staticmethod
    def get_impl_cls() -> type[DenseImpl]:
        return DenseImpl

    @staticmethod
    def get_builder_cls() -> type[DenseBuilder]:
        return DenseBuilder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        """Those in which a page is in one piece."""
        return KVCacheLayout.LBHNC, KVCacheLayout.LBNHC
