"""Launches the backward passes, for a run of one sample's queries at a time. backward_lists.py has the method."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from indexcache.backends.gradients import AttentionGradients, Outputs, ScoresGradients, with_group_axis
from indexcache.backends.interface import Attention, Indexer
from indexcache.backends.triton import architecture, backward_weights
from indexcache.backends.triton.backward_lists import BackwardTiling, Lists, Weighted
from indexcache.backends.triton.runtime import strided


def index_scores(grad: Tensor, scores: Tensor, indexer: Indexer) -> ScoresGradients:
    q, keys, candidates = indexer.q, with_group_axis(indexer.keys.pages), indexer.candidates
    (batch, queries, heads, head_dim), (_, length, groups, _) = q.shape, keys.shape
    layout = BackwardTiling.choose(architecture(q.device), indexer.keys.operand(q), heads // groups, groups)
    plan = layout.plan(backward_weights.weigh_for_scores, HEAD_DIM=head_dim)
    weights = indexer.weights.float().contiguous()
    bias = torch.zeros_like(weights) if indexer.bias is None else indexer.bias.float().contiguous()
    grad_q, grad_k = q.new_empty(q.shape), weights.new_zeros(keys.shape)
    per_head = weights.new_empty(2, *weights.shape)  # the gradients of the weights and of the bias

    runs = layout.runs(queries, indexer.columns, weight_sets=1, term_columns=0 if candidates is None else head_dim)
    for sample, run in itertools.product(range(batch), runs):
        rows = sample, run
        columns = torch.arange(length, device=q.device) if candidates is None else candidates[rows]
        counts = scores[rows].isfinite() & (columns >= 0) & (columns < length)
        lists = Lists(layout, columns.where(counts, -1)[:, None])
        upstream = lists.padded(grad[rows][:, None], torch.float32, 0)
        weighted = Weighted(lists.new_weights(), layout.as_heads(q[rows]))
        parts = weights.new_zeros(2, lists.readers, lists.tiles, layout.heads)
        inputs = weighted.heads, strided(keys[sample])
        constants = lists.positions, lists.stops, upstream, weights[rows], bias[rows]
        plan.launch(lists.weighing_programs, q, *inputs, *constants, weighted.weights, parts[0], parts[1], lists.tiles)

        per_head[:, sample, run] = parts.sum(2).view(2, -1, heads)
        lists.sum_rows(weighted.weights, keys[sample], grad_q[rows])
        (lists.add_to_every_row if candidates is None else lists.add_to_rows)(grad_k[sample], weighted)
    return ScoresGradients(grad_q, grad_k, weights=per_head[0].clone(), bias=per_head[1].clone())


def sparse_attention(grads: Outputs, saved: Outputs, attention: Attention) -> AttentionGradients:
    q, sink, indices = attention.q, attention.sink, with_group_axis(attention.indices)
    keys, values = with_group_axis(attention.keys.pages), with_group_axis(attention.values.pages)
    (batch, queries, heads, head_dim), (_, length, groups, _), v_dim = q.shape, keys.shape, grads.out.shape[-1]
    layout = BackwardTiling.choose(architecture(q.device), attention.operand, heads // groups, groups)
    plan = layout.plan(backward_weights.weigh_for_attention, HEAD_DIM=head_dim, V_DIM=v_dim)
    grad_q, grad_k = q.new_empty(q.shape), saved.lse.new_zeros(keys.shape)
    grad_v = None if attention.v is None else grad_k.new_zeros(*keys.shape[:3], v_dim)
    grad_sink = grad_k.new_zeros(heads)

    runs = layout.runs(queries, indices.shape[-1], weight_sets=2, term_columns=max(head_dim, v_dim))
    for sample, run in itertools.product(range(batch), runs):
        rows = sample, run
        lists = Lists(layout, indices[rows].where((indices[rows] >= 0) & (indices[rows] < length), -1))
        softmax = _Softmax.of(Outputs(*(x[rows] for x in grads)), Outputs(*(x[rows] for x in saved)), sink)
        as_key = Weighted(lists.new_weights(), layout.as_heads(q[rows]))
        as_value = Weighted(lists.new_weights(), layout.as_heads(grads.out[rows]))
        inputs = as_key.heads, as_value.heads, strided(keys[sample]), strided(values[sample])
        constants = lists.positions, lists.stops, softmax.lse, softmax.share, softmax.offset
        results = as_key.weights, as_value.weights
        plan.launch(lists.weighing_programs, q, *inputs, *constants, *results, lists.tiles, attention.scale)

        grad_sink += softmax.grad_sink
        lists.sum_rows(as_key.weights, keys[sample], grad_q[rows])
        if grad_v is None:
            lists.add_to_rows(grad_k[sample], as_key, as_value)
        else:
            lists.add_to_rows(grad_k[sample], as_key)
            lists.add_to_rows(grad_v[sample], as_value)
    if grad_v is not None and v_dim < values.shape[-1]:
        grad_v = torch.nn.functional.pad(grad_v, (0, values.shape[-1] - v_dim))
    return AttentionGradients(grad_q, grad_k, None if sink is None else grad_sink, grad_v)


class _Softmax(NamedTuple):
    """With p = exp(logit - lse), a row's weight is `p * share`, and its logit's gradient is
    `p * (share * the weight's gradient + offset)`. Each is fp32 [T,H]."""

    lse: Tensor
    share: Tensor
    offset: Tensor
    grad_sink: Tensor  # [H]

    @classmethod
    def of(cls, grads: Outputs, saved: Outputs, sink: Tensor | None) -> "_Softmax":
        has_keys = saved.lse != -math.inf
        mean = (grads.out.float() * saved.out.float()).sum(-1).where(has_keys, 0)  # of the weights' gradients
        lead = torch.full_like(mean, math.inf) if sink is None else (saved.lse - sink).where(has_keys, -math.inf)
        share = lead.sigmoid()
        per_head = saved.lse.where(has_keys, 0), share, grads.lse - share * mean
        lse, share, offset = (x.contiguous() for x in per_head)
        return cls(lse, share, offset, grad_sink=-(mean * (-lead).sigmoid()).sum(0))
