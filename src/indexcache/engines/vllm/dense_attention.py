"""Sparse attention for a dense model's layer, whose own queries and keys are the indexer, as in docs/dense.md."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from vllm.distributed import get_tensor_model_parallel_world_size, tensor_model_parallel_all_gather

from indexcache import ops
from indexcache.attention import dense
from indexcache.attention.call import KeyValues
from indexcache.attention.own_keys import Kept
from indexcache.attention.plan import LayerPlan
from indexcache.engines.vllm.paged_caches import LayerCache
from indexcache.engines.vllm.step import Step


class GroupedCache(LayerCache):
    """A page holds its tokens' keys and then their values, if any, so that scoring reads no values."""

    parts: tuple[Tensor, ...]  # each [N,P,G,D]

    def __init__(self, config: Any, name: str, groups: int, head_dim: int, *, has_values: bool) -> None:
        super().__init__(config, name, (1 + has_values) * groups * head_dim, None)
        self._row = groups, head_dim

    def bind_kv_cache(self, kv_cache: Tensor) -> None:
        super().bind_kv_cache(kv_cache)
        pages, page_size, _ = self.kv_cache.shape
        self.parts = self.kv_cache.view(pages, -1, page_size, *self._row).unbind(1)

    def extend(self, step: Step, *rows: Tensor) -> list[ops.PagedCache]:
        for pages, new in zip(self.parts, rows, strict=True):
            ops.write_cache(pages, step.slots, new)
        return [ops.PagedCache(pages, step.block_table, None, step.requests) for pages in self.parts]


class DenseAttention(nn.Module):
    """It stands in for vLLM's `Attention`, which has the same `forward`."""

    def __init__(self, vllm_config: Any, stock: Any, plan: LayerPlan, indices: Tensor, *, scale: float) -> None:
        super().__init__()
        self.plan, self.indices, self.scale = plan, indices, scale
        self.head_dim, name, groups = stock.head_size, stock.layer_name, stock.num_kv_heads
        self.cache = GroupedCache(vllm_config, name, groups, self.head_dim, has_values=True)
        # A score sums over the heads of all ranks, so with several a Full layer keeps a copy of every rank's keys.
        self.all_keys = None
        if plan.is_full and (ranks := get_tensor_model_parallel_world_size()) > 1:
            self.all_keys = GroupedCache(
                vllm_config, f"{name}.all_keys", ranks * groups, self.head_dim, has_values=False
            )

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        step = self.cache.step()
        if step is None:
            return torch.zeros_like(query)
        length = len(step.ends)
        q, k, v = (x[:length].view(length, -1, self.head_dim) for x in (query, key, value))
        keys, values = self.cache.extend(step, k, v)
        indices = self.indices[:length]
        if self.all_keys is not None:
            own_step = self.all_keys.step()
            assert own_step is not None
            all_q, all_k = (tensor_model_parallel_all_gather(x.contiguous(), 1) for x in (q, k))
            indices.copy_(self._select(own_step, all_q, *self.all_keys.extend(own_step, all_k)))
        elif self.plan.is_full:
            indices.copy_(self._select(step, q, keys))
        out = dense.attend(self.plan, q[None], KeyValues(keys, self.scale, values), indices[None])[0].flatten(1)
        return out if length == len(query) else functional.pad(out, (0, 0, 0, len(query) - length))

    def _select(self, step: Step, q: Tensor, keys: ops.PagedCache) -> Tensor:
        """[T,top_k], for `q` [T,H,D]."""
        options, ends = self.plan.options, step.ends[None]
        kept = Kept.of(torch.zeros_like(ends), ends, options.sink_tokens, options.local_tokens)
        return dense.select(q[None], keys, self.scale, kept, options)[0]
