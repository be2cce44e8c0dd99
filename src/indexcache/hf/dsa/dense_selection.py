"""A dense model's Full layer selects with its own queries, among the keys in its own cache."""

from typing import NamedTuple

import torch
from torch import Tensor

from indexcache.attention import own_keys
from indexcache.attention.chunks import tokens_in
from indexcache.attention.indexing import IndexerQuery
from indexcache.attention.plan import LayerPlan
from indexcache.attention.sharing import ForwardPass
from indexcache.hf import key_sums


class OwnKeys(NamedTuple):
    q: Tensor  # [B,T,H,D]
    new_keys: Tensor  # [B,T,G,D]
    all_keys: Tensor  # [B,G,S,D], with the new ones
    known_sum: key_sums.KeySum | None  # of the earlier ones
    scale: float
    is_cached: bool


def select(plan: LayerPlan, current: ForwardPass, attention_mask: Tensor, own: OwnKeys) -> Tensor:
    """The slots [B,T,top_k]."""
    options, top_k, keys = plan.options, plan.options.top_k, own.all_keys.transpose(1, 2)
    assert top_k is not None
    positions = current.positions(attention_mask, own.q.shape[1])
    with torch.no_grad():
        past_sum = key_sums.before_queries(keys, positions, own.known_sum)
        mean_keys, total = own_keys.running_means(own.new_keys, past_sum, positions)
    if own.is_cached:
        key_sums.keep(own.all_keys, positions, total)
    margin = own_keys.threshold_margin(positions, top_k, own.scale)

    def queries(span: slice) -> IndexerQuery:
        q = tokens_in(own.q, span)
        bias = own_keys.threshold_bias(q, tokens_in(mean_keys, span), tokens_in(margin, span))
        return IndexerQuery(q, torch.ones_like(bias), bias)

    # Padding at the ends only shifts a row's keys. They are copied only where it lies between them.
    is_shifted = positions.is_contiguous() and not positions.is_unpadded()
    indexing = own_keys.OwnKeysIndexing(
        plan=plan,
        positions=positions,
        keys=keys if is_shifted else positions.in_order(keys),
        first_slots=positions.once("first slots", positions.first_slots) if is_shifted else None,
        queries=queries,
        heads=own.q.shape[2],
        top_k=top_k,
        sink_tokens=options.sink_tokens,
        local_tokens=options.local_tokens,
    )
    return indexing.slots(current.hook.select(indexing))
