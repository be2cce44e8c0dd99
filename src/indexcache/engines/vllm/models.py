"""vLLM's own DeepSeek models, built around our attention, and on most CPUs our linear layers and experts too."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor
from vllm.model_executor.models.deepseek_mtp import DeepSeekMTP
from vllm.model_executor.models.deepseek_v2 import DeepseekV2ForCausalLM
from vllm.model_executor.models.utils import extract_layer_index

from indexcache.engines.vllm import patches, settings
from indexcache.engines.vllm.dsa_attention import Common, DsaAttention
from indexcache.engines.vllm.feed_forward import FeedForward
from indexcache.engines.vllm.pipeline import PipelineStage
from indexcache.engines.vllm.weight_loading import NamedTensors


class SparseForCausalLM(DeepseekV2ForCausalLM):  # type: ignore[misc]
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        settings.check(vllm_config)
        common = Common(vllm_config)
        with _our_parts(common, vllm_config.model_config.hf_config):
            super().__init__(vllm_config=vllm_config, prefix=prefix)
        common.weights.require(self)
        indices = self.model.layers[self.model.start_layer].self_attn.topk_indices_buffer
        self._common, self._stage = common, PipelineStage(self.model, common.plans, indices)
        self.make_empty_intermediate_tensors = self._stage.receive_buffers

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
    ) -> Any:
        self._common.start_step(positions)
        forward = partial(super().forward, input_ids, positions, intermediate_tensors, inputs_embeds)
        return self._stage.run(forward, len(positions), intermediate_tensors)

    def load_weights(self, weights: NamedTensors) -> set[str]:
        tensors = _tied(weights) if self.config.tie_word_embeddings else weights
        return self._common.weights.load(self, tensors, super().load_weights)

    def process_weights_after_loading(self) -> None:
        self._common.weights.prepare()


class SparseMTP(DeepSeekMTP):  # type: ignore[misc]
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        common = Common(vllm_config)
        with _our_parts(common, vllm_config.model_config.hf_config):
            super().__init__(vllm_config=vllm_config, prefix=prefix)
        self._common = common

    def forward(self, input_ids: Tensor | None, positions: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._common.start_step(positions)
        return super().forward(input_ids, positions, *args, **kwargs)

    def load_weights(self, weights: NamedTensors) -> set[str]:
        return self._common.weights.load(self, weights, super().load_weights)

    def process_weights_after_loading(self) -> None:
        self._common.weights.prepare()


def _our_parts(common: Common, config: Any) -> contextlib.AbstractContextManager[None]:
    def feed_forward(is_mixture: bool, /, *, prefix: str, **unused: Any) -> FeedForward:
        # As in transformers, the list outranks first_k_dense_replace, which alone vLLM reads.
        kinds, layer = getattr(config, "mlp_layer_types", None) or (), extract_layer_index(prefix)
        is_mixture = kinds[layer] == "sparse" if layer < len(kinds) else is_mixture
        return FeedForward(common.weights, config, prefix, is_mixture=is_mixture)

    builders: dict[str, Callable[..., Any]] = {"DeepseekV2MLAAttention": partial(DsaAttention, common)}
    if common.weights.uses_our_layers:
        builders |= {"DeepseekV2MLP": partial(feed_forward, False), "DeepseekV2MoE": partial(feed_forward, True)}
    return patches.building_with(**builders)


def _tied(weights: NamedTensors) -> Iterator[tuple[str, Tensor]]:
    """vLLM's DeepSeek model would leave a tied head unwritten."""
    for name, weight in weights:
        yield name, weight
        if name == "model.embed_tokens.weight":
            yield "lm_head.weight", weight
