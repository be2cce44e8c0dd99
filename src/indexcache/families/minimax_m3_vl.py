"""MiniMax-M3: each group of heads selects whole blocks of tokens, by their best plain dot product."""

from indexcache.families.base_family import ConfigKeys
from indexcache.families.grouped_family import GroupedFamily
from indexcache.protocols import Config, IndexerModule


class MiniMaxM3VL(GroupedFamily):
    model_type = "minimax_m3_vl"
    attention_class = "MiniMaxM3VLAttention"
    adapter = "minimax_m3_vl"
    takes_packed = False
    miniature_keys = {"index_topk_blocks": 3, "index_block_size": 3, "index_n_heads": 1}

    def indexed_layers(self, keys: ConfigKeys, depth: int) -> list[int]:
        if "layer_types" in keys:
            return super().indexed_layers(keys, depth)
        is_sparse = keys.get("sparse_attention_config", {}).get("sparse_attention_freq", [])
        return [layer for layer, flag in enumerate(is_sparse[:depth]) if flag]

    def top_k(self, indexer: IndexerModule) -> int:
        return indexer.topk_blocks * indexer.block_size

    def config_top_k(self, config: Config) -> int | None:
        return config.index_topk_blocks * config.index_block_size

    def top_k_keys(self, config: Config, top_k: int) -> dict[str, int]:
        return {"index_topk_blocks": top_k // config.index_block_size}

    def top_k_step(self, config: Config) -> int:
        return config.index_block_size

    def selection_width(self, config: Config, top_k: int) -> int:
        return config.index_n_heads * super().selection_width(config, top_k)
