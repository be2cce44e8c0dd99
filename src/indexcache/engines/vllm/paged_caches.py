"""A layer's paged cache as vLLM allocates it, and the attention back end that describes each step to it."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import AttentionBackend, AttentionMetadataBuilder
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import MLAAttentionSpec

from indexcache import ops
from indexcache.engines.vllm.step import Step


class Builder(AttentionMetadataBuilder):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Step:
        common, page_size = common_attn_metadata, self.kv_cache_spec.block_size
        return Step.of(
            block_table=common.block_table_tensor[: common.num_reqs, : -(-common.max_seq_len // page_size)],
            query_starts=common.query_start_loc[: common.num_reqs + 1],
            slots=common.slot_mapping[: common.num_actual_tokens],
            lengths=common.seq_lens[: common.num_reqs],
        )


class PagedBackend(AttentionBackend):  # type: ignore[misc]
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float32, torch.bfloat16, torch.float16]

    @staticmethod
    def get_name() -> str:
        return "INDEXCACHE"

    @staticmethod
    def get_impl_cls() -> Any:
        raise NotImplementedError("attention.py calls the ops itself")

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def is_sparse(cls) -> bool:
        return True


class LayerCache(nn.Module, AttentionLayerBase):  # type: ignore[misc]
    supports_dcp = False
    impl = None

    def __init__(self, config: Any, name: str, width: int, format: str | None) -> None:
        """`width` counts a token's elements, or its bytes in a format."""
        super().__init__()
        self.name, self.width, self.format, self.kv_cache = name, width, format, torch.empty(0)
        config.compilation_config.static_forward_context[name] = self

    def get_attn_backend(self) -> type[PagedBackend]:
        return PagedBackend

    def get_kv_cache_spec(self, vllm_config: Any) -> Any:
        return MLAAttentionSpec(
            block_size=vllm_config.cache_config.block_size,
            num_kv_heads=1,
            max_tp_shards=1,
            head_size=self.width,
            dtype=torch.uint8 if self.format else vllm_config.model_config.dtype,
        )

    def get_kv_cache_config(self, vllm_config: Any) -> Any:
        """What 0.35 asks for in place of the spec."""
        return FullAttentionManager.layer_config(self.get_kv_cache_spec(vllm_config))

    def bind_kv_cache(self, kv_cache: Tensor) -> None:
        self.kv_cache = kv_cache.squeeze(1)

    def step(self) -> Step | None:
        """None while vLLM measures memory, when there is no cache yet."""
        steps = get_forward_context().attn_metadata
        return None if steps is None else steps[self.name]

    def extended(self, step: Step, rows: Tensor) -> ops.PagedCache:
        ops.write_cache(self.kv_cache, step.slots, rows[: len(step.slots)], format=self.format)
        return ops.PagedCache(self.kv_cache, step.block_table, self.format, step.requests)
