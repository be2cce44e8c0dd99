"""Random inputs of the ops, each in every form that some contender takes."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from indexcache import ops
from indexcache.bench.timing import Setting

PAGE = 64  # tokens
_TOKEN_BYTES = {"fp8": 132, "int8": 132, "fp8_ds_mla": 656, "fp8_v4": 584}


@dataclass
class IndexerInputs:
    q: Tensor  # [T,H,128]
    k: Tensor
    weights: Tensor

    @classmethod
    def random(cls, setting: Setting, queries: int, heads: int, keys: int) -> "IndexerInputs":
        weights = torch.randn(queries, heads, device=setting.device)
        return cls(setting.randn(queries, heads, 128), setting.randn(keys, 128), weights)

    @cached_property
    def fp8(self) -> ops.PagedCache:
        return paged(self.k, "fp8")

    @cached_property
    def int8(self) -> ops.PagedCache:
        return paged(self.k, "int8")

    @cached_property
    def q_e4m3(self) -> Tensor:
        return self.q.to(torch.float8_e4m3fn)

    @cached_property
    def k_e4m3(self) -> tuple[Tensor, Tensor]:
        return self.k.to(torch.float8_e4m3fn), self.weights.new_ones(len(self.k))


@dataclass
class AttentionInputs:
    q: Tensor  # [T,H,D]
    kv: Tensor
    fp8: ops.PagedCache
    indices: Tensor

    @cached_property
    def slots(self) -> Tensor:
        """Where the indices lie in `fp8`."""
        return self.fp8.block_table[0][self.indices // PAGE] * PAGE + self.indices % PAGE


class GroupedShape(NamedTuple):
    heads: int
    groups: int
    head_dim: int
    keys: int
    top_k: int

    def describe(self, queries: int) -> str:
        heads = f"{self.heads} heads in {self.groups} groups x {self.head_dim}"
        return f"{queries} x {heads}, {self.keys} keys, k={self.top_k}"


@dataclass
class GroupedInputs:
    q: Tensor  # [T,H,D]
    k: Tensor  # [S,G,D], in memory as transformers keeps it: [G,S,D]
    v: Tensor
    weights: Tensor  # [T,H]
    bias: Tensor
    indices: Tensor  # [T,K], scattered at random, which is the worst case for the caches

    @classmethod
    def random(cls, setting: Setting, queries: int, shape: GroupedShape) -> "GroupedInputs":
        k, v = (setting.randn(shape.groups, shape.keys, shape.head_dim).transpose(0, 1) for _ in range(2))
        bias = torch.randn(queries, shape.heads, device=setting.device)
        indices = ops.topk(torch.rand(queries, shape.keys, device=setting.device), shape.top_k)
        return cls(setting.randn(queries, shape.heads, shape.head_dim), k, v, torch.ones_like(bias), bias, indices)


def paged(rows: Tensor, format: str) -> ops.PagedCache:
    """One request's rows [S,D], in shuffled pages."""
    table = torch.randperm(len(rows) // PAGE, dtype=torch.int32).to(rows.device)
    pages = rows.new_empty((len(table), PAGE, _TOKEN_BYTES[format]), dtype=torch.uint8)
    slots = table[:, None] * PAGE + torch.arange(PAGE, device=rows.device)
    ops.write_cache(pages, slots.flatten(), rows, format=format)
    return ops.PagedCache(pages, table[None], format)
