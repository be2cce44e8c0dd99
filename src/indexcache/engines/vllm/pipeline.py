"""Carrying indices between pipeline stages, so that a stage may start on a Shared layer."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from vllm.sequence import IntermediateTensors

from indexcache.attention.plan import LayerPlan
from indexcache.engines.vllm import patches

_INDICES = "topk_indices"


class PipelineStage:
    def __init__(self, decoder: Any, plans: Mapping[int, LayerPlan], indices: Tensor) -> None:
        """`decoder` is vLLM's stack of layers, which all use the buffer `indices` [tokens,top_k]."""
        self._receives = not plans[decoder.start_layer].is_full
        self._sends = decoder.end_layer in plans and not plans[decoder.end_layer].is_full
        self._indices, self._stock_buffers = indices, decoder.make_empty_intermediate_tensors
        if indices.is_cpu:
            patches.allocate_receive_buffers()

    def receive_buffers(self, batch_size: int, dtype: torch.dtype, device: torch.device) -> Any:
        buffers = self._stock_buffers(batch_size, dtype, device)
        if self._receives:
            buffers[_INDICES] = self._indices.new_full((batch_size, self._indices.shape[1]), -1)
        return buffers

    def run(self, forward: Callable[[], Any], tokens: int, received: Any) -> Any:
        indices = self._indices[:tokens]
        if self._receives:
            indices.copy_(received[_INDICES])
        output = forward()
        # A copy, since the next batch may start before this one has been sent.
        return IntermediateTensors({**output.tensors, _INDICES: indices.clone()}) if self._sends else output
