"""The specification of the backward passes, and the fallback for a back end that has none: plain PyTorch, in fp32.

Each tile's forward is recomputed, so memory stays bounded. Inputs are as interface.py promises, and are never paged.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from indexcache.backends.interface import Attention, Indexer
from indexcache.backends.reference import attention_weights
from indexcache.backends.tiles import (
    KEY_TILE,
    attention_elements,
    gather_rows,
    own_precision,
    query_tiles,
    scoring_elements,
    spans,
)
from indexcache.cache.keys import Keys


class Outputs(NamedTuple):
    """Those of attention, or their gradients."""

    out: Tensor
    lse: Tensor


class ScoresGradients(NamedTuple):
    q: Tensor
    k: Tensor
    weights: Tensor
    bias: Tensor  # even without one


class AttentionGradients(NamedTuple):
    q: Tensor
    kv: Tensor
    sink: Tensor | None  # fp32
    v: Tensor | None


class Kernels(Protocol):
    """A back end's own backward passes. Each gradient is contiguous, in fp32 or in the dtype of its input."""

    def index_scores(self, grad: Tensor, scores: Tensor, indexer: Indexer) -> ScoresGradients: ...

    def sparse_attention(self, grads: Outputs, saved: Outputs, attention: Attention) -> AttentionGradients: ...


def with_group_axis(tensor: Tensor) -> Tensor:
    """A view of keys, values or indices that has one, as the kernels want them."""
    return tensor if tensor.dim() == 4 else tensor.unsqueeze(2)


@own_precision
def index_scores(grad: Tensor, scores: Tensor, indexer: Indexer) -> ScoresGradients:
    """A score of -inf is a constant, and passes none."""
    q, keys, weights = indexer.q, indexer.keys, indexer.weights
    grad_q, grad_k, grad_weights, grad_bias = map(_zeros_like, (q, keys.pages, weights, weights))
    if keys.is_empty:
        return ScoresGradients(grad_q, grad_k, grad_weights, grad_bias)

    for group in range(keys.groups):
        heads = keys.heads_of(group, q.shape[2])
        k, group_grad_k = keys.group(group), Keys(grad_k).group(group).pages
        for batch, queries in query_tiles(q, scoring_elements(indexer)):
            tile = batch, queries, heads
            q_tile, weights_tile = _finite(q[tile]), _finite(weights[tile])
            for columns in spans(indexer.columns, KEY_TILE):
                chosen = None if indexer.candidates is None else indexer.candidates[batch, queries, columns]
                rows = _finite(k.pages[batch, columns] if chosen is None else k.read(batch, chosen)[0])
                dots = q_tile @ rows.mT
                if indexer.bias is not None:
                    dots += _finite(indexer.bias[tile])[..., None]

                live = scores[batch, queries, None, columns].isfinite()
                upstream = grad[batch, queries, None, columns].where(live, 0)
                active = dots.relu_().where(live, 0)
                grad_weights[tile] += (active * upstream).sum(-1)
                grad_dots = (upstream * weights_tile[..., None]).where(active > 0, 0)
                grad_bias[tile] += grad_dots.sum(-1)
                grad_q[tile] += grad_dots @ rows
                if chosen is None:
                    group_grad_k[batch, columns] += grad_dots.flatten(0, 1).mT @ q_tile.flatten(0, 1)
                else:
                    _scatter(group_grad_k[batch], chosen, live[:, 0], grad_dots.mT @ q_tile)
    return ScoresGradients(grad_q, grad_k, grad_weights, grad_bias)


@own_precision
def sparse_attention(grad_out: Tensor, grad_lse: Tensor, attention: Attention) -> AttentionGradients:
    """It needs no saved outputs."""
    q, keys = attention.q, attention.keys
    grad_q, grad_kv, grad_sink = q.new_zeros(q.shape), _zeros_like(keys.pages), grad_lse.new_zeros(q.shape[2])
    grad_v = grad_kv if attention.v is None else _zeros_like(attention.v)
    if not keys.is_empty and attention.indices.numel():
        for group in range(keys.groups):
            heads = keys.heads_of(group, q.shape[2])
            _add_attention_gradients(
                attention.group(group),
                grad_out[:, :, heads],
                grad_lse[:, :, heads],
                grad_q=grad_q[:, :, heads],
                grad_kv=Keys(grad_kv).group(group).pages,
                grad_sink=grad_sink[heads],
                grad_v=Keys(grad_v).group(group).pages,
            )
    return AttentionGradients(
        q=grad_q,
        kv=grad_kv,
        sink=None if attention.sink is None else grad_sink,
        v=None if attention.v is None else grad_v,
    )


def _add_attention_gradients(
    attention: Attention,
    grad_out: Tensor,
    grad_lse: Tensor,
    *,
    grad_q: Tensor,
    grad_kv: Tensor,
    grad_sink: Tensor,
    grad_v: Tensor,
) -> None:
    """For one group."""
    q, keys, indices, scale, sink, v = attention
    v_dim = grad_out.shape[-1]
    for batch, queries in query_tiles(q, attention_elements(attention)):
        chosen = indices[batch, queries]
        rows, valid = gather_rows(keys, batch, chosen, torch.float32)
        values = rows if v is None else gather_rows(attention.values, batch, chosen, torch.float32)[0]
        q_tile, upstream = q[batch, queries].float(), grad_out[batch, queries].float()
        softmax, lse = attention_weights(q_tile, rows, valid, scale, None)
        # A sink scales the whole softmax by the keys' share of the denominator.
        share = torch.ones_like(lse) if sink is None else (lse - sink).sigmoid().where(lse.isfinite(), 0)
        weights = softmax * share[..., None]

        grad_weights = upstream @ values[..., :v_dim].mT
        mean = (weights * grad_weights).sum(-1)
        grad_sink -= (mean * (1 - share)).sum(0)
        grad_logits = weights * (grad_weights - mean[..., None]) + softmax * grad_lse[batch, queries, :, None]
        grad_logits = grad_logits.mul_(scale).where(valid[:, None], 0)

        grad_q[batch, queries] = grad_logits @ rows
        grad_rows, grad_values = grad_logits.mT @ q_tile, weights.mT @ upstream
        if v is None:
            grad_rows[..., :v_dim] += grad_values
        else:
            _scatter(grad_v[batch, :, :v_dim], chosen, valid, grad_values)
        _scatter(grad_kv[batch], chosen, valid, grad_rows)


def _scatter(total: Tensor, indices: Tensor, valid: Tensor, rows: Tensor) -> None:
    """Adds the `valid` [T,K] `rows` [T,K,D] to `total` [S,D]. It overwrites the others with zero."""
    rows.masked_fill_(~valid[..., None], 0)
    total.index_add_(0, indices.where(valid, 0).flatten().long(), rows.flatten(0, 1))


def _zeros_like(tensor: Tensor) -> Tensor:
    return tensor.new_zeros(tensor.shape, dtype=torch.float32)


def _finite(tensor: Tensor) -> Tensor:
    """Such entries only reach scores of -inf, but 0 * NaN would spread them to the other gradients."""
    return tensor.float().nan_to_num(0, 0, 0)
