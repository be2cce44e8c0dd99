"""A linear layer for many tokens whose weights are narrower than its arithmetic: each tile is widened, then used."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from indexcache.backends import cpu
from indexcache.backends.tiles import own_precision, spans

TILE_ELEMENTS = 1 << 22  # 16 MiB of fp32. With fewer than 256 rows, as of GLM-5's o_proj, a product slows down.
MIN_TOKENS = 17  # for fewer, it costs less to widen each weight in a register, again for every four tokens
_RUN_TOKENS = 1024  # so that a product is narrowed while it is still in cache, and its memory is used again

_Tile = TypeVar("_Tile")


def operand(x: Tensor) -> torch.dtype:
    """The type in which to multiply `x`. A CPU without instructions for a narrow one is several times slower in it."""
    is_slow = x.is_cpu and (x.dtype == torch.float16 or (x.dtype == torch.bfloat16 and not cpu.has_bf16_dot()))
    return torch.float32 if is_slow else x.dtype


def row_tiles(weight: Tensor) -> list[tuple[slice, Tensor]]:
    return [(rows, weight[rows]) for rows in spans(len(weight), max(1, TILE_ELEMENTS // weight.shape[1]))]


def bmm(x: Tensor, matrices: Tensor) -> Tensor:
    """`torch.bmm`, in fp32 for a few of the matrices at a time."""
    out = x.new_empty(*x.shape[:2], matrices.shape[2])
    for some in spans(len(x), max(1, TILE_ELEMENTS // max(x[0].numel(), matrices[0].numel()))):
        out[some] = torch.bmm(x[some].float(), matrices[some].float())
    return out


@own_precision
def linear(
    x: Tensor,
    tiles: Iterable[tuple[slice, _Tile]],
    widen: Callable[[_Tile, Tensor], object],
    bias: Tensor | None,
    out: Tensor,
) -> None:
    """`tiles` are runs of the weight's rows, the longest first, and `widen(tile, matrix)` fills a matrix with one."""
    dtype, columns = operand(x), x.shape[-1]
    out = out.view(-1, out.shape[-1])
    x, room = x.reshape(len(out), columns), None
    for rows, tile in tiles:
        if room is None:
            room = x.new_empty(rows.stop - rows.start, columns, dtype=dtype)
            x = x if len(room) == out.shape[1] else x.to(dtype)  # once, if several tiles will read it
        matrix = room[: rows.stop - rows.start]
        widen(tile, matrix)
        own_bias = None if bias is None else bias[rows].to(dtype)
        for run in spans(len(x), _RUN_TOKENS if x.is_cpu else max(len(x), 1)):
            out[run, rows] = functional.linear(x[run].to(dtype), matrix, own_bias)
