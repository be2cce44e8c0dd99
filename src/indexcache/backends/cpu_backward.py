"""The C++ kernels for training: packs each op's arguments as the `Call` in its own csrc file declares them."""

import math
import struct

import torch
from torch import Tensor

from indexcache.backends import native
from indexcache.backends.cpu import empty_on_huge_pages
from indexcache.backends.gradients import AttentionGradients, Outputs, ScoresGradients, with_group_axis
from indexcache.backends.interface import Attention, Indexer

_ROW_UNIT = 32  # kStrip: the kernels add to whole strips of a row


def index_scores(grad: Tensor, scores: Tensor, indexer: Indexer) -> ScoresGradients:
    q, k, weights = indexer.q, indexer.keys.pages, indexer.weights.float()
    bias = None if indexer.bias is None else indexer.bias.float()
    grad_q, grad_k = _padded_zeros(q), _padded_zeros(k)
    grad_weights, grad_bias = (weights.new_zeros(weights.shape) for _ in range(2))
    inputs = native.describe(q, _grouped(k), weights, bias, indexer.candidates, scores, grad)
    native.call("index_scores_backward", inputs + native.describe(grad_q, _grouped(grad_k), grad_weights, grad_bias))
    return ScoresGradients(_unpadded(grad_q, q), _unpadded(grad_k, k), grad_weights, grad_bias)


def sparse_attention(grads: Outputs, saved: Outputs, attention: Attention) -> AttentionGradients:
    q, keys, indices, scale, sink, v = attention
    k = keys.pages
    indices = with_group_axis(indices).expand(-1, -1, keys.groups, -1)
    sink = None if sink is None else sink.float()
    grad_q = empty_on_huge_pages(q, q.shape, torch.float32 if q.dtype == torch.float16 else q.dtype)
    grad_k = _padded_zeros(k)
    grad_v = None if v is None else _padded_zeros(v)
    sink_parts = None if sink is None else saved.lse.new_empty(saved.lse.shape)

    packed = native.describe(q, *map(_grouped, (k, v)), indices, sink, saved.out, grads.out, saved.lse, grads.lse)
    packed += native.describe(grad_q, *map(_grouped, (grad_k, grad_v)), sink_parts)
    native.call("sparse_attention_backward", packed + struct.pack("=d", scale))
    return AttentionGradients(
        q=grad_q,
        kv=_unpadded(grad_k, k),
        # The order of `sum` depends on the number of threads, and that of `cumsum` cannot.
        sink=None if sink_parts is None else sink_parts.flatten(0, 1).cumsum(0)[-1].clone(),
        v=None if grad_v is None or v is None else _unpadded(grad_v, v),
    )


def attention_weights(attention: Attention, out: Tensor) -> None:
    q, keys, indices, scale, sink, _ = attention
    sink = out.new_full(q.shape[2:3], -math.inf) if sink is None else sink.float().contiguous()
    packed = native.describe(q, _grouped(keys.pages), _grouped(indices), sink, _grouped(out))
    native.call("attention_weights", packed + struct.pack("=d", scale))


def _grouped(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else with_group_axis(tensor)


def _padded_zeros(like: Tensor) -> Tensor:
    width = math.ceil(like.shape[-1] / _ROW_UNIT) * _ROW_UNIT
    return empty_on_huge_pages(like, (*like.shape[:-1], width), torch.float32).zero_()


def _unpadded(gradient: Tensor, like: Tensor) -> Tensor:
    """In the shape and dtype of `like`."""
    if gradient.shape == like.shape and gradient.dtype == like.dtype:
        return gradient
    return empty_on_huge_pages(like, like.shape, like.dtype).copy_(gradient[..., : like.shape[-1]])
