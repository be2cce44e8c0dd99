"""Hy4, with or without vision: the indexer rotates its last columns, and attention has sinks and an output gate."""

from indexcache.families.latent_family import LatentFamily
from indexcache.protocols import LatentModule, Tensor, Tokens


class HYV4(LatentFamily):
    model_type = "hy_v4"
    attention_class = "HYV4Attention"
    default_freq = 4
    stock_shares = returns_indices = True
    index_rope_last = True

    def query(self, attention: LatentModule, tokens: Tokens) -> tuple[Tensor, Tensor | None]:
        query, _ = super().query(attention, tokens)
        return query, attention.gate_proj(tokens.hidden).unflatten(-1, (-1, attention.v_head_dim)).sigmoid()


class HYV4VL(HYV4):
    model_type = "hy_v4_vl"
    attention_class = "HYV4VLAttention"
