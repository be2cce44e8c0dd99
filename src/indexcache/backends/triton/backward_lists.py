"""The lists of a run of one sample's queries, and the launches that both backward passes make over them.

A reader is one group of one query. The kernels take these tensors, which are contiguous but for the keys and values:

    positions   int32 [readers, listed]     the rows that count, and -1; `listed` is `tiles` times KEYS
    stops       int32 [readers]             one past a list's last row; no tile beyond it is written or read
    heads       [readers, HEADS, columns]   the queries, or the outputs' gradients, as operands
    weights     [readers, listed, PITCH]    operands too, with zeros for a position of -1 and past the last head
    keys        the address of [S,G,D], and its three strides

Many queries add to one row's gradient, and atomic additions would do so in any order. So each entry's term is written
out, the entries are sorted by row, and one program adds up each row's. Nothing is read on the host.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from indexcache.backends.tiles import spans
from indexcache.backends.triton import backward_sums
from indexcache.backends.triton.runtime import Plan, power_of_two, strided

RUN_BYTES = 256 << 20  # of weights and terms, unless a single query needs more
# A tile's keys, heads and columns. fp32 is multiplied without tensor cores, which would round it.
TILES = {torch.bfloat16: (128, 64, 64), torch.float32: (64, 32, 32)}
ROWS_ADDED_TOGETHER = 8


class BackwardTiling(NamedTuple):
    """How a call is cut into tiles. They fit the registers and shared memory; none has been timed on a GPU."""

    architecture: str
    operand: torch.dtype
    heads: int  # of a group
    groups: int
    keys: int  # these three are a tile's
    block_heads: int
    width: int

    @classmethod
    def choose(cls, architecture: str, operand: torch.dtype, heads: int, groups: int) -> "BackwardTiling":
        """fp16 is multiplied as fp32, since the gradient of a logit is often too small for it."""
        operand = torch.bfloat16 if operand == torch.bfloat16 else torch.float32
        keys, block_heads, width = TILES[operand]
        return cls(architecture, operand, heads, groups, keys, min(power_of_two(heads), block_heads), width)

    @property
    def head_blocks(self) -> int:
        return math.ceil(self.heads / self.block_heads)

    @property
    def pitch(self) -> int:
        return self.head_blocks * self.block_heads

    def strips(self, columns: int) -> int:
        return math.ceil(columns / self.width)

    def runs(self, queries: int, listed: int, weight_sets: int, term_columns: int) -> list[slice]:
        entry_bytes = weight_sets * self.pitch * self.operand.itemsize + 4 * term_columns + 32  # the last for sorting
        return spans(queries, max(1, RUN_BYTES // (self.groups * (listed + self.keys) * entry_bytes)))

    def as_heads(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.operand).contiguous()

    def plan(self, kernel: Any, **constants: int) -> Plan:
        tile = {"KEYS": self.keys, "BLOCK_HEADS": self.block_heads, "WIDTH": self.width}
        sizes = {"HEADS": self.heads, "GROUPS": self.groups, "PITCH": self.pitch}
        return _plan(kernel, self.architecture, self.operand, **tile, **sizes, **constants)


class Weighted(NamedTuple):
    weights: Tensor
    heads: Tensor


class Lists:
    def __init__(self, layout: BackwardTiling, positions: Tensor) -> None:
        """`positions` is [T,G,K] or [T,1,K], with -1 for an entry that does not count."""
        self.layout, self.queries = layout, len(positions)
        self.readers, self.tiles = self.queries * layout.groups, math.ceil(positions.shape[-1] / layout.keys)
        self.positions = self.padded(positions, torch.int32, -1)
        counted = torch.arange(1, self.positions.shape[-1] + 1, dtype=torch.int32, device=positions.device)
        self.stops = counted.where(self.positions >= 0, 0).amax(-1)

    @property
    def weighing_programs(self) -> int:
        return self.readers * self.tiles * self.layout.head_blocks

    def padded(self, entries: Tensor, dtype: torch.dtype, filler: int) -> Tensor:
        """[T,G,listed]."""
        shape = self.queries, self.layout.groups, self.tiles * self.layout.keys
        result = entries.new_full(shape, filler, dtype=dtype)
        result[..., : entries.shape[-1]] = entries
        return result

    def new_weights(self) -> Tensor:
        return self.positions.new_empty((*self.positions.shape, self.layout.pitch), dtype=self.layout.operand)

    def sum_rows(self, weights: Tensor, keys: Tensor, grad_q: Tensor) -> None:
        layout, columns = self.layout, keys.shape[-1]
        programs = self.readers * layout.head_blocks * layout.strips(columns)
        plan = layout.plan(backward_sums.sum_rows, COLUMNS=columns)
        plan.launch(programs, keys, weights, strided(keys), self.positions, self.stops, grad_q, self.tiles)

    def add_to_rows(self, gradient: Tensor, first: Weighted, second: Weighted | None = None) -> None:
        """`gradient` is fp32 [S,G,columns]. The second heads may have fewer columns."""
        layout, columns = self.layout, gradient.shape[-1]
        terms = gradient.new_empty((*self.positions.shape, columns))
        more_columns = 0 if second is None else second.heads.shape[-1]
        plan = layout.plan(backward_sums.make_terms, COLUMNS=columns, MORE_COLUMNS=more_columns)
        programs = self.readers * self.tiles * layout.strips(columns)
        plan.launch(programs, terms, *first, *(second or (None, None)), self.stops, terms, self.tiles)

        rows, width = ROWS_ADDED_TOGETHER, min(power_of_two(columns), 256)
        blocks = math.ceil(len(gradient) * layout.groups / rows)
        ordered, order = self._by_row
        bounds = torch.searchsorted(ordered, torch.arange(blocks * rows + 1, device=order.device))
        plan = _plan(backward_sums.add_terms, layout.architecture, None, COLUMNS=columns, ROWS=rows, WIDTH=width)
        plan.launch(blocks * math.ceil(columns / width), terms, terms, order, bounds, gradient)

    def add_to_every_row(self, gradient: Tensor, weighted: Weighted) -> None:
        """As `add_to_rows`, where entry s of every list is s or -1."""
        layout, columns = self.layout, gradient.shape[-1]
        programs = self.tiles * layout.groups * layout.strips(columns)
        plan = layout.plan(backward_sums.add_queries, COLUMNS=columns)
        plan.launch(programs, gradient, *weighted, self.stops, gradient, self.tiles, self.queries, len(gradient))

    @functools.cached_property
    def _by_row(self) -> tuple[Tensor, Tensor]:
        """Each entry's row of a gradient, ascending and negative for a position of -1; and those entries' numbers."""
        groups = torch.arange(self.layout.groups, device=self.positions.device)
        ordered, order = (self.positions.long() * len(groups) + groups[:, None]).flatten().sort(stable=True)
        return ordered, order


@functools.cache
def _plan(kernel: Any, architecture: str, operand: torch.dtype | None, **constants: Any) -> Plan:
    """The operand is part of the key because a plan remembers a failure to build."""
    return Plan(kernel, architecture, warps=8, stages=1 if architecture.startswith("gfx") else 2, **constants)
