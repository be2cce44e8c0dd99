"""Dense models of Llama's shape. They have no indexer, so their own queries and keys serve as one."""

from __future__ import annotations

from typing import TYPE_CHECKING

from indexcache.families.base_family import ConfigKeys, layers_where
from indexcache.families.grouped_family import GroupedFamily

if TYPE_CHECKING:
    from indexcache.protocols import AttentionModule, Config, IndexerModule

_LAYER_KEYS = ("layer_types", "sliding_window", "use_sliding_window", "max_position_embeddings")


class Dense(GroupedFamily):
    adapter = "dense"
    is_dense = True

    def __init__(self, model_type: str, attention_class: str, *, in_vllm: bool = False) -> None:
        self.model_type, self.attention_class = model_type, attention_class
        self.engines_share = in_vllm  # through our plugin

    def indexed_layers(self, keys: ConfigKeys, depth: int) -> list[int]:
        """Those that see the whole context."""
        if "layer_types" in keys:
            return layers_where(keys, "layer_types", "full_attention", depth)
        window = keys.get("sliding_window") if keys.get("use_sliding_window", True) else None
        slides = window is not None and window < keys.get("max_position_embeddings", window + 1)
        return [] if slides else list(range(depth))

    def uses_indexer(self, attention: AttentionModule) -> bool:
        keys = {name: value for name in _LAYER_KEYS if (value := getattr(attention.config, name, None)) is not None}
        return attention.layer_idx in self.indexed_layers(keys, attention.layer_idx + 1)

    def indexer(self, attention: AttentionModule) -> IndexerModule | None:
        return None

    def top_k_step(self, config: Config) -> int:
        return 1
