"""Grouped-query attention, with an indexer, as Qwen3 projects it. Other families override what differs.

Each method applies a layer's own modules to some tokens. RoPE, caching, selection and attention are the core's.
"""

from indexcache.families.base_family import Family
from indexcache.protocols import AttentionModule, GroupedModule, Tensor


class GroupedFamily(Family):
    letter_for_every_layer = engines_share = False
    note = "One letter for each layer that selects. Only indexcache.patch shares in this model."

    def uses_indexer(self, attention: AttentionModule) -> bool:
        return attention.config.layer_types[attention.layer_idx] == "indexed_attention"

    def query(self, attention: GroupedModule, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
        """The query [B,T,H,D] before RoPE, and a gate by which the heads' output is multiplied."""
        return attention.q_norm(split_heads(attention, attention.q_proj(hidden))), None


def split_heads(attention: GroupedModule, projected: Tensor) -> Tensor:
    """[B,T,heads,D]."""
    batch, length, _ = projected.shape
    return projected.view(batch, length, -1, attention.head_dim)
