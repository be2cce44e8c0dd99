"""Multi-head latent attention with a DSA indexer, as GLM-5 projects it. Other families override what differs.

Each method applies a layer's own modules to some tokens. RoPE, caching, selection and attention are the core's.
"""

from indexcache.families.base_family import Family
from indexcache.protocols import IndexerModule, LatentModule, Tensor, Tokens


class LatentFamily(Family):
    adapter: str | None = "latent"

    index_rope_interleaved = True  # whether the indexer's rotary pairs are neighbours, or half a row apart
    index_rope_last = False  # whether it rotates its last columns, or its first

    def index_uses_rope(self, indexer: IndexerModule) -> bool:
        return True

    def query_residual(self, attention: LatentModule, hidden: Tensor) -> Tensor | None:
        """The low-rank query [B,T,R], from which attention and the indexer both project their heads."""
        return attention.q_a_layernorm(attention.q_a_proj(hidden))

    def query(self, attention: LatentModule, tokens: Tokens) -> tuple[Tensor, Tensor | None]:
        """The query [B,T,H,nope+rope] before RoPE, and a gate by which the heads' output [B,T,H,V] is multiplied."""
        heads = attention.q_b_proj(tokens.q_resid)
        return heads.unflatten(-1, (-1, attention.qk_nope_head_dim + attention.qk_rope_head_dim)), None

    def row(self, attention: LatentModule, latent: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
        """The two parts of the tokens' cache rows before RoPE, from those of `kv_a_proj_with_mqa`'s output."""
        return attention.kv_a_layernorm(latent), rope

    def shared_kv_name(self, attention: LatentModule) -> str | None:
        """The name under which `shared_kv_states` holds this layer's rows, if layers share them."""
        return None

    def index_query(self, indexer: IndexerModule, tokens: Tokens) -> Tensor:
        """The indexer's query [B,T,H,D] before RoPE."""
        return indexer.wq_b(tokens.q_resid).unflatten(-1, (indexer.n_heads, -1))
