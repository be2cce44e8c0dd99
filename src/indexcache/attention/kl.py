"""The parts of KL(attention || softmax(scores)) = negentropy(attention) + cross_entropy(scores, attention).

The second is linear in the attention, so the layers that one indexer serves can be added up first.
"""

import math

import torch
from torch import Tensor


def normalised(attention: Tensor) -> Tensor:
    """Weights [...,S] that add up to 1, or to 0 if they are all 0."""
    return attention / attention.sum(-1, keepdim=True).clamp_min(torch.finfo(attention.dtype).tiny)


def negentropy(attention: Tensor) -> Tensor:
    """[...], from normalised weights [...,S]."""
    return (attention * attention.clamp_min(torch.finfo(attention.dtype).tiny).log()).sum(-1)


def cross_entropy(scores: Tensor, attention: Tensor) -> Tensor:
    """Summed over all queries. `scores` [...,S] is -inf for the keys that do not count."""
    counted = scores != -math.inf
    log_softmax = scores.where(counted.any(-1, keepdim=True), 0).log_softmax(-1).where(counted, 0)
    return -(attention * log_softmax).sum()
