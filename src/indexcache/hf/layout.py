"""Finding a model's attention layers, and planning each one's part in a pattern."""

import functools
from dataclasses import dataclass
from typing import Any

from torch import nn

from indexcache import families
from indexcache.attention.plan import LayerPlan, Options, sources
from indexcache.families.base_family import Family
from indexcache.hf.dsa import adapter_for
from indexcache.hf.dsa.base_adapter import Adapter
from indexcache.hf.provenance import Provenance
from indexcache.pattern import Pattern, placed
from indexcache.pattern.config import Layers
from indexcache.protocols import AttentionModule, Config, Decoder

_NO_WEIGHTS = "has no indexer weights, so it cannot be Full; make it S"
_RANDOM_WEIGHTS = (
    "cannot be Full: the checkpoint lacks its indexer weights, and transformers filled them at random; make it S"
)


@dataclass(frozen=True)
class ModelLayout:
    family: Family
    config: Config
    decoder: Decoder | None  # None for layers on their own
    stack: list[AttentionModule]  # the attention modules that the decoder runs
    standalone: list[AttentionModule]  # the others, such as multi-token-prediction layers
    source: str  # the checkpoint's name or path, if there is one

    @functools.cached_property
    def adapter(self) -> Adapter:
        return adapter_for(self.family)

    @functools.cached_property
    def indexed(self) -> list[AttentionModule]:
        """Those of the stack that have a letter in the pattern."""
        return [attention for attention in self.stack if self.family.uses_indexer(attention)]

    @functools.cached_property
    def layers(self) -> Layers:
        indexed = tuple(attention.layer_idx for attention in self.indexed)
        every = tuple(range(self.config.num_hidden_layers))
        return Layers(indexed, every if self.family.letter_for_every_layer else indexed)

    def top_k(self, options: Options) -> int:
        if options.top_k is not None:
            return options.top_k
        indexers = (self.family.indexer(attention) for attention in self.indexed)
        return self.family.top_k(next(indexer for indexer in indexers if indexer is not None))

    def plan(self, pattern: Pattern, options: Options) -> dict[AttentionModule, LayerPlan]:
        """Raises if a Shared layer would have no source of indices, or a Full layer no indexer weights."""
        source_of = sources(self.layers.indexed, self.layers.short(str(pattern))) if self.indexed else {}
        plans = {x: LayerPlan(x.layer_idx, source_of.get(x.layer_idx), options) for x in self.stack}
        for plan in plans.values():
            if plan.is_full and (fault := self._faults[plan.layer]):
                raise ValueError(f"layer {plan.layer} {fault}")

        for attention in self.standalone:
            layer, selects = attention.layer_idx, self.family.uses_indexer(attention)
            if self.family.is_dense and self.decoder is None:
                raise ValueError("a dense model's layers cannot be patched on their own; patch the whole model")
            if not selects or self.family.indexer(attention) is not None:
                plans[attention] = LayerPlan(layer, layer if selects else None, options)
            elif self.decoder is None:  # beside a decoder, it is a layer that the config has cut off
                raise ValueError(f"layer {layer} is Shared, but on its own it has neither an indexer nor a source")
        return plans

    def fullest_pattern(self) -> Pattern:
        """F for every layer that has indexer weights."""
        first = self.layers.indexed[0]
        if fault := self._faults[first]:
            raise ValueError(f"layer {first} {fault}")
        return placed("".join("S" if fault else "F" for fault in self._faults.values()), self.layers)

    @functools.cached_property
    def _faults(self) -> dict[int, str | None]:
        """For each indexer layer, why it cannot be Full."""
        provenance = Provenance(self.source)

        def fault(attention: AttentionModule) -> str | None:
            if (indexer := self.family.indexer(attention)) is None:
                return None if self.family.is_dense else _NO_WEIGHTS
            return None if provenance.was_loaded(attention, indexer) else _RANDOM_WEIGHTS

        return {attention.layer_idx: fault(attention) for attention in self.indexed}


def find_layout(model: object) -> ModelLayout:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a transformers model, not {type(model).__name__}")
    modules: list[Any] = list(model.modules())
    found = {module: family for module in modules if (family := _family_of(module))}
    # Beside a DSA model, a dense one is a draft model or an encoder.
    found = {module: family for module, family in found.items() if not family.is_dense} or found
    if not found:
        model_type = getattr(getattr(model, "config", None), "model_type", type(model).__name__)
        raise ValueError(
            families.refusal(model_type)
            or f"this {model_type} model does not use the attention class of transformers, which is the one supported"
        )

    stacks = {module: stack for module in modules if (stack := [x for x in _attentions_run_by(module) if x in found])}
    if len(stacks) > 1 or len(set(map(type, found))) > 1:
        raise ValueError("model holds more than one DSA model; patch each of them")
    decoder, stack = next(iter(stacks.items()), (None, []))
    first, family = next(iter(found.items()))
    if family.needs_indexer and not any(map(family.uses_indexer, found)):
        lacks = "that sees the whole context, since all slide" if family.is_dense else "with a DSA indexer"
        raise ValueError(f"this {first.config.model_type} model has no layer {lacks}")
    source = next((name for module in modules if (name := vars(module).get("name_or_path"))), "")
    standalone = [module for module in found if module not in stack]
    return ModelLayout(family, first.config, decoder, stack, standalone, source)


def _family_of(module: nn.Module) -> Family | None:
    """The family whose stock attention class this module has. Subclasses and remote code may compute anything."""
    kind = type(module)
    if not kind.__module__.startswith("transformers.models."):
        return None
    family = families.FAMILIES.get(kind.__module__.split(".")[2])
    return family if family is not None and kind.__name__ == family.attention_class else None


def _attentions_run_by(module: nn.Module) -> list[Any]:
    layers = dict(module.named_children()).get("layers")
    config: Any = getattr(module, "config", None)
    if not isinstance(layers, nn.ModuleList) or not hasattr(config, "num_hidden_layers"):
        return []
    return [getattr(layer, "self_attn", None) for layer in layers[: config.num_hidden_layers]]
