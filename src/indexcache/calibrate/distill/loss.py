"""The multi-layer distillation loss of the IndexCache paper."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from indexcache.attention import kl
from indexcache.ops import arguments


def distillation_loss(scores: Tensor, attention: Tensor | Sequence[Tensor]) -> Tensor:
    """The mean, over queries and over the layers that an indexer serves, of KL(attention || softmax(scores)).

    `scores` is [...,S], with -inf for keys that do not count: unseen ones and, in the sparse phase, unselected ones.
    `attention` holds each served layer's weights [...,S], summed or averaged over its heads. They are detached, and
    normalised over the keys that count. A query with no such key adds 0. Call it on a few queries at a time to keep
    memory linear in the length. The gradient equals that of one KL to the layers' mean.

    >>> import torch, indexcache
    >>> scores, attention = torch.tensor([[0.0, 0.0, -torch.inf]]), torch.tensor([[1.0, 0.0, 0.0]])
    >>> indexcache.distillation_loss(scores, [attention])
    tensor(0.6931)
    """
    layers = [attention] if isinstance(attention, Tensor) else list(attention)
    arguments.tensors(scores=scores, **{f"attention[{number}]": layer for number, layer in enumerate(layers)})
    if not layers or not scores.dim() or any(layer.shape != scores.shape for layer in layers):
        raise ValueError(f"attention must hold one or more tensors with the shape of scores, {list(scores.shape)}")
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    counted = scores != -math.inf
    targets = [kl.normalised(layer.detach().to(scores).where(counted, 0)) for layer in layers]
    negentropy = sum(kl.negentropy(target).sum() for target in targets)
    summed = kl.cross_entropy(scores, functools.reduce(torch.add, targets)) + negentropy
    return summed / (len(layers) * max(1, scores.shape[:-1].numel()))
