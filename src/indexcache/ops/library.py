"""Registering ops with torch.library.

Each op is a record of its arguments, in the order of its schema. An argument that is added later goes at the end
and has a default, because exported graphs call the ops by position.
"""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

# Library.define and impl cost a quarter of custom_op's time for each call.
LIBRARY = torch.library.Library("indexcache", "DEF")

PAGING = "Tensor? block_table, Tensor? requests, str? format"


class Call(Protocol):
    def allocate(self) -> object:
        """Checks the arguments, and returns the outputs unfilled. It is also the op's fake, for tracing."""

    def run(self) -> object:
        """Returns the outputs."""


def define(schema: str, record: Callable[..., Call]) -> None:
    name = schema.partition("(")[0]
    LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, lambda *arguments: record(*arguments).run(), "CompositeExplicitAutograd")
    torch.library.register_fake(f"indexcache::{name}", lambda *arguments: record(*arguments).allocate(), lib=LIBRARY)


def batched(has_batch: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Views of the tensors that have a batch axis."""
    return tensors if has_batch else tuple([tensor.unsqueeze(0) for tensor in tensors])


def batched_or_none(has_batch: bool, *tensors: Tensor | None) -> tuple[Tensor | None, ...]:
    return tensors if has_batch else tuple([None if tensor is None else tensor.unsqueeze(0) for tensor in tensors])
