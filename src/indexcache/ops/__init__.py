"""The public ops. B is the batch, T the queries, S the keys, H the heads, G the key groups and D the head size.

The B axis may be left out of all of a call's tensors. Floating inputs are fp32, bf16 or fp16, and integer ones int32
or int64, with any strides. Keys with as many axes as `q` are grouped: head h reads group `h // (H / G)`.
Query t sees the keys `starts[t] <= s < ends[t]`; both are [T] or [B,T], and the default is every key.
A `PagedCache` may stand for `k`, `kv` or `v`.
`backend` names a back end, which then serves the call or raises. By default the fastest one is chosen.
"""

from typing import Literal

import torch
from torch import Tensor

from indexcache.ops import (  # noqa: F401 (importing a module registers its ops)
    arguments,
    attention,
    autograd,
    indexer_ops,
    linear,
    paged,
    pooled,
    quantized,
    rows,
    teacher,
)
from indexcache.ops.library import can_skip_dispatcher
from indexcache.ops.paged import PagedCache, hadamard, write_cache

__all__ = ["PagedCache", "causal_ends", "hadamard", "index_scores", "select", "sparse_attention", "topk", "write_cache"]

_ops = torch.ops.indexcache


def index_scores(
    q: Tensor,
    k: Tensor | PagedCache,
    weights: Tensor,
    *,
    bias: Tensor | None = None,
    candidates: Tensor | None = None,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    int8: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Indexer scores: `sum_h weights[t,h] * relu(q[t,h] . k[s] + bias[t,h])`, as fp32 [B,T,S].

    `q` is [B,T,H,D], `k` is [B,S,D] or [B,S,G,D], and `weights` and `bias` are [B,T,H]. A key that is unseen, or whose
    score meets a NaN, an infinity or an overflow, scores -inf. Differentiable in `q`, `k`, `weights` and `bias`.

    `q` may be float8_e4m3fn, with its scale in `weights`. Nothing then has a gradient, and with "fp8" pages a GPU
    from Ada on multiplies in FP8, whose sums keep fewer bits.

    `candidates` [B,T,C] holds ascending columns of `k`, and then -1. Only those are scored, into [B,T,C].

    `int8` rounds the inputs to integers, whose scores have the same bits on every back end and no gradient.
    A cache in the "int8" format implies it.

    >>> import torch
    >>> from indexcache import index_scores
    >>> q, k = torch.eye(2)[None], torch.tensor([[3.0, -4], [1, 1]])  # one query of two heads, and two keys
    >>> index_scores(q, k, torch.ones(1, 2))
    tensor([[3., 2.]])
    >>> index_scores(q, k, torch.ones(1, 2), candidates=torch.tensor([[1, -1]]))
    tensor([[2., -inf]])
    """
    k, table, requests, format = paged.unpack("k", k)
    arguments.differentiable(q=q, k=k, weights=weights)
    if bias is not None:
        arguments.differentiable(bias=bias)
    if q.dtype == torch.float8_e4m3fn and torch.is_grad_enabled():
        arguments.constants("with an e4m3 q", q=q, k=k, weights=weights, bias=bias)
    if candidates is not None:
        arguments.tensors(candidates=candidates)
    starts, ends = arguments.bounds(starts, ends, q)
    backend, int8 = arguments.choice("backend", backend), arguments.flag("int8", int8)
    call = q, k, weights, starts, ends, backend, table, requests, format, int8, bias, candidates
    if can_skip_dispatcher(q, k, weights, starts, ends, table, requests, bias, candidates, or_cuda=True):
        return indexer_ops.IndexScores(*call).run()
    return _ops.index_scores.default(*call)


def topk(
    scores: Tensor,
    top_k: int,
    *,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    order: Literal["position", "score"] = "position",
    offset: int = 0,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """The exact `top_k` best columns of each row of `scores` [B,T,S], as int32 [B,T,top_k].

    Ties go to the lower column, and a score that is not finite is never chosen. Each row holds columns plus
    `offset`, ascending or (`order="score"`) best first, and then -1 to its end. `out` receives the result, and
    may be a column slice of a wider buffer.

    >>> import torch
    >>> from indexcache import topk
    >>> topk(torch.tensor([[1.0, 7, 3, 7]]), 3, order="score")
    tensor([[1, 3, 2]], dtype=torch.int32)
    """
    arguments.tensors(scores=scores)
    starts, ends = arguments.bounds(starts, ends, scores)
    selection = arguments.selection(top_k, order, offset)
    if out is not None:
        arguments.out(out, (*scores.shape[:-1], top_k), scores)
    call = scores, starts, ends, *selection, arguments.choice("backend", backend)
    is_direct = can_skip_dispatcher(scores, starts, ends, or_cuda=True)
    indices = indexer_ops.Topk(*call).run() if is_direct else _ops.topk.default(*call)
    return indices if out is None else out.copy_(indices)


def select(
    q: Tensor,
    k: Tensor | PagedCache,
    weights: Tensor,
    top_k: int,
    *,
    bias: Tensor | None = None,
    candidates: Tensor | None = None,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    order: Literal["position", "score"] = "position",
    offset: int = 0,
    out: Tensor | None = None,
    int8: bool = False,
    backend: str | None = None,
) -> Tensor:
    """`topk(index_scores(q, k, weights), top_k)` without the [B,T,S] scores: int32 [B,T,top_k].

    The arguments are those of `index_scores` and `topk`. With `candidates` too, the result holds columns of `k`.

    >>> import torch
    >>> from indexcache import causal_ends, select
    >>> q, k = torch.ones(3, 4, 8), torch.arange(3.0).view(3, 1, 1).expand(3, 2, 8)  # four heads in two groups
    >>> select(q, k, torch.ones(3, 4), 2, ends=causal_ends(3)).tolist()
    [[0, -1], [0, 1], [1, 2]]
    """
    k, table, requests, format = paged.unpack("k", k)
    arguments.tensors(q=q, k=k, weights=weights)
    if bias is not None:
        arguments.tensors(bias=bias)
    if candidates is not None:
        arguments.tensors(candidates=candidates)
    starts, ends = arguments.bounds(starts, ends, q)
    selection = arguments.selection(top_k, order, offset)
    if out is not None:
        arguments.out(out, (*q.shape[:-2], top_k), q)
    backend, int8 = arguments.choice("backend", backend), arguments.flag("int8", int8)
    call = q, k, weights, starts, ends, *selection, backend, table, requests, format, int8, bias, candidates
    is_direct = can_skip_dispatcher(q, k, weights, starts, ends, table, requests, bias, candidates, or_cuda=True)
    indices = indexer_ops.Select(*call).run() if is_direct else _ops.select.default(*call)
    return indices if out is None else out.copy_(indices)


def sparse_attention(
    q: Tensor,
    kv: Tensor | PagedCache,
    indices: Tensor,
    *,
    scale: float,
    v: Tensor | PagedCache | None = None,
    v_dim: int | None = None,
    sink: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Attention of `q` [B,T,H,D] over the rows of `kv` [B,S,D] or [B,S,G,D] that `indices` names.

    `indices` is [B,T,K] for all heads, or [B,T,G,K] with a list for each group. An index outside [0, S) is ignored
    and no causal mask is added. The values are the first `v_dim` columns, by default all, of `v` or else of `kv`.
    `v` has the shape of `kv` but for its last size. `sink` [H] adds `exp(sink)` to each softmax's denominator.

    Returns `out` [B,T,H,v_dim] in the dtype of `q`, and the fp32 natural log-sum-exp [B,T,H] without the sink.
    A query with no valid index gets 0 and -inf. Both are differentiable in `q`, `kv`, `v` and `sink`.

    >>> import torch
    >>> from indexcache import sparse_attention
    >>> q, k, v = torch.zeros(1, 4, 8), torch.ones(3, 2, 8), torch.arange(6.0).view(3, 2, 1)
    >>> out, lse = sparse_attention(q, k, torch.tensor([[0, 2]]), v=v, scale=8**-0.5)
    >>> out.flatten()  # the mean of rows 0 and 2, in each head's group
    tensor([2., 2., 3., 3.])
    """
    if v is not None:
        v = paged.unpack_values(v, kv)
        arguments.differentiable(v=v)
    kv, table, requests, format = paged.unpack("kv", kv)
    arguments.differentiable(q=q, kv=kv)
    arguments.tensors(indices=indices)
    if sink is not None:
        arguments.differentiable(sink=sink)
    if v_dim is not None:
        v_dim = arguments.integer("v_dim", v_dim, least=1)
    scale, backend = arguments.real("scale", scale), arguments.choice("backend", backend)
    call = q, kv, indices, scale, v_dim, sink, backend, table, requests, format, v
    is_direct = can_skip_dispatcher(q, kv, indices, sink, table, requests, v, or_cuda=True)
    out, lse = attention.SparseAttention(*call).run() if is_direct else _ops.sparse_attention.default(*call)
    return out, lse


def causal_ends(
    query_len: int, *, start_pos: int = 0, ratio: int = 1, device: torch.device | str | None = None
) -> Tensor:
    """The `ends` of causal attention, as int32 [T]: `(start_pos + t + 1) // ratio`.

    `ratio` is the number of tokens that one compressed key stands for.

    >>> from indexcache import causal_ends
    >>> causal_ends(3, start_pos=10)
    tensor([11, 12, 13], dtype=torch.int32)
    """
    return _ops.causal_ends.default(
        arguments.integer("query_len", query_len, least=0),
        arguments.integer("start_pos", start_pos, least=0),
        arguments.integer("ratio", ratio, least=1),
        torch.device(device) if device is not None else None,
    )
