"""The specification: every public op in plain PyTorch, on any device, in tiles of bounded size.

Sums are taken in float64 and rounded once. A matrix product adds in an order that depends on its shape and
the thread count, which would show in fp32 but is about 2^-29 of an fp32 step here. MPS has no float64.
"""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from indexcache.backends.interface import Attention, Indexer, Pooling
from indexcache.backends.tiles import KEY_TILE, attention_elements, own_precision, query_tiles, scoring_elements, spans
from indexcache.cache import int8
from indexcache.cache.keys import Keys, write

write_cache = write  # its specification stands beside that of reading


def refusal(device: torch.device) -> str | None:
    return None


def architecture(device: torch.device) -> str:
    return device.type


def summary(device: torch.device) -> str:
    return "plain PyTorch, on any device"


def index_scores(indexer: Indexer, out: Tensor) -> None:
    score_tile = _int8_tile if indexer.int8 else _floating_tile
    for batch, queries, request in _request_tiles(indexer.q, indexer.keys, scoring_elements(indexer)):
        for columns in spans(indexer.columns, KEY_TILE):
            if indexer.candidates is None:
                positions = torch.arange(columns.start, columns.stop, device=out.device)
            else:
                positions = indexer.candidates[batch, queries, columns]
            scores = score_tile(positions, indexer, (batch, queries), request)
            visible = _visible(indexer.starts, indexer.ends, batch, queries, positions)
            out[batch, queries, columns] = scores.where(scores.isfinite() & visible, -math.inf)


def pooled_scores(pooling: Pooling, out: Tensor) -> None:
    q, keys = pooling.q, pooling.keys
    for batch, queries, request in _request_tiles(q, keys, q.shape[2] // keys.groups * keys.length):
        out[batch, queries] = _pooled_tile(q[batch, queries], pooling, (batch, queries), request)


def topk(
    scores: Tensor, starts: Tensor | None, ends: Tensor | None, best_first: bool, offset: int, out: Tensor
) -> None:
    keys, top_k = scores.shape[-1], out.shape[-1]
    positions = torch.arange(keys, device=out.device)
    out.fill_(-1)
    for batch, queries in query_tiles(scores, 4 * keys):
        rows = scores[batch, queries].float() + 0.0  # -0 becomes +0
        eligible = rows.isfinite() & _visible(starts, ends, batch, queries, positions)
        # torch.topk breaks ties as it pleases; a stable sort gives them to the lower column.
        best, columns = rows.where(eligible, -math.inf).sort(descending=True, stable=True)
        columns = columns[:, :top_k].where(best[:, :top_k].isfinite(), keys)
        if not best_first:
            columns = columns.sort().values
        out[batch, queries, : columns.shape[1]] = (columns + offset).where(columns < keys, -1)


def select(indexer: Indexer, best_first: bool, offset: int, out: Tensor) -> None:
    for batch, queries in query_tiles(out, indexer.columns):
        rows = slice(batch, batch + 1), queries
        part, chosen = indexer.part(*rows), out[rows]
        scores = out.new_empty((*chosen.shape[:2], indexer.columns), dtype=torch.float32)
        index_scores(part, scores)
        topk(scores, None, None, best_first, 0, chosen)
        columns = chosen if part.candidates is None else part.candidates.gather(-1, chosen.clamp_min(0).long())
        chosen.copy_((columns + offset).where(chosen >= 0, -1))


def sparse_attention(attention: Attention, out: Tensor, lse: Tensor, max_logits: Tensor | None = None) -> None:
    for group in range(attention.keys.groups):
        heads = attention.keys.heads_of(group, out.shape[2])
        largest = None if max_logits is None else max_logits[:, :, heads]
        _attend(out[:, :, heads], lse[:, :, heads], largest, attention.group(group))


def hadamard(x: Tensor, out: Tensor) -> None:
    out.copy_(times_hadamard(x))


def times_hadamard(x: Tensor) -> Tensor:
    """Its sums have a fixed order, unlike a matrix product's, so every device gives the same bits."""
    head_dim, wide, half = x.shape[-1], x.float(), 1
    while half < head_dim:
        a, b = wide.unflatten(-1, (head_dim // (2 * half), 2, half)).unbind(-2)
        wide, half = torch.stack([a + b, a - b], -2).flatten(-3), 2 * half
    return (wide * head_dim**-0.5).to(x.dtype)


def attention_weights(
    q: Tensor, rows: Tensor, valid: Tensor, scale: float, sink: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The softmax [T,H,K] and log-sum-exp [T,H] of `q` [T,H,D] over its `valid` [T,K] `rows` [T,K,D]."""
    logits = _logits(q, rows, valid, scale)
    lse = logits.logsumexp(-1)
    lse = lse.where(lse != math.inf, math.nan)
    denominator = lse if sink is None else lse.logaddexp(sink.to(lse.dtype))
    return (logits - denominator.where(lse != -math.inf, 0)[..., None]).exp(), lse


def _logits(q: Tensor, rows: Tensor, valid: Tensor, scale: float) -> Tensor:
    dots = _with_fp32_range(q @ rows.mT)
    return _with_fp32_range(dots * scale).where(valid[:, None], -math.inf)


@own_precision
def _attend(out: Tensor, lse: Tensor, max_logits: Tensor | None, attention: Attention) -> None:
    """For one group."""
    q, keys, indices, scale, sink, v = attention
    for batch, queries, request in _request_tiles(q, keys, attention_elements(attention)):
        chosen = indices[batch, queries]
        rows, valid = keys.gather(request, chosen, _wide(q))
        values = rows if v is None else attention.values.gather(request, chosen, rows.dtype)[0]
        weights, lse[batch, queries] = attention_weights(q[batch, queries].to(rows.dtype), rows, valid, scale, sink)
        out[batch, queries] = weights @ values[..., : out.shape[-1]]
        if max_logits is not None:
            max_logits[batch, queries] = _logits(q[batch, queries].to(rows.dtype), rows, valid, scale).amax(-1)


@own_precision
def _floating_tile(positions: Tensor, indexer: Indexer, rows: tuple[int, slice], request: int) -> Tensor:
    """The scores of the keys at `positions`, [S] or [T,C]. One that must be -inf is anything but finite."""
    q, keys, weights = indexer.q[rows], indexer.keys, indexer.weights[rows]
    sums = {dtype: q.new_zeros((), dtype=dtype) for dtype in (_wide(q), torch.float32)}  # overflow is fp32's
    for group in range(keys.groups):
        heads = keys.heads_of(group, q.shape[1])
        k, exists = keys.group(group).read(request, positions)
        for dtype, total in sums.items():
            dots = q[:, heads].to(dtype) @ k.to(dtype).mT
            if indexer.bias is not None:
                dots += indexer.bias[rows][:, heads, None]
            # 0 * dots is NaN where a dot is infinite, which ReLU alone would hide for -inf.
            sums[dtype] = total + ((dots.relu() + 0 * dots) * weights[:, heads, None].to(dtype)).sum(-2)
    return sums[_wide(q)].float().where(sums[torch.float32].isfinite() & exists, math.nan)


@own_precision
def _pooled_tile(q: Tensor, pooling: Pooling, rows: tuple[int, slice], request: int) -> Tensor:
    """The scores [T,S] of `q` [T,H,D]."""
    keys, wide = pooling.keys, _wide(q)
    positions = torch.arange(keys.length, device=q.device)
    visible = _visible(pooling.starts, pooling.ends, *rows, positions).expand(len(q), -1)
    scores = q.new_zeros(visible.shape, dtype=wide)
    for group in range(keys.groups):
        k, exists = keys.group(group).read(request, positions)
        logits = _logits(q[:, keys.heads_of(group, q.shape[1])].to(wide), k.to(wide), visible & exists, pooling.scale)
        counted = logits.isfinite()
        scores += logits.where(counted, -math.inf).softmax(-1).where(counted, -math.inf).sum(1)
    return scores


@own_precision
def _int8_tile(positions: Tensor, indexer: Indexer, rows: tuple[int, slice], request: int) -> Tensor:
    """As `_floating_tile`."""
    q, keys, weights = indexer.q[rows], indexer.keys, indexer.weights[rows]
    query = int8.quantise_query(q, weights)
    bias = None if indexer.bias is None else int8.quantise_bias(q, weights, indexer.bias[rows])
    by_group = []
    for group in range(keys.groups):
        codes, scales, exists = keys.group(group).read_int8(request, positions)
        by_group.append(int8.group_scores(query, bias, keys.heads_of(group, q.shape[1]), codes, scales))
    scores = sum(by_group[1:], start=by_group[0])
    return (scores if bias is None else scores + bias.offset[:, None]).where(exists, math.nan)


def _request_tiles(like: Tensor, keys: Keys, elements_per_query: int) -> Iterator[tuple[int, slice, int]]:
    """As `query_tiles`, with runs that each belong to one request, and that request."""
    for batch, queries in query_tiles(like, elements_per_query):
        if keys.requests is None:
            yield batch, queries, batch
            continue
        start = queries.start
        for request, run in itertools.groupby(keys.requests[batch, queries].tolist()):
            stop = start + len(list(run))
            yield batch, slice(start, stop), request
            start = stop


def _visible(starts: Tensor | None, ends: Tensor | None, batch: int, queries: slice, positions: Tensor) -> Tensor:
    after = positions >= (0 if starts is None else starts[batch, queries, None])
    return after if ends is None else after & (positions < ends[batch, queries, None])


def _with_fp32_range(values: Tensor) -> Tensor:
    """Infinite where fp32 would overflow."""
    narrow = values.float()
    return values.where(narrow.isfinite(), narrow)


def _wide(like: Tensor) -> torch.dtype:
    return torch.float32 if like.is_mps else torch.float64
