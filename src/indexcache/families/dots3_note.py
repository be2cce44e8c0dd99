"""Dots 3 Note: rescaled latents, a gate for each head, and sliding layers between the indexed ones."""

from indexcache.families.latent_family import LatentFamily
from indexcache.protocols import AttentionModule, LatentModule, Tensor, Tokens


class Dots3Note(LatentFamily):
    model_type = "dots3_note"
    attention_class = "Dots3NoteTextAttention"

    def uses_indexer(self, attention: AttentionModule) -> bool:
        return attention.config.layer_types[attention.layer_idx] == "indexed_attention"

    def query_residual(self, attention: LatentModule, hidden: Tensor) -> Tensor | None:
        return super().query_residual(attention, hidden) * attention.q_lora_scale

    def query(self, attention: LatentModule, tokens: Tokens) -> tuple[Tensor, Tensor | None]:
        query, _ = super().query(attention, tokens)
        return query, attention.g_proj(tokens.hidden)[..., None].sigmoid()

    def row(self, attention: LatentModule, latent: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
        return attention.kv_a_layernorm(latent) * attention.kv_lora_scale, attention.k_rope_only_layernorm(rope)
