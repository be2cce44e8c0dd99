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
from indexcache.attention.sharing import PASS, ForwardPass
from indexcache.hf.compat import refuse_output_attentions, stock_implementation
from indexcache.hf.dense.dense_decoder import DenseDecoder
from indexcache.hf.dsa.dsa_decoder import DsaDecoder
from indexcache.hf.fast_cpu import decode_step
from indexcache.hf.fast_cpu.replacements import replace_modules
from indexcache.hf.layout import ModelLayout, find_layout
from indexcache.hf.overrides import Overrides, current_forward
from indexcache.hf.training import STEP, LossLog, TrainingStep, require_indexer_weights
from indexcache.pattern import Pattern, placed
from indexcache.pattern import config as config_keys
from indexcache.protocols import AttentionModule, Decoder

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

    def __repr__(self) -> str:
        installation = self._installation
        return f"<Patch with pattern {self.pattern} and top_k={installation.layout.top_k(installation.options)}>"


class Installation:
    layout: ModelLayout
    pattern: Pattern
    options: Options
    plans: dict[AttentionModule, LayerPlan]

    def __init__(self) -> None:
        self.handle = Patch(self)
        self.loss_log = LossLog()
        self._overrides = Overrides()
        self._is_applied = False
        self._hook_factories: dict[int, HookFactory] = {}  # by thread

    @property
    def is_hooked(self) -> bool:
        """On this thread."""
        return threading.get_ident() in self._hook_factories

    def apply(
        self, model: Any, layout: ModelLayout, pattern: Pattern, options: Options, plans: dict[Any, LayerPlan]
    ) -> None:
        self.layout, self.options, self.plans = layout, options, plans
        self.pattern = placed(pattern, layout.layers) if layout.indexed else pattern
        self._kind = DenseDecoder(layout) if layout.family.is_dense else DsaDecoder(layout)
        self._is_applied = True
        for attention in plans:
            self._overrides.attribute(attention, _ATTRIBUTE, self)
        self._kind.install(model, plans, self._overrides)
        self._speed_up_the_rest(model)
        if layout.decoder is None:
            return
        self._overrides.forward(layout.decoder, self._run_decoder, current_forward(layout.decoder))
        if options.indexer_loss:
            with_head = layout.with_head(model)
            self._overrides.forward(with_head, self._run_model, current_forward(with_head))
        for module in layout.holders(model) if layout.indexed else ():
            self._overrides.attribute(module, "save_pretrained", functools.partial(self._save, module))

    def remove(self) -> None:
        if self._is_applied:
            self._kind.remove()
        self._overrides.restore()
        self._is_applied = False  # accelerate may keep a replaced forward, and put it back later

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

    def prepare(self, tokens: Tensor, kwargs: dict[str, Any], layers: range | None = None) -> None:
        """Checks the decoder's arguments, and readies them for `layers`, or for all. `tokens` is [B,T,...]."""
        refuse_output_attentions(self.layout.config, kwargs)
        if not torch.compiler.is_compiling():
            stock_implementation(self.layout.config)
        self._kind.prepare(tokens, kwargs, layers)

    def run(self, forward: Callable[..., Any], kwargs: dict[str, Any], current: ForwardPass) -> Any:
        """Calls a forward of the decoder with arguments that `prepare` has seen."""
        return self._kind.run(forward, {**kwargs, PASS: current})

    def stated_config(self) -> dict[str, Any]:
        """The config keys under which a saved model is patched as this one is."""
        family, options = self.layout.family, self.options
        keys = self.pattern.to_config()
        if options.top_k is not None:
            keys |= family.top_k_keys(self.layout.config, options.top_k)
        if family.is_dense:
            keys |= {SINK_KEY: options.sink_tokens, LOCAL_KEY: options.local_tokens}
        return keys

    def _speed_up_the_rest(self, model: Any) -> None:
        layout, backend = self.layout, self.options.backend
        roots: list[Any] = layout.standalone if layout.decoder is None else [layout.decoder]
        head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
        for root in [*roots, head] if isinstance(head, nn.Module) else roots:
            replace_modules(root, backend, self._overrides)
            decode_step.replace_layers(root, backend, self._overrides)

    @property
    def _adds_loss(self) -> bool:
        return self._is_applied and self.options.indexer_loss > 0

    def _run_model(self, model: nn.Module, stock: Callable[..., Any], **kwargs: Any) -> Any:
        wants_loss = torch.is_grad_enabled() or kwargs.get("labels") is not None
        if not (self._adds_loss and self.layout.whole_decoder.training and wants_loss) or STEP in kwargs:
            return stock(**kwargs)
        return TrainingStep(self.layout, self.plans, self.options).run(model, stock, self.loss_log, kwargs)

    def _run_decoder(self, decoder: Decoder, stock: Callable[..., Any], **kwargs: Any) -> Any:
        tokens = kwargs.get("input_ids") if kwargs.get("inputs_embeds") is None else kwargs["inputs_embeds"]
        if tokens is None or not self._is_applied:
            return stock(**kwargs)  # which says if something is missing
        if not tokens.numel():
            raise ValueError(f"the model needs at least one token, but its input has shape {list(tokens.shape)}")
        step: TrainingStep | None = kwargs.pop(STEP, None)
        self.prepare(tokens, kwargs)

        hook = None
        if self._hook_factories and (factory := self._hook_factories.get(threading.get_ident())):
            self.layout.add_cache(kwargs)
            kwargs.pop("logits_to_keep", None)  # with which a decoder may run some layers for only the last tokens
            hook = factory(kwargs)
        if self._adds_loss and step is None and hook is None and decoder.training and torch.is_grad_enabled():
            warnings.warn("indexer_loss is added by the whole model, so the decoder alone leaves it out", stacklevel=1)
        current = ForwardPass(hook if step is None else step.hook(hook), keep_all=torch.is_grad_enabled())
        output = self.run(stock, kwargs, current)
        current.hook.finish()
        if step is not None:
            step.finish(output)
        return output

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
    stock_implementation(layout.config)
    plans = layout.plan(pattern, options)
    if options.indexer_loss:
        require_indexer_weights(layout)
        layout.with_head(model)  # raises if there is none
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
