"""GLM-5-Next: no RoPE, linear-attention layers between the indexed ones, and indexer keys that pool several tokens."""

from indexcache.families.latent_family import LatentFamily


class Glm5Next(LatentFamily):
    model_type = "glm5_next"
    attention_class = "Glm5NextTextAttention"
    adapter = "glm5_next"
    takes_packed = False  # its linear-attention layers carry their state along the whole row
    stock_shares = returns_indices = True
