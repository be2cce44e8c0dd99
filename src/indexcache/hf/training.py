"""`patch(..., indexer_loss=...)`: adding the indexers' loss to that of a transformers model."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from indexcache.attention.hooks import Hook
from indexcache.attention.indexer_loss import IndexerLoss
from indexcache.attention.plan import LayerPlan, Options, teachers
from indexcache.hf.layout import ModelLayout
from indexcache.protocols import AttentionModule

STEP = "indexcache_training_step"  # the keyword under which a TrainingStep travels from the model to its decoder

_IGNORED = -100  # as a label


class LossLog:
    """Sums over the passes since it was last read. They stay on their device until then."""

    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}  # by name: the summed loss, and the number of tokens

    def add(self, name: str, summed: Tensor, tokens: Tensor) -> None:
        entry = torch.stack([summed.detach().float(), tokens.to(summed.device)])
        self._sums[name] = self._sums[name] + entry if name in self._sums else entry

    def take(self) -> dict[str, float]:
        sums, self._sums = self._sums, {}
        return {name: float(entry[0] / entry[1].clamp_min(1)) for name, entry in sums.items()}


class TrainingStep:
    """One call of a model in training mode."""

    def __init__(self, layout: ModelLayout, plans: dict[AttentionModule, LayerPlan], options: Options) -> None:
        self._layout, self._options = layout, options
        self._plans = {attention: plans[attention] for attention in layout.indexed}
        self._labelled: Tensor | None = None
        self._hook: IndexerLoss | None = None
        self._summed_kl: Tensor | None = None

    def run(self, model: Any, forward: Callable[..., Any], log: LossLog, kwargs: dict[str, Any]) -> Any:
        """The model's output, with the multiple of the KL added to its loss. Without labels, that is its loss."""
        if kwargs.get("cache") is not None:
            raise ValueError("indexer_loss takes whole samples and no cache; call model.eval() to decode")
        if torch.is_grad_enabled():
            self._require_trainable()
        self._labelled, return_dict = _labelled(kwargs), kwargs.pop("return_dict", None)
        try:
            output = forward(**{**kwargs, "use_cache": False, "return_dict": True, STEP: self})
            summed_kl, hook = self._summed_kl, self._hook
        finally:
            self._summed_kl = None
            if self._hook is not None:
                self._hook.forget_graph()
        if hook is None or summed_kl is None:
            raise ValueError(f"{type(model).__name__} hands its decoder no keywords, so it cannot have an indexer_loss")

        # Under gradient accumulation, both losses are divided by the labels of all the batches.
        items = kwargs.get("num_items_in_batch")
        items = torch.as_tensor(hook.tokens.clamp_min(1) if items is None else items).to(summed_kl.device).reshape(())
        loss = summed_kl * (self._options.indexer_loss / items)
        log.add("indexer_loss", summed_kl, hook.tokens)
        if output.loss is not None:
            log.add("lm_loss", output.loss.to(items.device) * items, hook.tokens)
            loss = output.loss + loss.to(output.loss.device)
        _warn_if_ignored(loss, output.logits)
        output = type(output)(**{**output, "loss": loss})
        return output if (model.config.return_dict if return_dict is None else return_dict) else output.to_tuple()

    def hook(self, inner: Hook | None) -> Hook:
        """For the decoder's pass."""
        self._hook = IndexerLoss(
            teachers(self._plans.values()),
            dense=self._options.indexer_warmup,
            learns=torch.is_grad_enabled(),
            is_sharded=_is_sharded(self._layout.decoder),
            labelled=self._labelled,
            inner=inner,
        )
        return self._hook

    def finish(self, decoder_output: Any) -> None:
        assert self._hook is not None
        decoder_output.last_hidden_state, self._summed_kl = self._hook.summed(decoder_output.last_hidden_state)

    def _require_trainable(self) -> None:
        indexers: list[Any] = [self._layout.family.indexer(x) for x, plan in self._plans.items() if plan.is_full]
        for indexer in indexers:
            if not has_adapter(indexer) and any(map(_is_quantised, indexer.modules())):
                raise ValueError(
                    f"layer {indexer.layer_idx}'s indexer is quantised or streamed, so indexer_loss cannot change it; "
                    "put LoRA on its linear layers, or use indexcache.distill, which turns them into floats"
                )
        if not any(weight.requires_grad for indexer in indexers for weight in indexer.parameters()):
            raise ValueError(
                "indexer_loss has nothing to train, since every Full layer's indexer is frozen; "
                "call requires_grad_() on them, or name their linear layers in LoRA's target_modules"
            )


def require_indexer_weights(layout: ModelLayout) -> None:
    indexers: list[Any] = [x for x in map(layout.family.indexer, layout.indexed) if x is not None]
    parts = [part for indexer in indexers for part in indexer.modules()]
    if layout.indexed and not any(isinstance(part, nn.Linear) or list(part.parameters()) for part in parts):
        raise ValueError(
            f"{layout.config.model_type} selects with its own queries and keys, so it has no indexer weights to train; "
            "search finds its best pattern"
        )


def has_adapter(root: nn.Module) -> bool:
    """One of PEFT's, such as LoRA."""
    return any(hasattr(type(module), "get_base_layer") for module in root.modules())


def _is_quantised(module: nn.Module) -> bool:
    """`load` gives such a layer an empty weight, and other libraries one of integers or FP8."""
    if not isinstance(module, nn.Linear):
        return False
    weight = getattr(module, "weight", None)
    return weight is None or weight.element_size() == 1 or not weight.is_floating_point() or hasattr(module, "as_plain")


def _labelled(kwargs: dict[str, Any]) -> Tensor | None:
    """[B,T]: the tokens that the language-model loss counts, as `Trainer` does."""
    if (shifted := kwargs.get("shift_labels")) is not None:
        return shifted != _IGNORED
    if (labels := kwargs.get("labels")) is None:
        return None
    labelled = labels != _IGNORED
    labelled[:, 0] = False
    return labelled


def _is_sharded(decoder: Any) -> bool:
    """Whether the layers' weights are whole only during their own forward and backward passes."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    from transformers.distributed.fsdp import is_fsdp_managed_module
    from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

    modules: Iterable[nn.Module] = decoder.modules()
    return is_deepspeed_zero3_enabled() or any(map(is_fsdp_managed_module, modules))


def _warn_if_ignored(loss: Tensor, logits: Tensor | None) -> None:
    """A trainer that makes its own loss from the logits would otherwise leave the indexers untrained, silently."""
    if logits is None or not (loss.requires_grad and logits.requires_grad):
        return
    reached: list[bool] = []

    def check(grad: Tensor) -> None:
        if not reached:  # the loss was made later, so its gradient comes first
            warnings.warn("the indexers learn nothing unless the model's output.loss is added to yours", stacklevel=1)

    loss.register_hook(lambda grad: reached.append(True))
    logits.register_hook(check)
