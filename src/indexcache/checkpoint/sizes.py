"""The sizes of a model's weights, from its config alone."""

from typing import Any, NamedTuple

import torch

from indexcache.checkpoint import budget
from indexcache.checkpoint.assemble import fixed_bytes, kind_of
from indexcache.checkpoint.budget import Kind
from indexcache.checkpoint.pretrained import quantization_keys
from indexcache.checkpoint.schemes import scheme_of
from indexcache.hf.layout import find_layout


class Part(NamedTuple):
    """A module that can be streamed."""

    kind: Kind
    layer: int | None  # of the decoder
    weights_per_token: float  # that a token is multiplied by
    stored_bytes: int
    is_resident: bool


class Sizes(NamedTuple):
    parts: list[Part]
    holds_experts: bool
    scheme: str


def estimate_sizes(model: Any, dtype: torch.dtype, max_memory: float) -> Sizes:
    """For a model on the meta device, as `load` would place it. Scales are not counted."""
    config, scheme = model.config.get_text_config(), scheme_of(quantization_keys(model.config))
    depth, modules, parts, needs = config.num_hidden_layers, [], [], []
    layers = find_layout(model).decoder_layers
    layer_of = {part: number for number, layer in enumerate(layers) for part in layer.modules()}
    for name, module in model.named_modules():
        if (kind := kind_of(name, module)) is None:
            continue
        layer, count = layer_of.get(module), sum(weight.numel() for weight in module.parameters())
        is_fp4 = kind == Kind.EXPERTS and bool(scheme.keys) and getattr(config, "expert_dtype", None) == "fp4"
        bits = 4 if is_fp4 else 16 if layer is None else scheme.bits(name, kind == Kind.EXPERTS)
        stored, is_quantized = count * bits // 8, bits < 16
        experts = len(module.down_proj) if kind == Kind.EXPERTS else 1
        share = {Kind.EMBEDDING: 0, Kind.EXPERTS: getattr(config, "num_experts_per_tok", 1) / experts}.get(kind, 1)
        if layer is None and module is not model.get_output_embeddings():
            share = 0  # text does not pass through a vision tower
        block, widened = depth if layer is None else layer, count * dtype.itemsize
        needs.append(budget.need_of(name, kind, block, stored, widened, experts=experts, is_quantized=is_quantized))
        modules.append(module)
        parts.append(Part(kind, layer, count * share, stored, is_resident=False))
    placed = budget.divide(max_memory, fixed_bytes(model, modules), needs)
    parts = [part._replace(is_resident=stays) for part, stays in zip(parts, placed.resident, strict=True)]
    return Sizes(parts, placed.holds_experts, scheme.name)
