"""A Llama-style layer, rewritten as a GLM-5 layer that computes the same function.

The source has H query heads and G key-value heads of size d. The rotary part of the new row holds all G keys side
by side, and each query head is zero outside its own key's place. The latent part holds the G values, and
`kv_b_proj` hands each head its own. The indexer scores with the layer's own queries and keys.

Every constant is exact in bf16, so a bf16 source is stored again in bf16 with no rounding.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from indexcache.attention.rope import Rope, rotate_part
from indexcache.protocols import AttentionModule

# GLM-5 applies an RMSNorm to each latent. When one column in 16 holds LARGE, the root mean square is LARGE / 4
# whatever the others hold, so the norm only divides by that, and its weight multiplies it back.
_LARGE = 2.0**14
# The indexer's keys pass a LayerNorm. Keys scaled by SMALL have a variance far below its epsilon, so it only
# divides them by the epsilon's root, and spare columns that cancel their sum leave no mean to subtract.
_SMALL = 2.0**-14
_LAYER_NORM_GAIN = 1000.0  # 1 / sqrt(1e-6)
_SPARE = 16


@dataclass(frozen=True)
class LlamaSizes:
    width: int
    heads: int
    groups: int
    head_dim: int

    @property
    def keys(self) -> int:
        return self.groups * self.head_dim

    @property
    def query_gain(self) -> float:
        """Softmax divides by the root of the new, wider head. This undoes that, and has few enough bits."""
        quarters = math.isqrt(16 * self.groups) + 1
        while self.head_dim * quarters**2 % 16 or (self.head_dim * quarters**2 // 16 - self.keys) % 8:
            quarters += 1
        return quarters / 4

    @property
    def nope_dim(self) -> int:
        """Columns of each query and key head that stay zero."""
        return round(self.head_dim * self.query_gain**2) - self.keys


def config_keys(sizes: LlamaSizes, rotary_emb: Any, max_positions: int) -> dict[str, Any]:
    """The GLM-5 config keys that describe the rewritten attention."""
    factors = _reciprocal(rotary_emb.inv_freq.float()).tolist() * sizes.groups
    return {
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.heads,
        "attention_bias": True,
        "q_lora_rank": _with_constants(sizes.width),
        "kv_lora_rank": _with_constants(sizes.keys),
        "qk_rope_head_dim": sizes.keys,
        "qk_nope_head_dim": sizes.nope_dim,
        "v_head_dim": sizes.head_dim,
        "index_n_heads": sizes.heads,
        "index_head_dim": sizes.keys + _SPARE,
        # With a base of 1, LongRoPE's frequencies are the reciprocals of its factors: any list can be stated.
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 1.0,
            "short_factor": factors,
            "long_factor": factors,
            "factor": 1.0,
            "attention_factor": float(rotary_emb.attention_scaling),
            "original_max_position_embeddings": max_positions,
        },
    }


def attention_weights(attention: AttentionModule, sizes: LlamaSizes, inputs: Tensor, rope: Rope) -> dict[str, Tensor]:
    """The weights of the rewritten attention. The indexer is fitted on `inputs` [T,width], at the given angles."""
    heads, head_dim = sizes.heads, sizes.head_dim
    q_rank, kv_rank = _with_constants(sizes.width), _with_constants(sizes.keys)
    # From split halves to neighbouring pairs. Each matrix has its bias as a last column.
    pairs = torch.arange(head_dim).view(2, -1).T.flatten()
    q, k = (_affine(x).unflatten(0, (-1, head_dim))[:, pairs] for x in (attention.q_proj, attention.k_proj))
    k, v = k.flatten(0, 1), _affine(attention.v_proj)

    # The first constant column of the query's latent follows the input's columns, and carries the bias.
    queries = torch.zeros(heads, sizes.groups, head_dim, q_rank)
    picks = torch.zeros(heads, sizes.nope_dim + head_dim, kv_rank)
    for head in range(heads):
        group = head // (heads // sizes.groups)
        queries[head, group, :, : sizes.width + 1] = q[head]
        picks[head, sizes.nope_dim :, group * head_dim : (group + 1) * head_dim] = torch.eye(head_dim)
    queries = queries.flatten(1, 2)

    q_latent, q_norm = _linear_latent(functional.pad(torch.eye(sizes.width), (0, 1)))
    kv_latent, kv_norm = _linear_latent(v)
    kv_rows = torch.cat([kv_latent, k])
    index_keys = torch.cat([k[:, :-1], -k[:, :-1].sum(0).expand(_SPARE, -1) / _SPARE]) * _SMALL
    # A head's logits often lie wholly below 0, where ReLU would make every key tie. The first spare column of
    # the key is 1, and the query's holds minus a linear estimate of its mean logit.
    means = _mean_logits(attention, sizes, inputs, rope)
    index_queries = functional.pad(queries, (0, 0, 0, _SPARE))
    index_queries[:, sizes.keys, : sizes.width + 1] = -_ridge(functional.pad(inputs, (0, 1), value=1), means)
    output = _affine(attention.o_proj)
    return {
        "q_a_proj.weight": q_latent[:, :-1],
        "q_a_proj.bias": q_latent[:, -1],
        "q_a_layernorm.weight": q_norm * sizes.query_gain,
        "q_b_proj.weight": functional.pad(queries, (0, 0, sizes.nope_dim, 0)).flatten(0, 1),
        "kv_a_proj_with_mqa.weight": kv_rows[:, :-1],
        "kv_a_proj_with_mqa.bias": kv_rows[:, -1],
        "kv_a_layernorm.weight": kv_norm,
        "kv_b_proj.weight": picks.flatten(0, 1),
        "o_proj.weight": output[:, :-1],
        "o_proj.bias": output[:, -1],
        "indexer.wq_b.weight": index_queries.flatten(0, 1),
        "indexer.wk.weight": index_keys,
        "indexer.k_norm.weight": functional.pad(torch.full((sizes.keys,), 1 / _SMALL / _LAYER_NORM_GAIN), (0, _SPARE)),
        "indexer.k_norm.bias": torch.cat([k[:, -1], torch.eye(_SPARE)[0]]),
        # Every head should weigh the same, but this projection has no bias to hold a constant.
        "indexer.weights_proj.weight": _ridge(inputs, torch.ones(len(inputs), heads)),
    }


def _mean_logits(attention: AttentionModule, sizes: LlamaSizes, inputs: Tensor, rope: Rope) -> Tensor:
    """[T,heads]: the mean of each query's logits over the keys that it sees."""
    projected = (x(inputs).unflatten(-1, (-1, sizes.head_dim)) for x in (attention.q_proj, attention.k_proj))
    q, k = (rotate_part(x, rope, sizes.head_dim, interleaved=False, backend="reference") for x in projected)
    mean_key = k.cumsum(0) / torch.arange(1, len(k) + 1)[:, None, None]
    return (q * mean_key.repeat_interleave(sizes.heads // sizes.groups, 1)).sum(-1)


def _ridge(inputs: Tensor, targets: Tensor) -> Tensor:
    """The matrix [outputs,width] that best maps `inputs` [T,width] to `targets` [T,outputs]."""
    inputs = inputs.double()
    gram = inputs.T @ inputs
    penalty = 1e-2 * gram.diagonal().mean() * torch.eye(len(gram))
    return torch.linalg.solve(gram + penalty, inputs.T @ targets.double()).T.float()


def _with_constants(columns: int) -> int:
    return 16 * math.ceil(columns / 15)


def _linear_latent(affine: Tensor) -> tuple[Tensor, Tensor]:
    """A projection with constant columns added, and the norm weight after which they are 1 and the rest as before."""
    columns = len(affine)
    rank = _with_constants(columns)
    constants = slice(columns, columns + rank // 16)
    projection = functional.pad(affine, (0, 0, 0, rank - columns))
    projection[constants, -1] = _LARGE
    norm = torch.full((rank,), _LARGE / 4)
    norm[constants] = 1 / 4
    return projection, norm


def _affine(linear: nn.Linear) -> Tensor:
    bias = torch.zeros(linear.out_features) if linear.bias is None else linear.bias.float()
    return torch.cat([linear.weight.float(), bias[:, None]], 1)


def _reciprocal(frequencies: Tensor) -> Tensor:
    """Factors whose fp32 reciprocal is the frequency itself, where there is one. An error grows with position."""
    guess = 1 / frequencies
    near = torch.stack([guess, guess.nextafter(2 * guess), guess.nextafter(0 * guess)])
    return near.gather(0, (1 / near - frequencies).abs().argmin(0, keepdim=True))[0]
