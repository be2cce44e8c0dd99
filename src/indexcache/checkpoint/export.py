"""Saving a model as a stock checkpoint that states its pattern."""

import copy
from pathlib import Path
from typing import Any

from torch import nn

from indexcache.checkpoint.rewrite import plan_rewrite, write_json
from indexcache.checkpoint.stand_ins import StoredLinear
from indexcache.files import new_folder, read_json_object
from indexcache.hf.layout import find_layout
from indexcache.hf.training import has_adapter
from indexcache.pattern import Pattern, with_pattern
from indexcache.protocols import AttentionModule, LanguageModel, Tokenizer


def save_shared(
    model: LanguageModel, pattern: Pattern, out: Path, tokenizer: Tokenizer | None = None, top_k: int | None = None
) -> None:
    """Shared layers lose their indexers, but for families in which stock would run random ones in their place."""
    model = _with_merged_adapters(model)
    layout = find_layout(model)
    letters = zip(layout.indexed, layout.layers.short(str(pattern)), strict=True)
    shared = [attention for attention, letter in letters if letter == "S" and layout.family.stock_shares]
    with new_folder(out) as folder:
        if rewrite := plan_rewrite(model, without=[attention.indexer for attention in shared]):
            rewrite.write(folder)
        else:
            _save_whole(model, shared, folder)
            if tokenizer is not None:
                tokenizer.save_pretrained(folder)
        config = with_pattern(read_json_object(folder / "config.json"), pattern)
        if top_k is not None:
            (config.get("text_config") or config).update(layout.family.top_k_keys(layout.config, top_k))
        write_json(folder / "config.json", config)


def _with_merged_adapters(model: Any) -> Any:
    """A stock model that computes what one with PEFT's adapters does. It shares the weights that have no adapter."""
    if not has_adapter(model):
        return model
    inner = next(module for module in model.modules() if hasattr(type(module), "base_model_prefix"))
    adapted = {x for module in inner.modules() if _is_adapter(module) for x in module.parameters()}
    merged = copy.deepcopy(inner, {id(x): x for x in inner.parameters() if x not in adapted})
    while name := next((name for name, module in merged.named_modules() if _is_adapter(module)), None):
        adapter = merged.get_submodule(name)
        if type(base := getattr(adapter, "base_layer", None)) is StoredLinear:
            adapter.base_layer = base.as_plain(base.matrix().clone())
        if hasattr(type(adapter), "unload_and_optionally_merge_module"):
            plain = adapter.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
        else:
            adapter.merge()
            plain = adapter.get_base_layer()
        merged.set_submodule(name, plain)
    vars(merged).pop("_hf_peft_config_loaded", None)  # or it would save only adapters
    return merged


def _is_adapter(module: nn.Module) -> bool:
    return hasattr(type(module), "get_base_layer") or hasattr(type(module), "unload_and_optionally_merge_module")


def _save_whole(model: LanguageModel, shared: list[AttentionModule], folder: Path) -> None:
    dropped: dict[Any, object] = {attention: attention.indexer for attention in shared}
    try:
        for attention in dropped:
            attention.indexer = None
        model.save_pretrained(folder)
    finally:
        for attention, indexer in dropped.items():
            attention.indexer = indexer
