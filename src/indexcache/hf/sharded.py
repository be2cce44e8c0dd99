"""Latent attention whose heads are divided among the ranks of a tensor-parallel group."""

from typing import Any

import torch
from torch import Tensor, distributed, nn


def head_group(kv_b_proj: nn.Module, layer: int) -> "distributed.ProcessGroup":
    """The ranks among which the module's outputs are divided."""
    for weight in kv_b_proj.parameters():
        if (mesh := getattr(weight, "device_mesh", None)) is not None:
            return mesh.get_group() if mesh.ndim == 1 else mesh.get_group("tp")
    raise ValueError(f"layer {layer}'s kv_b_proj serves only some heads, but has no DTensor to name the other ranks")


def local_part(weight: Any) -> Tensor | None:
    return weight.to_local() if hasattr(weight, "to_local") else weight


def with_summed_gradient(x: Tensor, group: "distributed.ProcessGroup") -> Tensor:
    """`x`, which every rank has, as the input of each rank's own heads.

    A sharded `kv_b_proj` sums its input's gradient over the ranks. Absorbed, it never sees that input.
    """
    return _SummedGradient.apply(x, group)


class _SummedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: "distributed.ProcessGroup") -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = grad.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total, group=ctx.group)
        return total, None
