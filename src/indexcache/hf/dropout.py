"""Absorbing a `kv_b_proj` whose adapter drops some of its input, as LoRA does in training.

Such a module is no matrix, since each token has a mask of its own. But it is linear in the latent and the dropped
latent together, so the latter rides along as more columns of the row. For plain LoRA, `A(dropout(latent))` does.
"""

import contextlib
import functools
import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class _Branch(NamedTuple):
    """By their names in the module."""

    dropout: str
    last: str  # the part whose output rides along: the dropout itself, or the projection after it


def has_active_dropout(module: nn.Module) -> bool:
    return any(map(_is_active, module.modules()))


def without_dropout(module: nn.Module, latents: Tensor, layer: int) -> tuple[nn.Module, Tensor]:
    """Wider latents [B,1,S,*], and a linear module that gives for them what `module` would for `latents`."""
    branches, columns = _branches(module), [latents]
    for branch in branches:
        dropped = module.get_submodule(branch.dropout)(latents)
        if branch.last != branch.dropout:
            projection: Any = module.get_submodule(branch.last)
            dropped = projection(dropped.to(projection.weight.dtype))
        columns.append(dropped.to(latents.dtype))
    return _GivenBranches(module, branches, [x.shape[-1] for x in columns], layer), torch.cat(columns, -1)


def _is_active(module: nn.Module) -> bool:
    return isinstance(module, nn.Dropout) and module.training and module.p > 0


def _branches(module: nn.Module) -> list[_Branch]:
    branches, parts = [], dict(module.named_modules())
    for name, part in parts.items():
        if _is_active(part):
            adapter = name.removeprefix("lora_dropout.")
            projection, is_variant = f"lora_A.{adapter}", adapter in getattr(module, "lora_variant", ())
            branches.append(_Branch(name, projection if projection in parts and not is_variant else name))
    return branches


class _GivenBranches(nn.Module):
    """Takes each branch's output from the later columns of its own input."""

    def __init__(self, inner: nn.Module, branches: list[_Branch], widths: list[int], layer: int) -> None:
        super().__init__()
        self.inner, self._branches, self._widths, self._layer = inner, branches, widths, layer
        self._thread = threading.get_ident()

    def forward(self, widened: Tensor) -> Tensor:
        latents, *given = widened.split(self._widths, -1)
        with contextlib.ExitStack() as hooks:
            for branch, output in zip(self._branches, given, strict=True):
                dropout, last = map(self.inner.get_submodule, branch)
                hooks.enter_context(dropout.register_forward_pre_hook(functools.partial(self._check, latents)))
                hooks.enter_context(last.register_forward_hook(functools.partial(self._stand_in, output)))
            return self.inner(latents)

    def _check(self, latents: Tensor, dropout: nn.Module, args: tuple[Tensor, ...]) -> None:
        if threading.get_ident() == self._thread and not torch.equal(args[0], latents.to(args[0].dtype)):
            raise ValueError(
                f"layer {self._layer}'s kv_b_proj has dropout on something other than its input, "
                "which latent attention cannot apply"
            )

    def _stand_in(self, given: Tensor, part: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return given.to(output.dtype) if threading.get_ident() == self._thread else output
