"""The score by which a dense model selects its keys. The op is internal."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from indexcache import backends
from indexcache.backends.gates import Work
from indexcache.backends.interface import Pooling
from indexcache.cache.keys import Keys
from indexcache.ops import arguments, paged, shapes
from indexcache.ops.library import batched, can_skip_dispatcher, op, per_row

_INPUTS = "Tensor q, Tensor k, float scale, Tensor? starts, Tensor? ends"


def pooled_scores(
    q: Tensor,
    k: Tensor | paged.PagedCache,
    scale: float,
    *,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """The attention that all heads together pay to each key: `sum_h softmax_s(scale * q[t,h] . k[s])`, as fp32 [B,T,S].

    The arguments are those of `index_scores`, and pages hold floats. The softmax is over the keys that a query sees,
    and the others score -inf. So does a key for which some head's logit is not finite, and that head leaves it out.

    >>> pooled_scores(torch.zeros(1, 3, 8), torch.ones(4, 8), 1.0, ends=torch.tensor([2]))
    tensor([[1.5000, 1.5000,   -inf,   -inf]])
    """
    k, table, requests, format = paged.unpack("k", k)
    if format is not None:
        raise ValueError(f"k must hold floats, not the format {format!r}")
    arguments.tensors(q=q, k=k)
    starts, ends = arguments.bounds(starts, ends, q)
    call = q, k, arguments.real("scale", scale), starts, ends, arguments.choice("backend", backend), table, requests
    if can_skip_dispatcher(q, k, starts, ends, table, requests, or_cuda=True):
        return PooledScores(*call).run()
    return torch.ops.indexcache.pooled_scores.default(*call)


@op(f"pooled_scores({_INPUTS}, str? backend, Tensor? block_table, Tensor? requests) -> Tensor", no_grad=True)
class PooledScores(NamedTuple):
    q: Tensor
    k: Tensor
    scale: float
    starts: Tensor | None
    ends: Tensor | None
    backend: str | None
    block_table: Tensor | None
    requests: Tensor | None

    def allocate(self) -> Tensor:
        keys = Keys(self.k, self.block_table, self.requests)
        length = shapes.check_pooling(Pooling(self.q, keys, self.scale, self.starts, self.ends))
        return shapes.new_output("the scores of q and k", self.q, (*self.q.shape[:-2], length), torch.float32)

    def run(self) -> Tensor:
        out, has_batch = self.allocate(), self.q.dim() == 4
        q, scores = batched(has_batch, self.q, out)
        keys = Keys(self.k, self.block_table, self.requests).normalised(q, has_batch)
        kernels = backends.choose(self.backend, out.device, Work(("scores",), queries=q.shape[1]))
        if not out.numel() or keys.is_empty:
            return out.fill_(-math.inf)
        kernels.pooled_scores(Pooling(q, keys, self.scale, per_row(self.starts, q), per_row(self.ends, q)), scores)
        return out
