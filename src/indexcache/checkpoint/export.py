"""Saving a model as a stock checkpoint that states its pattern."""

from pathlib import Path
from typing import Any

from indexcache.checkpoint.rewrite import plan_rewrite, write_json
from indexcache.files import new_folder, read_json_object
from indexcache.hf.layout import find_layout
from indexcache.pattern import Pattern, with_pattern
from indexcache.protocols import AttentionModule, LanguageModel, Tokenizer


def save_shared(
    model: LanguageModel, pattern: Pattern, out: Path, tokenizer: Tokenizer | None = None, top_k: int | None = None
) -> None:
    """Shared layers lose their indexers, but for families in which stock would run random ones in their place."""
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


def _save_whole(model: LanguageModel, shared: list[AttentionModule], folder: Path) -> None:
    dropped: dict[Any, object] = {attention: attention.indexer for attention in shared}
    try:
        for attention in dropped:
            attention.indexer = None
        model.save_pretrained(folder)
    finally:
        for attention, indexer in dropped.items():
            attention.indexer = indexer
