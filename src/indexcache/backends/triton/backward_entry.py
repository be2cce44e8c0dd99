"""The Triton back end's backward passes, as `gradients.Kernels`. Triton is imported at the first call."""

from torch import Tensor

from indexcache.backends.gradients import AttentionGradients, Outputs, ScoresGradients
from indexcache.backends.interface import Attention, Indexer
from indexcache.backends.triton import architecture


def index_scores(grad: Tensor, scores: Tensor, indexer: Indexer) -> ScoresGradients:
    from indexcache.backends.triton import backward_launch

    return backward_launch.index_scores(architecture(grad.device), grad, scores, indexer)


def sparse_attention(grads: Outputs, saved: Outputs, attention: Attention) -> AttentionGradients:
    from indexcache.backends.triton import backward_launch

    return backward_launch.sparse_attention(architecture(grads.out.device), grads, saved, attention)
