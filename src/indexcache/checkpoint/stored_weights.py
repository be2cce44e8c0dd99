"""A weight as a checkpoint stores it, in one tensor or several, and the same weight once it has been read."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from indexcache.cache.weights import QuantizedWeight
from indexcache.checkpoint.shards import Entry
from indexcache.ops import linear
from indexcache.ops.quantized import dequantize, quantized_linear

Parts = dict[str, Tensor]  # by role, as compressed-tensors names them: "weight", "weight_scale" and so on
OVERALL_SCALES = ("weight_scale_2", "weight_global_scale")  # of NVFP4: modelopt's multiplies, and the other divides

_TILE = 1 << 24  # elements that change their dtype at a time


class PackedWeight(NamedTuple):
    """One that our kernels do not read, so that it is unpacked whole for each product."""

    parts: Parts
    unpack: Callable[[Parts], Tensor]


Weight = Tensor | QuantizedWeight | PackedWeight


@dataclass(frozen=True, eq=False, slots=True)
class StoredWeight:
    entries: dict[str, Entry]  # by role; the first holds the values or their codes
    shape: tuple[int, ...]  # of the values
    interpret: Callable[[Parts], Weight] | None = None  # None if it is not quantised

    def __deepcopy__(self, memo: object) -> "StoredWeight":
        return self  # a store knows it by its identity

    @property
    def main(self) -> Entry:
        return next(iter(self.entries.values()))

    @property
    def is_quantized(self) -> bool:
        return self.interpret is not None

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.entries.values())

    @property
    def has_separate_rows(self) -> bool:
        """Whether each of its tensors has a row for each of its own, or else one element."""
        return all(math.prod(x.shape) == 1 or x.shape[0] == self.shape[0] for x in self.entries.values())

    def at(self, index: int) -> "StoredWeight":
        """One matrix of a stack."""
        entries = {role: entry.at(index) for role, entry in self.entries.items()}
        return StoredWeight(entries, self.shape[1:], self.interpret)

    def read(self) -> Weight:
        return self.from_parts({role: entry.read() for role, entry in self.entries.items()})

    def read_rows(self, rows: list[int]) -> Parts:
        """For one that has separate rows."""
        return {role: x.read() if math.prod(x.shape) == 1 else x.read_rows(rows) for role, x in self.entries.items()}

    def from_parts(self, parts: Parts) -> Weight:
        return parts["weight"] if self.interpret is None else self.interpret(parts)

    def read_values(self, dtype: torch.dtype | None = None) -> Tensor:
        """Dequantised, by default to fp32. What is not quantised keeps its dtype by default."""
        if self.is_quantized and len(self.shape) > 2:
            return torch.stack([self.at(index).read_values(dtype) for index in range(self.shape[0])])
        return values_of(self.read(), dtype or (torch.float32 if self.is_quantized else self.main.dtype))


def values_of(weight: Weight, dtype: torch.dtype) -> Tensor:
    if isinstance(weight, QuantizedWeight):
        return dequantize(weight, dtype)
    return (weight.unpack(weight.parts) if isinstance(weight, PackedWeight) else weight).to(dtype)


def rows_of(weight: Weight, rows: list[int]) -> Weight:
    """For one that was stored with separate rows."""

    def select(tensor: Tensor) -> Tensor:
        return tensor if tensor.numel() == 1 else tensor[rows]

    if isinstance(weight, QuantizedWeight):
        return weight._replace(codes=weight.codes[rows], scales=select(weight.scales))
    if isinstance(weight, PackedWeight):
        return weight._replace(parts={role: select(part) for role, part in weight.parts.items()})
    return weight[rows]


def on_device(weight: Weight, device: torch.device) -> Weight:
    if isinstance(weight, QuantizedWeight):
        if weight.codes.device == device:
            return weight
        return weight._replace(codes=weight.codes.to(device), scales=weight.scales.to(device))
    if isinstance(weight, PackedWeight):
        return weight._replace(parts={role: part.to(device) for role, part in weight.parts.items()})
    return weight.to(device)


def multiply(x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    """A linear layer, in the dtype of `x`."""
    if isinstance(weight, QuantizedWeight):
        return quantized_linear(x, weight, bias)
    matrix = weight.unpack(weight.parts) if isinstance(weight, PackedWeight) else weight
    if matrix.dtype == x.dtype:
        return linear.linear(x, matrix, bias)
    tiles = matrix.split(max(1, _TILE // matrix.shape[1]))
    product = torch.cat([functional.linear(x, tile.to(x.dtype)) for tile in tiles], -1)
    return product if bias is None else product + bias
