"""DeepSeek-V3.2: the indexer's rotary pairs are half a row apart."""

from indexcache.families.latent_family import LatentFamily


class DeepseekV32(LatentFamily):
    model_type = "deepseek_v32"
    attention_class = "DeepseekV32Attention"
    vllm_shares = True
    note = "Stock transformers runs every indexer of this model; indexcache.patch follows the pattern."
    index_rope_interleaved = False
