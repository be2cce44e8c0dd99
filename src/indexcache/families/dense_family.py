"""Dense models of any architecture. They have no indexer, so their own queries and keys serve as one."""

from indexcache.families.base_family import ConfigKeys, Family, listed
from indexcache.protocols import AttentionModule, Config, IndexerModule

# "attention" is how some published configs spell the first, and "hybrid" has a recurrent part beside it.
_SEE_EVERYTHING = ("full_attention", "attention", "hybrid")


class Dense(Family):
    is_dense = True
    letter_for_every_layer = False
    note = "One letter for each layer that sees the whole context."

    def __init__(self, model_type: str) -> None:
        self.model_type = model_type

    def indexed_layers(self, keys: ConfigKeys, depth: int) -> list[int]:
        """Those that see the whole context."""
        if "layer_types" in keys:
            return [layer for layer, kind in enumerate(listed(keys, "layer_types")[:depth]) if kind in _SEE_EVERYTHING]
        window = keys.get("sliding_window") if keys.get("use_sliding_window", True) else None
        slides = window is not None and window < keys.get("max_position_embeddings", window + 1)
        return [] if slides else list(range(depth))

    def indexer(self, attention: AttentionModule) -> IndexerModule | None:
        return None

    def top_k_step(self, config: Config) -> int:
        return 1

    def kv_source(self, config: Config, layer: int) -> int:
        """The last layers of some models read the cache of the latest earlier one of their type."""
        owners = config.num_hidden_layers - getattr(config, "num_kv_shared_layers", 0)
        if layer < owners:
            return layer
        return max(owner for owner in range(owners) if config.layer_types[owner] == config.layer_types[layer])
