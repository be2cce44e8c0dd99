"""Qwen's indexer models: linear attention between the indexed layers, and indexer keys that are means of tokens."""

from indexcache.families.base_family import ConfigKeys, listed
from indexcache.families.grouped_family import GroupedFamily
from indexcache.protocols import AttentionModule, Config, GroupedModule, IndexerModule, Tensor


class Qwen4(GroupedFamily):
    adapter = "qwen4"
    takes_packed = False  # its linear-attention layers carry their state along the whole row
    top_k_key = "indexer_budget"
    miniature_keys = {"indexer_budget": 8, "indexer_n_heads": 24}

    def __init__(self, model_type: str, attention_class: str) -> None:
        self.model_type, self.attention_class = model_type, attention_class

    def indexed_layers(self, keys: ConfigKeys, depth: int) -> list[int]:
        """Published configs call them full_attention, or give only their interval."""
        if "layer_types" in keys:
            return [
                layer for layer, kind in enumerate(listed(keys, "layer_types")[:depth]) if kind != "linear_attention"
            ]
        interval = keys.get("full_attention_interval", 4)
        return list(range(interval - 1, depth, interval))

    def top_k(self, indexer: IndexerModule) -> int:
        return indexer.token_budget

    def dense_length(self, config: Config, top_k: int) -> int:
        return top_k + config.indexer_compress_ratio - 1  # the unfinished group comes on top

    def residual_width(self, config: Config) -> int:
        return config.hidden_size * config.hc_count

    def uses_indexer(self, attention: AttentionModule) -> bool:
        return True  # linear attention has a class of its own

    def query(self, attention: GroupedModule, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
        heads, gate = attention.q_proj(hidden).unflatten(-1, (-1, 2 * attention.head_dim)).chunk(2, -1)
        return attention.q_norm(heads), gate.sigmoid()
