"""Random inputs of the ops, each in every form that some contender takes."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from indexcache import ops
from indexcache.bench.harness import Setting

PAGE = 64  # tokens
_FP8_FORMATS = {128: ("fp8", 132), 576: ("fp8_ds_mla", 656), 512: ("fp8_v4", 584)}  # and bytes, by a row's width


class OpShape(NamedTuple):
    queries: int
    heads: int
    head_dim: int
    keys: int
    top_k: int = 0  # 0 for an op that selects nothing
    groups: int = 0  # 0 for latent keys, which all heads share

    def __str__(self) -> str:
        groups = f" in {self.groups} groups" if self.groups else ""
        selected = f", k={self.top_k}" if self.top_k else ""
        return f"{self.queries} x {self.heads} heads{groups} x {self.head_dim}, {self.keys} keys{selected}"


@dataclass
class OpInputs:
    q: Tensor  # [T,H,D]
    k: Tensor  # [S,D]; or [S,G,D], in memory as transformers keeps it: [G,S,D]
    weights: Tensor  # [T,H]
    indices: Tensor  # [T,K]
    v: Tensor | None = None  # with groups only, as is the bias
    bias: Tensor | None = None

    @classmethod
    def random(cls, setting: Setting, shape: OpShape) -> "OpInputs":
        q, indices = setting.randn(shape.queries, shape.heads, shape.head_dim), random_lists(setting, shape)
        per_head = torch.randn(shape.queries, shape.heads, device=setting.device)
        if not shape.groups:
            return cls(q, setting.randn(shape.keys, shape.head_dim), per_head, indices)
        k, v = (setting.randn(shape.groups, shape.keys, shape.head_dim).transpose(0, 1) for _ in range(2))
        return cls(q, k, torch.ones_like(per_head), indices, v, bias=per_head)

    @cached_property
    def fp8(self) -> ops.PagedCache:
        return _paged(self.k, *_FP8_FORMATS[self.k.shape[-1]])

    @cached_property
    def int8(self) -> ops.PagedCache:
        return _paged(self.k, "int8", 132)

    @cached_property
    def slots(self) -> Tensor:
        """Where the indices lie in `fp8`."""
        return self.fp8.block_table[0][self.indices // PAGE] * PAGE + self.indices % PAGE

    @cached_property
    def q_e4m3(self) -> Tensor:
        return self.q.to(torch.float8_e4m3fn)

    @cached_property
    def k_e4m3(self) -> tuple[Tensor, Tensor]:
        return self.k.to(torch.float8_e4m3fn), self.weights.new_ones(len(self.k))


def random_lists(setting: Setting, shape: OpShape) -> Tensor:
    """Indices [T,K] that are scattered evenly, which is the worst case for the caches."""
    return torch.rand(shape.queries, shape.keys, device=setting.device).topk(shape.top_k).indices.sort().values.int()


def _paged(rows: Tensor, format: str, token_bytes: int) -> ops.PagedCache:
    """One request's rows [S,D], in shuffled pages."""
    table = torch.randperm(len(rows) // PAGE, dtype=torch.int32).to(rows.device)
    pages = rows.new_empty((len(table), PAGE, token_bytes), dtype=torch.uint8)
    slots = table[:, None] * PAGE + torch.arange(PAGE, device=rows.device)
    ops.write_cache(pages, slots.flatten(), rows, format=format)
    return ops.PagedCache(pages, table[None], format)
