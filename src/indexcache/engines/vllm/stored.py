"""Modules that take a checkpoint's tensors as they are stored, at any time and in any order.

They are no `nn.Module`s, so vLLM neither repacks their tensors nor swaps them out during a reload.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from indexcache.cache.weights import QuantizedWeight
from indexcache.checkpoint.schemes import Scheme, is_of_activations
from indexcache.checkpoint.shards import Entry
from indexcache.checkpoint.stored_weights import OVERALL_SCALES, PackedWeight, Weight, multiply, values_of

CODES = ("weight", "weight_packed")  # a matrix is stored as one or the other
SCALES = ("weight_scale", "weight_scale_inv", "scale", "qscale_weight")  # and its scales under any one of these
_OTHER_ROLES = (*OVERALL_SCALES, "weight_zero_point", "weight_shape", "weight_g_idx")
_DUMMY_SCALE = 1e-3  # as vLLM's dummy loader has it


class Context(NamedTuple):
    """What all of a model's stored modules have in common."""

    scheme: Scheme
    source: Path  # names the checkpoint in errors
    dtype: torch.dtype
    device: torch.device


class Split(NamedTuple):
    """A tensor-parallel rank's part of a matrix: some of its rows (axis 0), or of its columns."""

    axis: int = 0
    rank: int = 0
    ranks: int = 1


class Stored:
    """Small tensors, which every rank has whole and in fp32."""

    def __init__(self, name: str, context: Context, **shapes: tuple[int, ...]) -> None:
        """`shapes` are by role, which is the last part of a tensor's name."""
        self.name, self.context, self.shapes = name, context, shapes
        self.tensors: dict[str, Tensor] = {}

    def receive(self, role: str, tensor: Tensor) -> None:
        if role not in self.shapes or not is_plain(tensor):
            raise ValueError(f"indexcache cannot read {self.name}.{role}, since that module must not be quantised")
        self.check_shape(role, tuple(tensor.shape), self.shapes[role])
        self.tensors[role] = tensor.detach().to(self.context.device, torch.float32, copy=True)

    def missing(self) -> list[str]:
        return [f"{self.name}.{role}" for role in self.shapes if role not in self.tensors]

    def prepare(self) -> None:
        """Makes what the forward pass needs from the tensors that have come. It raises if they do not fit together."""

    def fill_at_random(self) -> None:
        for role, shape in self.shapes.items():
            self.receive(role, _DUMMY_SCALE * torch.randn(shape))

    def check_shape(self, role: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> None:
        if found != wanted:
            raise ValueError(f"{self.name}.{role} is {list(found)}, but the model's config needs {list(wanted)}")


@dataclass(frozen=True, slots=True)
class _Held(Entry):
    """A tensor in memory, as the readers of checkpoints take it. `shape` is of the whole, and `part` may be less."""

    part: Tensor

    def read(self) -> Tensor:
        return self.part


class ShardedLinear(Stored):
    """A rank's part of a linear layer, which stays quantised. The caller sums the outputs of split columns."""

    weight: Weight

    def __init__(self, name: str, context: Context, shape: tuple[int, int], split: Split, *, bias: bool) -> None:
        """`shape` is [out,in], of the whole."""
        super().__init__(name, context, **({"bias": shape[:1]} if bias else {}))
        if shape[split.axis] % split.ranks:
            raise ValueError(f"{split.ranks} tensor-parallel ranks cannot divide {name}, which is {list(shape)}")
        self.shape, self.split = shape, split
        self.bias: Tensor | None = None
        self._parts: dict[str, _Held] = {}

    def __call__(self, x: Tensor) -> Tensor:
        return multiply(x, self.weight, self.bias)

    def receive(self, role: str, tensor: Tensor) -> None:
        """Scales are kept whole, and only the rank's part of the codes or values."""
        if role in self.shapes:
            return super().receive(role, tensor)
        if role not in (*CODES, *SCALES, *_OTHER_ROLES) and not is_of_activations(role):
            raise ValueError(f"the model's config has no place for {self.name}.{role}")
        part, dtype = tensor.detach(), tensor.dtype
        if role in CODES:
            has_values = is_plain(tensor)
            if has_values or tensor.dtype == torch.float8_e4m3fn or tensor.dim() != 2:  # other codes may be packed
                self.check_shape(role, tuple(tensor.shape), self.shape)
            if self.split.axis == 1 and self.split.ranks > 1 and self.shape[1] % tensor.shape[1]:
                raise ValueError(f"{self.name}.{role} has padded rows, which tensor-parallel ranks cannot divide")
            part, dtype = self._own_part(role, part), self.context.dtype if has_values else dtype
        replaced = CODES if role in CODES else SCALES if role in SCALES else ()
        self._parts = {other: held for other, held in self._parts.items() if other not in replaced}
        vars(self).pop("weight", None)  # or an update would hold the model twice
        part = part.to(self.context.device, dtype, copy=True, memory_format=torch.contiguous_format)
        self._parts[role] = _Held(f"{self.name}.{role}", self.context.source, 0, dtype, tuple(tensor.shape), part)

    def missing(self) -> list[str]:
        return super().missing() + ([] if self._parts.keys() & CODES else [f"{self.name}.weight"])

    def prepare(self) -> None:
        weights = self.context.scheme.weights({held.name: held for held in self._parts.values()})
        if (stored := weights.get(f"{self.name}.weight")) is None:
            raise ValueError(f"the checkpoint has {self.name}.weight_packed, but no scales for it")
        self.check_shape("weight", stored.shape, self.shape)
        weight = stored.read()
        if self.split.ranks > 1 and isinstance(weight, QuantizedWeight):
            weight = self._with_own_scales(weight)
        elif self.split.ranks > 1 and isinstance(weight, PackedWeight):
            weight = weight._replace(parts={role: self._for_unpacking(role, x) for role, x in weight.parts.items()})
        # Only the CPU has kernels that read codes.
        self.weight = weight if self.context.device.type == "cpu" else values_of(weight, self.context.dtype)
        if "bias" in self.tensors:
            self.bias = self._own_bias(self.tensors["bias"].to(self.context.dtype))

    def fill_at_random(self) -> None:
        super().fill_at_random()
        self.receive("weight", torch.empty(self.shape).uniform_(-_DUMMY_SCALE, _DUMMY_SCALE))

    def _own_part(self, role: str, tensor: Tensor) -> Tensor:
        axis, rank, ranks = self.split
        if tensor.shape[axis] % ranks:
            raise ValueError(f"{ranks} tensor-parallel ranks cannot divide {self.name}.{role}, {list(tensor.shape)}")
        return tensor.chunk(ranks, axis)[rank]

    def _own_bias(self, bias: Tensor) -> Tensor | None:
        if self.split.axis == 0:
            return self._own_part("bias", bias)
        return bias if self.split.rank == 0 else None  # the sum over the ranks must have it once

    def _with_own_scales(self, weight: QuantizedWeight) -> QuantizedWeight:
        """Where the rank's part starts inside a block, the blocks are divided until it starts on an edge."""
        axis, rank, ranks = self.split
        size, whole_block = self.shape[axis] // ranks, weight.block[axis]
        start = rank * size
        block = math.gcd(whole_block, start)
        blocks = torch.arange(start, start + size, block, device=weight.scales.device) // whole_block
        scales = weight.scales.index_select(axis, blocks)
        if axis == 0:
            return weight._replace(scales=scales, block=(block, weight.block[1]))
        return weight._replace(scales=scales, block=(weight.block[0], block), columns=size)

    def _for_unpacking(self, role: str, tensor: Tensor) -> Tensor:
        """The rank's part of a tensor that compressed-tensors will read."""
        axis, _, ranks = self.split
        if role == "weight_shape":
            return tensor // tensor.new_tensor([ranks, 1] if axis == 0 else [1, ranks])
        is_for_all_ranks = tensor.numel() == 1 or (axis == 1 and tensor.shape[1] == 1)
        return tensor if role in CODES or is_for_all_ranks else self._own_part(role, tensor)


def is_plain(tensor: Tensor) -> bool:
    """Whether it holds values rather than codes."""
    return tensor.is_floating_point() and tensor.itemsize > 1
