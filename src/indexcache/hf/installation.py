"""A patch in force on one model: its overrides, its plan, and the start of each forward pass."""

import contextlib
import copy
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from indexcache.attention.hooks import Hook
from indexcache.attention.plan import LOCAL_KEY, SINK_KEY, LayerPlan, Options
from indexcache.attention.sharing import ForwardPass
from indexcache.hf.dsa.base_adapter import PASS, refuse_output_attentions
from indexcache.hf.fast_cpu.replacements import replace_modules
from indexcache.hf.layout import ModelLayout, find_layout
from indexcache.hf.masks import MaskInputs
from indexcache.hf.overrides import Overrides, current_forward
from indexcache.hf.packing import Packing, find_packing
from indexcache.hf.training import STEP, LossLog, TrainingStep, language_model
from indexcache.pattern import Pattern, placed
from indexcache.pattern import config as config_keys
from indexcache.protocols import AttentionModule, Cache, Config, Decoder

HookFactory = Callable[[dict[str, Any]], Hook]  # makes a pass's hook from the decoder's arguments

_ATTRIBUTE = "_indexcache_patch"  # on each patched attention module


class Patch:
    """What `patch` returns."""

    def __init__(self, installation: "Installation") -> None:
        self._installation = installation

    @property
    def pattern(self) -> Pattern:
        """The pattern in force."""
        return self._installation.pattern

    def take_losses(self) -> dict[str, float]:
        """This process's `lm_loss` and `indexer_loss`, as means over the training passes since the last call.

        The second is the KL itself, before it is multiplied. Both are absent if no pass had an `indexer_loss`.
        """
        return self._installation.loss_log.take()

    def remove(self) -> None:
        """Restores the model exactly. Calling it again does nothing."""
        self._installation.remove()


class Installation:
    layout: ModelLayout
    pattern: Pattern
    options: Options
    plans: dict[AttentionModule, LayerPlan]

    def __init__(self) -> None:
        self.handle = Patch(self)
        self.loss_log = LossLog()
        self._overrides = Overrides()
        self._adds_loss = False
        self._hook_factories: dict[int, HookFactory] = {}  # by thread

    @property
    def decoder(self) -> Decoder:
        assert self.layout.decoder is not None
        return self.layout.decoder

    @property
    def is_hooked(self) -> bool:
        """On this thread."""
        return threading.get_ident() in self._hook_factories

    def apply(
        self, model: Any, layout: ModelLayout, pattern: Pattern, options: Options, plans: dict[Any, LayerPlan]
    ) -> None:
        self.layout, self.options, self.plans = layout, options, plans
        self.pattern = placed(pattern, layout.layers) if layout.indexed else pattern
        for attention, plan in plans.items():
            self._overrides.attribute(attention, _ATTRIBUTE, self)
            for module, forward in layout.adapter.forwards(attention):
                self._overrides.forward(module, forward, plan)

        roots: list[Any] = layout.standalone if layout.decoder is None else [layout.decoder.layers]
        head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
        finals = [getattr(layout.decoder, name, None) for name in layout.family.final_modules]
        for root in [*roots, *(x for x in (*finals, head) if isinstance(x, nn.Module))]:
            replace_modules(root, options.backend, self._overrides)
        if layout.decoder is None:
            return
        self._replace_layers()
        self._overrides.forward(layout.decoder, self._run_decoder, current_forward(layout.decoder))
        if options.indexer_loss:
            with_head, self._adds_loss = language_model(model, layout), True
            self._overrides.forward(with_head, self._run_model, current_forward(with_head))
        for module in model.modules():
            if hasattr(type(module), "prepare_inputs_for_generation") and layout.adapter.makes_masks_for(module):
                # With a static cache, generate makes the masks itself, and a sliding one would be dense.
                self._overrides.attribute(module, "create_masks_for_generate", self._masks)
            if layout.indexed and _holds(module, layout):
                self._overrides.attribute(module, "save_pretrained", functools.partial(self._save, module))

    def remove(self) -> None:
        self._overrides.restore()
        self._adds_loss = False  # accelerate may keep the replaced forward, and put it back later

    @contextlib.contextmanager
    def hooked(self, factory: HookFactory) -> Iterator[None]:
        """Gives a hook to each forward pass that this thread makes inside the block."""
        if self.is_hooked:
            raise RuntimeError("this thread is already inside record or replay for this model")
        self._hook_factories[threading.get_ident()] = factory
        try:
            yield
        finally:
            del self._hook_factories[threading.get_ident()]

    def prepare_arguments(self, tokens: Tensor, kwargs: dict[str, Any], layers: range | None = None) -> None:
        """Checks the decoder's arguments, and puts in our masks for `layers`, or for all. `tokens` is [B,T,...]."""
        from transformers import DynamicCache

        decoder = self.decoder
        config: Any = decoder.config
        refuse_output_attentions(config, kwargs)
        self.layout.adapter.check_arguments(config, kwargs)
        is_prepared = self.layout.adapter.is_prepared(kwargs.get("attention_mask"))
        packing = None if is_prepared else self._prepare_packing(tokens, kwargs)
        use_cache = config.use_cache if kwargs.get("use_cache") is None else kwargs["use_cache"]
        recomputes = decoder.gradient_checkpointing and decoder.training and torch.is_grad_enabled()
        if layers is None and use_cache and not recomputes and kwargs.get("cache") is None:
            kwargs["cache"] = DynamicCache(config=config)  # as the decoder would, before it makes the masks
        if not is_prepared:
            like = torch.empty((*tokens.shape[:2], 0), dtype=decoder.dtype, device=tokens.device)
            given = {name: kwargs.get(name) for name in ("attention_mask", "cache", "position_ids")}
            kwargs["attention_mask"] = self._masks(config, like, **given, packing=packing, layers=layers)

    def stated_config(self) -> dict[str, Any]:
        """The config keys under which a saved model is patched as this one is."""
        family, options = self.layout.family, self.options
        keys = self.pattern.to_config()
        if options.top_k is not None:
            keys |= family.top_k_keys(self.layout.config, options.top_k)
        if family.is_dense:
            keys |= {SINK_KEY: options.sink_tokens, LOCAL_KEY: options.local_tokens}
        return keys

    def _prepare_packing(self, tokens: Tensor, kwargs: dict[str, Any]) -> Packing | None:
        """Packed samples get positions of their own, and no cache unless the caller brings one."""
        padding, cache = kwargs.get("attention_mask"), kwargs.get("cache")
        _check_padding(padding)
        if (packing := find_packing(tokens, kwargs)) is None:
            return None
        if not self.layout.family.takes_packed:
            raise ValueError(
                f"{self.layout.config.model_type} cannot keep packed sequences apart; pad them instead of marking "
                "them by cu_seq_lens_q, seq_idx or position_ids that start again"
            )
        if cache is None:
            kwargs["use_cache"] = False
        elif cache.is_compileable or cache.get_seq_length() or len(tokens) > 1 or padding is not None:
            raise ValueError(
                "packed sequences cannot continue a cache, and fill only a dynamic one from one unpadded row"
            )
        if kwargs.get("position_ids") is None:
            kwargs["position_ids"] = packing.position_ids(padding)
        return packing

    def _replace_layers(self) -> None:
        for layer in self.decoder.layers:
            plan = self.plans.get(vars(layer)["_modules"].get("self_attn"))
            if plan and "forward" not in vars(layer) and (forward := self.layout.adapter.layer_forward(layer, plan)):
                self._overrides.attribute(layer, "forward", forward)

    def _run_model(self, model: nn.Module, stock: Callable[..., Any], **kwargs: Any) -> Any:
        wants_loss = torch.is_grad_enabled() or kwargs.get("labels") is not None
        if not (self._adds_loss and self.decoder.training and wants_loss) or STEP in kwargs:
            return stock(**kwargs)
        return TrainingStep(self.layout, self.plans, self.options).run(model, stock, self.loss_log, kwargs)

    def _run_decoder(self, decoder: Decoder, stock: Callable[..., Any], **kwargs: Any) -> Any:
        tokens = kwargs.get("input_ids") if kwargs.get("inputs_embeds") is None else kwargs["inputs_embeds"]
        if tokens is None:
            return stock(**kwargs)  # which says what is missing
        if not tokens.numel():
            raise ValueError(f"the model needs at least one token, but its input has shape {list(tokens.shape)}")
        step: TrainingStep | None = kwargs.pop(STEP, None)
        self.prepare_arguments(tokens, kwargs)

        factory = self._hook_factories.get(threading.get_ident()) if self._hook_factories else None
        hook = None if factory is None else factory(kwargs)
        if self._adds_loss and step is None and hook is None and decoder.training and torch.is_grad_enabled():
            warnings.warn("indexer_loss is added by the whole model, so the decoder alone leaves it out", stacklevel=1)
        current = ForwardPass(hook if step is None else step.hook(hook), keep_all=torch.is_grad_enabled())
        if tokens.shape[1] == 1 and not torch.compiler.is_compiling():
            _find_positions(current, kwargs["attention_mask"])
        output = stock(**kwargs, **{PASS: current})
        current.hook.finish()
        if step is not None:
            step.finish(output)
        return output

    def _masks(
        self,
        config: Config,
        inputs_embeds: Tensor,
        attention_mask: Tensor | None,
        cache: Cache | None,
        position_ids: Tensor | None = None,
        *,
        packing: Packing | None = None,
        layers: range | None = None,
        **unused: Any,
    ) -> Any:
        """Has the signature of transformers' `create_masks_for_generate`."""
        config = config.get_text_config()
        _check_padding(attention_mask)
        inputs = MaskInputs(config, inputs_embeds, attention_mask, cache, position_ids, packing)
        return self.layout.adapter.masks(inputs, layers or range(config.num_hidden_layers))

    def _save(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        """`save_pretrained` of a shallow copy, whose config states the pattern while the model's own is unchanged."""
        twin = copy.copy(model)
        twin.config = copy.deepcopy(model.config)
        text_config = twin.config.get_text_config()
        for key in (*config_keys.SCHEDULE_KEYS, config_keys.INDEXED_LAYERS_KEY):
            vars(text_config).pop(key, None)
        text_config.update(self.stated_config())
        write = vars(model).get("write_checkpoint", type(model).save_pretrained)  # `load` may have left weights on disk
        return write(twin, *args, **kwargs)


def install(model: nn.Module, layout: ModelLayout, pattern: Pattern, options: Options) -> Installation:
    """Patches the model, in place of any earlier patch. One that is refused is left as it was."""
    plans = layout.plan(pattern, options)
    if options.indexer_loss:
        language_model(model, layout)
    earlier = [installation for attention in plans if (installation := vars(attention).get(_ATTRIBUTE))]
    for installation in earlier:
        installation.remove()
    installation = earlier[0] if earlier else Installation()
    installation.apply(model, layout, pattern, options, plans)
    return installation


def existing_installation(layout: ModelLayout) -> Installation | None:
    return vars(layout.stack[0]).get(_ATTRIBUTE)


def installation_of(model: nn.Module) -> Installation:
    """The patch in force on a whole model."""
    layout = find_layout(model)
    if not layout.indexed:
        raise ValueError("model must be a whole DSA model, not one of its layers")
    installation = existing_installation(layout)
    if installation is None or installation.layout.decoder is None:
        raise ValueError("model is not patched; call indexcache.patch(model) first")
    return installation


def _check_padding(mask: Tensor | None) -> None:
    if mask is not None and mask.dim() != 2:
        raise ValueError(f"attention_mask must be a [batch, tokens] padding mask, not {list(mask.shape)}")


def _find_positions(current: ForwardPass, masks: object) -> None:
    """Ahead of a decode step's layers, which all use them."""
    counts = masks.get("indexed_attention") if isinstance(masks, dict) else None
    if isinstance(counts, Tensor):
        current.positions(counts, 1)


def _holds(module: Any, layout: ModelLayout) -> bool:
    """Whether the module is a transformers model around the decoder, unlike a vision tower or an adapter's wrapper."""
    from transformers import PreTrainedModel

    return isinstance(module, PreTrainedModel) and id(layout.decoder) in map(id, module.modules())
