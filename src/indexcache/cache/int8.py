"""The exact int8 mode. Every step is an integer one or a single correctly rounded fp32 one, so the same inputs
give the same scores, bit for bit, on every back end:

    total = sum_h weight_codes[h] * (relu(query_codes[h] . key_codes) >> dropped_bits(D))      in int32
    score = float(total) * query_scale * key_scale

docs/reference/caches.md has the whole definition, with groups and a bias.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from indexcache.cache.numbers import divide

MAX_HEAD_DIM = 1024  # dot products stay below 2^24, so they are exact in fp32 too
MAX_HEADS = 512  # the weights keep at least 127 levels
# These two keep a bias in units of a dot product from being NaN, or from depending on subnormals.
MAX_BIAS_STEPS = 2.0**100
MIN_KEY_SCALE = 2.0**-37


class QueryCodes(NamedTuple):
    codes: Tensor  # int8 [...,H,D]
    weights: Tensor  # int32 [...,H]
    scale: Tensor  # fp32 [...]


class Bias(NamedTuple):
    """relu(dot + bias) is split into a part that is never larger than a dot product, and max(bias, 0)."""

    steps: Tensor  # fp32 [...,H]: in units of each head's scale
    offset: Tensor  # fp32 [...]: the weighted sum of max(bias, 0), which is the same for every key


def quantise(values: Tensor, levels: int = 127, min_amax: float = 2.0**-30) -> tuple[Tensor, Tensor]:
    """Each row's codes, as fp32 integers within `levels`, and its scale. A row that is not finite gets 0 and NaN.

    With `min_amax` as a floor for the largest magnitude, no result depends on how a device treats subnormals.
    """
    values = values.float()
    finite = values.isfinite().all(-1)
    amax = values.abs().amax(-1).clamp_min(min_amax)
    codes = (values * (torch.full_like(amax, levels) / amax)[..., None]).round()
    return codes.where(finite[..., None], 0), divide(amax, levels).where(finite, math.nan)


def quantise_query(q: Tensor, weights: Tensor) -> QueryCodes:
    """Each head's scale goes into its weight. The weights get as many levels as keep the total within int32."""
    heads, head_dim = q.shape[-2:]
    codes, scales = quantise(q)
    steps, scale = quantise(weights.float() * scales, weight_levels(heads), 2.0**-60)
    return QueryCodes(codes.to(torch.int8), steps.int(), scale * 2.0 ** dropped_bits(head_dim))


def quantise_bias(q: Tensor, weights: Tensor, bias: Tensor) -> Bias:
    """A bias that is not finite gets a NaN offset."""
    bias = bias.float()
    steps = (bias / quantise(q)[1]).nan_to_num(0).clamp(-MAX_BIAS_STEPS, MAX_BIAS_STEPS)
    codes, scale = quantise((weights.float() * bias.relu()).where(bias.isfinite(), math.nan), 32767, 2.0**-60)
    return Bias(steps, codes.sum(-1) * scale)  # the sum stays below 2^24, so it is exact in any order


def weight_levels(heads: int) -> int:
    return min(32767, 65535 // heads)


def max_dot(head_dim: int) -> int:
    """Stored codes may be -128."""
    return head_dim * 127 * 128


def dropped_bits(head_dim: int) -> int:
    """A dot product is cut to 15 bits. What that loses is about a tenth of the noise of the codes themselves."""
    return max(0, max_dot(head_dim).bit_length() - 15)


def group_scores(query: QueryCodes, bias: Bias | None, heads: slice, codes: Tensor, scales: Tensor) -> Tensor:
    """What `heads` add to the fp32 scores [T,S], from their keys' codes [S,D] or [T,S,D] and scales [S] or [T,S]."""
    head_dim = codes.shape[-1]
    dots = (query.codes[:, heads].float() @ codes.float().mT).int()
    if bias is None:
        active = dots.relu_()
    else:
        per_step = torch.ones_like(scales) / scales.nan_to_num(1).clamp_min(MIN_KEY_SCALE)
        limit = max_dot(head_dim)
        bias_codes = (bias.steps[:, heads, None] * per_step[..., None, :]).clamp(-limit, limit).round().int()
        active = (dots + bias_codes).relu_() - bias_codes.relu()
    terms = (active >> dropped_bits(head_dim)) * query.weights[:, heads, None]
    return terms.sum(-2, dtype=torch.int32).float() * query.scale[:, None] * scales
