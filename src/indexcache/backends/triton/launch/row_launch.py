"""Launching the kernels that write, rotate or quantise rows."""

import functools
import math

import torch
from torch import Tensor

from indexcache.backends.triton import row_kernels, runtime, write_kernels
from indexcache.backends.triton.runtime import Arguments, KeyLayout, Plan, power_of_two, strided
from indexcache.cache import int8

_ELEMENTS = 2048  # that a program holds, unless one row has more
MAX_WRITES = 8192  # for one launch, whose search for repeated slots grows with their square


def write_cache(
    architecture: str, pages: Tensor, slots: Tensor, values: Tensor, format: str | None, ue8m0: bool
) -> None:
    count = slots.shape[0]
    if count > MAX_WRITES:
        for part in zip(slots.split(MAX_WRITES), values.split(MAX_WRITES), strict=True):
            write_cache(architecture, pages, *part, format, ue8m0)
        return
    layout, destination = runtime.pages_argument(pages, format)
    plan, together = _writing(architecture, layout, values.shape[-1], ue8m0)
    inputs = destination, strided(slots), _rows_and_groups(values)
    plan.launch(math.ceil(count / together), pages, *inputs, count, pages.shape[1], pages.shape[0])


def hadamard(architecture: str, x: Tensor, out: Tensor) -> None:
    count, head_dim = x.shape
    plan, together = _rotating(architecture, head_dim)
    plan.launch(math.ceil(count / together), out, strided(x), out, count, head_dim**-0.5)


def quantise_queries(architecture: str, q: Tensor, weights: Tensor, bias: Tensor | None) -> Arguments:
    """The scoring kernels' `q`, `weights`, `bias`, `query_scales` and `offsets` in the int8 mode."""
    batch, queries, heads, head_dim = q.shape
    codes = q.new_empty(batch, queries, heads, head_dim, dtype=torch.int8)
    weight_codes = q.new_empty(batch, queries, heads, dtype=torch.int32)
    scales = q.new_empty(batch * queries, dtype=torch.float32)
    steps = None if bias is None else scales.new_empty(batch, queries, heads)
    offsets = None if bias is None else torch.empty_like(scales)
    inputs, outputs = (strided(q), strided(weights), strided(bias)), (codes, weight_codes, scales, steps, offsets)
    _quantising(architecture, heads, head_dim).launch(batch * queries, q, *inputs, *outputs, queries)
    return strided(codes), strided(weight_codes), strided(steps), scales, offsets


def _rows_and_groups(values: Tensor) -> Arguments:
    strides = values.stride()
    return values, strides[0], strides[1] if len(strides) == 3 else 0, strides[-1]


@functools.cache
def _writing(architecture: str, layout: KeyLayout, head_dim: int, ue8m0: bool) -> tuple[Plan, int]:
    """And the rows of one program."""
    groups, format, scale_bytes, _ = layout
    if format is None:
        kernel, width, constants = write_kernels.write_floats, min(256, power_of_two(head_dim)), {"GROUPS": groups}
    else:
        kernel, width = write_kernels.write_codes, 512 if format == "fp8_ds_mla" else power_of_two(head_dim, minimum=32)
        constants = {"FORMAT": format, "SCALE_BYTES": scale_bytes, "UE8M0": ue8m0}  # type: ignore[dict-item]
    together = min(16, max(1, _ELEMENTS // width))
    sizes = {"HEAD_DIM": head_dim, "ROWS": together, "WIDTH": width}
    return Plan(kernel, architecture, warps=8, fuse=False, **sizes, **constants), together


@functools.cache
def _rotating(architecture: str, head_dim: int) -> tuple[Plan, int]:
    """And the rows of one program."""
    together = max(1, _ELEMENTS // head_dim)
    sizes = {"HEAD_DIM": head_dim, "STAGES": head_dim.bit_length() - 1, "ROWS": together}
    return Plan(row_kernels.hadamard, architecture, warps=4, fuse=False, **sizes), together


@functools.cache
def _quantising(architecture: str, heads: int, head_dim: int) -> Plan:
    width = power_of_two(head_dim)
    return Plan(
        row_kernels.quantise_queries,
        architecture,
        warps=8,
        fuse=False,
        HEADS=heads,
        HEAD_DIM=head_dim,
        LEVELS=int8.weight_levels(heads),
        SHIFT=int8.dropped_bits(head_dim),
        BLOCK_HEADS=min(power_of_two(heads), 4 * _ELEMENTS // width),
        WIDTH=width,
    )
