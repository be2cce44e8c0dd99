"""vLLM's own dense models, with our attention in place of each layer's. They serve only configs that ask to select."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM

from indexcache.engines.vllm import settings
from indexcache.engines.vllm.dense_attention import DenseAttention
from indexcache.engines.vllm.pipeline import PipelineStage


class _Selecting(nn.Module):
    model: Any

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        settings.check(vllm_config)
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        config = vllm_config.model_config.hf_config
        plans = settings.plans(vllm_config, settings.dense_options(config))
        tokens = vllm_config.scheduler_config.max_num_batched_tokens
        indices = torch.full((tokens, config.index_topk), -1, dtype=torch.int32)
        for layer in range(self.model.start_layer, self.model.end_layer):
            block = self.model.layers[layer].self_attn
            block.attn = DenseAttention(vllm_config, block.attn, plans[layer], indices, scale=block.scaling)
        self._stage = PipelineStage(self.model, plans, indices)
        self.make_empty_intermediate_tensors = self._stage.receive_buffers

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
    ) -> Any:
        forward = partial(super().forward, input_ids, positions, intermediate_tensors, inputs_embeds)
        return self._stage.run(forward, len(positions), intermediate_tensors)


class SparseLlamaForCausalLM(_Selecting, LlamaForCausalLM):  # type: ignore[misc]
    pass


class SparseQwen3ForCausalLM(_Selecting, Qwen3ForCausalLM):  # type: ignore[misc]
    pass
