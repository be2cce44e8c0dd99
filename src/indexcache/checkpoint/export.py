"""Saving a model as a stock checkpoint that states its pattern."""

import json
from pathlib import Path
from typing import Any

from indexcache.files import new_folder, read_json_object
from indexcache.hf.layout import find_layout
from indexcache.pattern import Pattern, with_pattern
from indexcache.protocols import LanguageModel, Tokenizer


def save_shared(
    model: LanguageModel, pattern: Pattern, out: Path, tokenizer: Tokenizer | None = None, top_k: int | None = None
) -> None:
    """Shared layers lose their indexers, but for families in which stock would run random ones in their place."""
    layout = find_layout(model)
    letters = zip(layout.indexed, layout.layers.short(str(pattern)), strict=True)
    shared: list[Any] = [attention for attention, letter in letters if letter == "S" and layout.family.stock_shares]
    dropped = {attention: attention.indexer for attention in shared}
    with new_folder(out) as folder:
        try:
            for attention in dropped:
                attention.indexer = None
            model.save_pretrained(folder)
        finally:
            for attention, indexer in dropped.items():
                attention.indexer = indexer
        config = with_pattern(read_json_object(folder / "config.json"), pattern)
        if top_k is not None:
            (config.get("text_config") or config).update(layout.family.top_k_keys(layout.config, top_k))
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
