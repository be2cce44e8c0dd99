"""Kolibri 1.1: an indexer with no weights, sliding layers, and layers that read another's keys and values."""

from indexcache.families.base_family import ConfigKeys
from indexcache.families.grouped_family import GroupedFamily
from indexcache.protocols import Config, IndexerModule


class Kolibri11(GroupedFamily):
    model_type = "kolibri1_1"
    attention_class = "Kolibri1_1Attention"
    adapter = "kolibri1_1"
    returns_indices = True
    takes_packed = False
    miniature_keys = {"index_topk": 4, "index_num_heads": 1, "index_num_sink_tokens": 1, "index_num_local_tokens": 2}

    def indexed_layers(self, keys: ConfigKeys, depth: int) -> list[int]:
        return super().indexed_layers(keys, depth) if "layer_types" in keys else list(range(4, depth, 5))

    def top_k(self, indexer: IndexerModule) -> int:
        return indexer.topk

    def top_k_step(self, config: Config) -> int:
        return 1

    def dense_length(self, config: Config, top_k: int) -> int:
        """The first and the last tokens come on top of k."""
        return top_k + config.index_num_sink_tokens + config.index_num_local_tokens

    def selection_width(self, config: Config, top_k: int) -> int:
        return self.dense_length(config, top_k)
