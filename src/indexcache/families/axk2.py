"""A.X-K2: DeepSeek-V3.2's indexer, and one projection for the query and an output gate."""

from indexcache.families.latent_family import LatentFamily
from indexcache.protocols import LatentModule, Tensor, Tokens


class AXK2(LatentFamily):
    model_type = "axk2"
    attention_class = "AXK2Attention"
    index_rope_interleaved = False

    def query(self, attention: LatentModule, tokens: Tokens) -> tuple[Tensor, Tensor | None]:
        import torch

        assert tokens.q_resid is not None
        inputs = torch.cat([tokens.q_resid, attention.q_a_proj(tokens.hidden)], -1)
        widths = [attention.qk_head_dim, attention.v_head_dim]
        query, gate = attention.q_gate_proj(inputs).unflatten(-1, (-1, sum(widths))).split(widths, -1)
        return query, gate.float().sigmoid()
