"""Finding a model's attention layers, and planning each one's part in a pattern."""

import functools
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from indexcache import families
from indexcache.attention.plan import LayerPlan, Options, sources
from indexcache.families.base_family import Family
from indexcache.hf.provenance import Provenance
from indexcache.pattern import Pattern, placed
from indexcache.pattern.config import Layers, read_config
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

    @property
    def whole_decoder(self) -> Decoder:
        assert self.decoder is not None
        return self.decoder

    @property
    def decoder_layers(self) -> list[nn.Module]:
        return _layers_run_by(self.whole_decoder)

    @property
    def input_device(self) -> torch.device:
        device = self.whole_decoder.get_input_embeddings().weight.device
        return torch.device("cpu") if device.type == "meta" else device

    def holders(self, model: nn.Module) -> list[Any]:
        """The transformers models around the decoder, outermost first: no vision tower, and no adapter's wrapper."""
        from transformers import PreTrainedModel

        models = (module for module in model.modules() if isinstance(module, PreTrainedModel))
        return [module for module in models if any(part is self.decoder for part in module.modules())]

    def with_head(self, model: nn.Module) -> Any:
        """The outermost of the `holders` that makes logits, and so the loss."""
        for module in self.holders(model):
            if module.get_output_embeddings() is not None:
                return module
        raise ValueError("this needs a whole model with a language-model head; load it with AutoModelForCausalLM")

    def add_cache(self, kwargs: dict[str, Any]) -> None:
        """Gives the decoder's arguments the cache that it would make itself."""
        from transformers import DynamicCache

        decoder = self.whole_decoder
        use_cache = self.config.use_cache if kwargs.get("use_cache") is None else kwargs["use_cache"]
        recomputes = getattr(decoder, "gradient_checkpointing", False) and decoder.training and torch.is_grad_enabled()
        if use_cache and not recomputes and kwargs.get("cache") is None:
            kwargs["cache"] = DynamicCache(config=decoder.config)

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
    source = next((name for module in modules if (name := vars(module).get("name_or_path"))), "")
    source = str(vars(model).get("source_folder", source))  # `load` knows which commit it read
    if not found:  # beside a DSA model, a dense one is a draft model or an encoder
        return _dense_layout(model, source)

    stacks = {module: stack for module in modules if (stack := [x for x in _attentions_run_by(module) if x in found])}
    if len(stacks) > 1 or len(set(map(type, found))) > 1:
        raise ValueError("model holds more than one DSA model; patch each of them")
    decoder, stack = next(iter(stacks.items()), (None, []))
    first, family = next(iter(found.items()))
    if family.needs_indexer and not any(map(family.uses_indexer, found)):
        raise ValueError(f"this {first.config.model_type} model has no layer with a DSA indexer")
    standalone = [module for module in found if module not in stack]
    return ModelLayout(family, first.config, decoder, stack, standalone, source)


def _family_of(module: nn.Module) -> Family | None:
    """The family whose stock attention class this module has. Subclasses and remote code may compute anything."""
    kind = type(module)
    if not kind.__module__.startswith("transformers.models."):
        return None
    family = families.FAMILIES.get(kind.__module__.split(".")[2])
    return family if family is not None and kind.__name__ == family.attention_class else None


def _dense_layout(model: nn.Module, source: str) -> ModelLayout:
    decoder = _text_decoder(model)
    keys, layers = read_config(decoder.config), _layers_run_by(decoder)
    family, name = families.by_config(keys), keys["model_type"]
    if not family.is_dense:
        stock_only = f"this {name} model does not use the attention class of transformers, which is the one supported"
        raise ValueError(families.refusal(keys) or stock_only)
    attentions = [[part for part in layer.modules() if _is_self_attention(part)] for layer in layers]
    if not any(attentions):
        raise ValueError(f"this {name} model has no layer that calls the attention function of transformers")
    if keys.get("is_causal") is False or not any(getattr(x, "is_causal", True) for own in attentions for x in own):
        raise ValueError(f"this {name} model attends in both directions, and sparse attention is causal")
    indexed = family.indexed_layers(keys, len(layers))
    if not indexed:
        raise ValueError(f"this {name} model has no layer that sees the whole context, since all slide or recur")
    causal = {layer: [x for x in attentions[layer] if getattr(x, "is_causal", True)] for layer in indexed}
    if any([getattr(x, "layer_idx", None) for x in own] != [layer] for layer, own in causal.items()):
        raise ValueError(f"this {name} model does not have one attention module for each layer that its config lists")
    stack: list[Any] = [own[0] for own in causal.values()]
    return ModelLayout(family, decoder.config, decoder, stack, [], source)


def _text_decoder(model: nn.Module) -> Any:
    from transformers import PreTrainedModel

    models: list[Any] = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    if not models:
        raise ValueError(
            f"{type(model).__name__} is not supported: it holds no transformers model and no DSA layer. "
            "A dense model's layers cannot be patched on their own"
        )
    config = models[0].config
    if config.is_encoder_decoder:
        raise ValueError(f"this {config.model_type} model has an encoder, and only decoders are supported")
    text_type = config.get_text_config().model_type
    decoders = [x for x in models if x.config.model_type == text_type and _layers_run_by(x)]
    if len(decoders) != 1:
        raise ValueError(f"this {config.model_type} model does not have one decoder that holds a list of its layers")
    return decoders[0]


def _is_self_attention(module: nn.Module) -> bool:
    """Whether it looks up transformers' attention function. hf/trial.py shows whether it then calls ours."""
    forwards = (inspect.unwrap(vars(kind)["forward"]) for kind in type(module).__mro__ if "forward" in vars(kind))
    looks_up = any("ALL_ATTENTION_FUNCTIONS" in forward.__code__.co_names for forward in forwards)
    return looks_up and not getattr(module, "is_cross_attention", False)


def _attentions_run_by(module: nn.Module) -> list[Any]:
    return [getattr(layer, "self_attn", None) for layer in _layers_run_by(module)]


def _layers_run_by(module: Any) -> list[nn.Module]:
    """A decoder may hold more, for multi-token prediction."""
    depth = getattr(getattr(module, "config", None), "num_hidden_layers", None)
    lists = (module._modules.get(name) for name in ("layers", "h", "blocks"))
    return next((list(x)[:depth] for x in lists if isinstance(x, nn.ModuleList) and depth is not None), [])
