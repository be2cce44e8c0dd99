"""Giving a DSA model's layers their forwards, and its decoder masks that are no [T,S] tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from indexcache.attention.plan import LayerPlan
from indexcache.attention.sharing import PASS
from indexcache.hf.dsa import adapter_for
from indexcache.hf.layout import ModelLayout
from indexcache.hf.masks import MaskInputs
from indexcache.hf.overrides import Overrides
from indexcache.hf.packing import Packing, prepare_packing
from indexcache.protocols import AttentionModule, Cache, Config


class DsaDecoder:
    def __init__(self, layout: ModelLayout) -> None:
        self._layout, self._adapter = layout, adapter_for(layout.family)

    def install(self, model: nn.Module, plans: dict[AttentionModule, LayerPlan], overrides: Overrides) -> None:
        for attention, plan in plans.items():
            for module, forward in self._adapter.forwards(attention).items():
                if module is not None:
                    overrides.forward(module, forward, plan)
        for module in self._layout.holders(model):
            if hasattr(type(module), "prepare_inputs_for_generation"):
                # With a static cache, generate makes the masks itself, and a sliding one would be dense.
                overrides.attribute(module, "create_masks_for_generate", self._masks)

    def remove(self) -> None:
        """The overrides were all."""

    def prepare(self, tokens: Tensor, kwargs: dict[str, Any], layers: range | None) -> None:
        """Puts in our masks for `layers`, or for all, unless `generate` has."""
        import transformers

        decoder, config, cache = self._layout.whole_decoder, self._layout.config, kwargs.get("cache")
        if cache is not None and not isinstance(cache, transformers.Cache):
            raise ValueError("generate_batch and its paged cache have no room for an indexer's keys; use generate")
        if isinstance(kwargs.get("attention_mask"), dict):
            return
        _check_padding(kwargs.get("attention_mask"))
        packing = prepare_packing(tokens, kwargs)
        if packing is not None and not self._layout.family.takes_packed:
            raise ValueError(
                f"{config.model_type} cannot keep packed sequences apart; pad them instead of marking "
                "them by cu_seq_lens_q, seq_idx or position_ids that start again"
            )
        if layers is None:
            self._layout.add_cache(kwargs)  # whose layers give the masks their sizes
        like = torch.empty((*tokens.shape[:2], 0), dtype=decoder.dtype, device=tokens.device)
        given = {name: kwargs.get(name) for name in ("attention_mask", "cache", "position_ids")}
        kwargs["attention_mask"] = self._masks(config, like, **given, packing=packing, layers=layers)

    def run(self, forward: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
        counts = kwargs["attention_mask"].get("indexed_attention")
        tokens = kwargs["input_ids"] if kwargs.get("inputs_embeds") is None else kwargs["inputs_embeds"]
        if isinstance(counts, Tensor) and tokens.shape[1] == 1 and not torch.compiler.is_compiling():
            kwargs[PASS].positions(counts, 1)  # ahead of a decode step's layers, which all use them
        return forward(**kwargs)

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
        return self._adapter.masks(inputs, layers or range(config.num_hidden_layers))


def _check_padding(mask: Tensor | None) -> None:
    if mask is not None and mask.dim() != 2:
        raise ValueError(f"attention_mask must be a [batch, tokens] padding mask, not {list(mask.shape)}")
