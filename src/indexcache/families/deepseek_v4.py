"""DeepSeek-V4: only the layers that compress four tokens into a key have an indexer, and its k counts those keys."""

from indexcache.families.base_family import ConfigKeys, Family, layers_where
from indexcache.protocols import AttentionModule, Config, IndexerModule

INDEXED = "compressed_sparse_attention"  # the name that transformers gives a ratio-4 layer


class DeepseekV4(Family):
    model_type = "deepseek_v4"
    attention_class = "DeepseekV4Attention"
    adapter = "deepseek_v4"
    letter_for_every_layer = takes_packed = False
    needs_indexer = False  # its windows and compressed keys are sparse too
    note = "One letter for each ratio-4 layer. Stock transformers, vLLM and SGLang do not share in this model."

    def indexed_layers(self, keys: ConfigKeys, depth: int) -> list[int]:
        if "layer_types" in keys:
            return layers_where(keys, "layer_types", INDEXED, depth)
        if "compress_ratios" in keys:
            return layers_where(keys, "compress_ratios", 4, depth)
        return list(range(depth))

    def top_k_step(self, config: Config) -> int:
        return 1

    def top_k_tokens(self, config: Config, top_k: int) -> int:
        return top_k * config.compress_rates[INDEXED]

    def uses_indexer(self, attention: AttentionModule) -> bool:
        return attention.layer_type == INDEXED

    def indexer(self, attention: AttentionModule) -> IndexerModule | None:
        return None if attention.compressor is None else attention.compressor.indexer
