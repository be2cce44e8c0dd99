"""Mistral Large 4: queries scaled by position, layers without RoPE, and layers that read another's rows."""

from indexcache.families.latent_family import LatentFamily
from indexcache.protocols import IndexerModule, LatentModule, Tensor, Tokens


class MistralLarge4(LatentFamily):
    model_type = "mistral_large4"
    attention_class = "MistralLarge4TextAttention"
    stock_shares = returns_indices = True

    def shared_kv_name(self, attention: LatentModule) -> str | None:
        return "rope" if attention.use_rope else "nope"

    def index_uses_rope(self, indexer: IndexerModule) -> bool:
        return indexer.use_rope

    def query_residual(self, attention: LatentModule, hidden: Tensor) -> Tensor | None:
        return None

    def query(self, attention: LatentModule, tokens: Tokens) -> tuple[Tensor, Tensor | None]:
        heads = attention.q_proj(tokens.hidden).unflatten(-1, (-1, attention.qk_head_dim))
        return attention.softmax_scaling(heads, tokens.position_ids, head_dim_first=False), None

    def index_query(self, indexer: IndexerModule, tokens: Tokens) -> Tensor:
        heads = indexer.wq_b(indexer.q_input_norm(tokens.hidden)).unflatten(-1, (indexer.n_heads, -1))
        return indexer.softmax_scaling(heads, tokens.position_ids, head_dim_first=False)
