"""The indexer's ops as torch.library knows them, and the step from each to a back end."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from indexcache import backends
from indexcache.backends.gates import Work
from indexcache.backends.interface import Indexer
from indexcache.cache.keys import Keys
from indexcache.ops import shapes
from indexcache.ops.arguments import INT32_MAX
from indexcache.ops.library import PAGING, batched, batched_or_none, op, per_row

_INPUTS = "Tensor q, Tensor k, Tensor weights"
_BOUNDS = "Tensor? starts, Tensor? ends"
_SELECTION = "SymInt top_k, bool best_first, SymInt offset"
_OPTIONS = f"str? backend, {PAGING}, bool int8, Tensor? bias=None, Tensor? candidates=None"


@op(f"index_scores({_INPUTS}, {_BOUNDS}, {_OPTIONS}) -> Tensor")
class IndexScores(NamedTuple):
    q: Tensor
    k: Tensor
    weights: Tensor
    starts: Tensor | None
    ends: Tensor | None
    backend: str | None
    block_table: Tensor | None
    requests: Tensor | None
    format: str | None
    int8: bool
    bias: Tensor | None = None
    candidates: Tensor | None = None

    def allocate(self) -> Tensor:
        keys = shapes.check_indexer(_as_given(self))
        columns = keys if self.candidates is None else self.candidates.shape[-1]
        return shapes.new_output("the scores of q and k", self.q, (*self.q.shape[:-2], columns), torch.float32)

    def run(self) -> Tensor:
        out = self.allocate()
        indexer = _for_backend(self)
        kernels = backends.choose(self.backend, out.device, Work(("scores",), queries=self.q.shape[-3]))
        if not out.numel() or indexer.keys.is_empty:
            return out.fill_(-math.inf)
        kernels.index_scores(backends.with_readable_queries(kernels, indexer), *batched(self.q.dim() == 4, out))
        return out


@op(f"select({_INPUTS}, {_BOUNDS}, {_SELECTION}, {_OPTIONS}) -> Tensor", no_grad=True)
class Select(NamedTuple):
    q: Tensor
    k: Tensor
    weights: Tensor
    starts: Tensor | None
    ends: Tensor | None
    top_k: int
    best_first: bool
    offset: int
    backend: str | None
    block_table: Tensor | None
    requests: Tensor | None
    format: str | None
    int8: bool
    bias: Tensor | None = None
    candidates: Tensor | None = None

    def allocate(self) -> Tensor:
        keys = shapes.check_indexer(_as_given(self))
        shapes.check_selection(keys, self.top_k, self.offset)
        return shapes.new_output("top_k for each query", self.q, (*self.q.shape[:-2], self.top_k), torch.int32)

    def run(self) -> Tensor:
        out = self.allocate()
        indexer = _for_backend(self)
        kernels = backends.choose(self.backend, out.device, Work(("scores", "topk"), self.top_k, self.q.shape[-3]))
        if not out.numel() or indexer.keys.is_empty or not indexer.columns:
            return out.fill_(-1)
        indexer = backends.with_readable_queries(kernels, indexer)
        kernels.select(indexer, self.best_first, self.offset, *batched(self.q.dim() == 4, out))
        return out


@op(f"topk(Tensor scores, {_BOUNDS}, {_SELECTION}, str? backend) -> Tensor", no_grad=True)
class Topk(NamedTuple):
    scores: Tensor
    starts: Tensor | None
    ends: Tensor | None
    top_k: int
    best_first: bool
    offset: int
    backend: str | None

    def allocate(self) -> Tensor:
        scores = self.scores
        shapes.check_scores(scores, self.starts, self.ends)
        shapes.check_selection(scores.shape[-1], self.top_k, self.offset)
        return shapes.new_output("top_k for each query", scores, (*scores.shape[:-1], self.top_k), torch.int32)

    def run(self) -> Tensor:
        out = self.allocate()
        kernels = backends.choose(self.backend, out.device, Work(("topk",), self.top_k, out.shape[-2]))
        if not self.scores.numel():
            return out.fill_(-1)
        scores, rows = batched(out.dim() == 3, self.scores, out)
        starts, ends = per_row(self.starts, rows), per_row(self.ends, rows)
        kernels.topk(scores, starts, ends, self.best_first, self.offset, rows)
        return out


@op("causal_ends(SymInt query_len, SymInt start_pos, SymInt ratio, Device? device) -> Tensor")
class CausalEnds(NamedTuple):
    query_len: int
    start_pos: int
    ratio: int
    device: torch.device | None

    def allocate(self) -> Tensor:
        if self.start_pos + self.query_len > INT32_MAX:
            raise ValueError(f"start_pos + query_len must fit in int32, not {self.start_pos + self.query_len}")
        return torch.empty(self.query_len, dtype=torch.int32, device=self.device)

    def run(self) -> Tensor:
        out, first = self.allocate(), self.start_pos + 1
        return out.copy_(torch.arange(first, first + self.query_len, device=self.device) // self.ratio)


def _as_given(call: IndexScores | Select) -> Indexer:
    """The inputs in the caller's shapes, to be checked."""
    keys = Keys(call.k, call.block_table, call.requests, call.format)
    int8 = call.int8 or call.format == "int8"
    return Indexer(call.q, keys, call.weights, call.starts, call.ends, int8, call.bias, call.candidates)


def _for_backend(call: IndexScores | Select) -> Indexer:
    """Inputs whose shapes have been checked, in the shapes that interface.py promises."""
    has_batch = call.q.dim() == 4
    q, weights = batched(has_batch, call.q, call.weights)
    bias, candidates = batched_or_none(has_batch, call.bias, call.candidates)
    keys = Keys(call.k, call.block_table, call.requests, call.format).normalised(q, has_batch)
    if candidates is not None:
        shapes.check_candidate_values(candidates, keys.length)
    int8 = call.int8 or call.format == "int8"
    return Indexer(q, keys, weights, per_row(call.starts, q), per_row(call.ends, q), int8, bias, candidates)
