"""The specification of the ops for training, and the fallback for a back end that has none: plain PyTorch, in fp32.

Each tile's forward is recomputed, so memory stays bounded. Inputs are as interface.py promises, and are never paged.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from indexcache.backends import reference
from indexcache.backends.interface import Attention, Indexer
from indexcache.backends.tiles import KEY_TILE, attention_elements, own_precision, query_tiles, scoring_elements, spans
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
    """A back end's passes, or this module's. Each gradient is contiguous, in fp32 or in the dtype of its input."""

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
def sparse_attention(grads: Outputs, saved: Outputs | None, attention: Attention) -> AttentionGradients:
    """It does not read the saved outputs."""
    q, keys, (grad_out, grad_lse) = attention.q, attention.keys, grads
    grad_q, grad_kv, grad_sink = q.new_zeros(q.shape), _zeros_like(keys.pages), grad_lse.new_zeros(q.shape[2])
    grad_v = grad_kv if attention.v is None else _zeros_like(attention.v)
    totals = AttentionGradients(
        q=grad_q,
        kv=grad_kv,
        sink=None if attention.sink is None else grad_sink,
        v=None if attention.v is None else grad_v,
    )
    if keys.is_empty or not attention.indices.numel():
        return totals

    v_dim = grad_out.shape[-1]
    for group in range(keys.groups):
        heads, own = keys.heads_of(group, q.shape[2]), attention.group(group)
        group_grad_kv, group_grad_v = (Keys(x).group(group).pages for x in (grad_kv, grad_v))
        for batch, queries in query_tiles(q, attention_elements(own)):
            tile, chosen = (batch, queries, heads), own.indices[batch, queries]
            rows, valid = own.keys.gather(batch, chosen, torch.float32)
            values = rows if own.v is None else own.values.gather(batch, chosen, torch.float32)[0]
            q_tile, upstream = q[tile].float(), grad_out[tile].float()
            softmax, lse = reference.attention_weights(q_tile, rows, valid, own.scale, None)
            # A sink scales the whole softmax by the keys' share of the denominator.
            share = torch.ones_like(lse) if own.sink is None else (lse - own.sink).sigmoid().where(lse.isfinite(), 0)
            weights = softmax * share[..., None]

            grad_weights = upstream @ values[..., :v_dim].mT
            mean = (weights * grad_weights).sum(-1)
            grad_sink[heads] -= (mean * (1 - share)).sum(0)
            grad_logits = weights * (grad_weights - mean[..., None]) + softmax * grad_lse[tile][..., None]
            grad_logits = grad_logits.mul_(own.scale).where(valid[:, None], 0)

            grad_q[tile] = grad_logits @ rows
            grad_rows, grad_values = grad_logits.mT @ q_tile, weights.mT @ upstream
            if own.v is None:
                grad_rows[..., :v_dim] += grad_values
            else:
                _scatter(group_grad_v[batch, :, :v_dim], chosen, valid, grad_values)
            _scatter(group_grad_kv[batch], chosen, valid, grad_rows)
    return totals


def attention_weights(attention: Attention, out: Tensor) -> None:
    """For `ops.teacher.attention_weights`."""
    groups, is_shared = attention.keys.groups, out.dim() == 3
    out.zero_()
    for group in range(groups):
        _add_heads(out if is_shared else out[:, :, group], attention.group(group))
    out /= attention.q.shape[2] // (1 if is_shared else groups)


@own_precision
def _add_heads(total: Tensor, attention: Attention) -> None:
    """Those of one group."""
    q, keys, indices, scale, sink, _ = attention
    for batch, queries in query_tiles(q, attention_elements(attention)):
        rows, valid = keys.gather(batch, indices[batch, queries], total.dtype)
        weights, _ = reference.attention_weights(q[batch, queries].float(), rows, valid, scale, sink)
        total[batch, queries] += weights.sum(1).where(valid, 0)


def _scatter(total: Tensor, indices: Tensor, valid: Tensor, rows: Tensor) -> None:
    """Adds the `valid` [T,K] `rows` [T,K,D] to `total` [S,D]. It overwrites the others with zero."""
    rows.masked_fill_(~valid[..., None], 0)
    total.index_add_(0, indices.where(valid, 0).flatten().long(), rows.flatten(0, 1))


def _zeros_like(tensor: Tensor) -> Tensor:
    return tensor.new_zeros(tensor.shape, dtype=torch.float32)


def _finite(tensor: Tensor) -> Tensor:
    """Such entries only reach scores of -inf, but 0 * NaN would spread them to the other gradients."""
    return tensor.float().nan_to_num(0, 0, 0)
