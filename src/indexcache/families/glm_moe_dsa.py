"""GLM-5, 5.1 and 5.2."""

from indexcache.families.latent_family import LatentFamily


class GlmMoeDsa(LatentFamily):
    model_type = "glm_moe_dsa"
    attention_class = "GlmMoeDsaAttention"
    stock_shares = vllm_shares = returns_indices = True
