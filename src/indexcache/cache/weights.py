"""A weight matrix as quantised checkpoints store it: narrow codes, and a scale for each block of them."""

import functools
from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from indexcache.cache.numbers import E2M1, E4M3, decode_ue8m0, divide

Number = Literal["e4m3", "int8", "int4", "e2m1"]
ScaleNumber = Literal["e4m3", "ue8m0"]


class QuantizedWeight(NamedTuple):
    """An [out,in] matrix whose element is its code times its block's scale, over `divisor`.

    Four-bit codes lie two to a byte, the first in the low half. An "int4" is stored with 8 added.
    The last block of either axis may be short.
    """

    codes: Tensor  # uint8 [out,bytes], with contiguous rows, which may end in padding
    number: Number
    columns: int
    scales: Tensor  # [ceil(out / block[0]), ceil(in / block[1])]: floats, or uint8 codes of `scale_number`
    block: tuple[int, int]
    scale_number: ScaleNumber | None = None
    divisor: float = 1.0

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.columns

    def decode(self) -> Tensor:
        """The fp32 matrix. This is the specification, and it runs on any device, in a few launches."""
        (rows, columns), (block_rows, block_columns) = self.shape, self.block
        values, scales = self._decode_codes()[:, :columns], self._decode_scales()
        if block_rows > 1 and len(scales) > 1:
            scales = scales.repeat_interleave(block_rows, 0)[:rows]
        if whole := columns // block_columns:
            values[:, : whole * block_columns].unflatten(1, (whole, block_columns)).mul_(scales[:, :whole, None])
        if columns % block_columns:
            values[:, whole * block_columns :].mul_(scales[:, whole:])
        return values

    def tiles(self, elements: int) -> Iterator[tuple[slice, "QuantizedWeight"]]:
        """Runs of rows with about so many elements, each as a matrix of its own."""
        rows, (block_rows, block_columns) = self.codes.shape[0], self.block
        wanted = max(1, elements // max(1, self.columns))
        span = max(1, wanted // block_rows) * block_rows  # a tile is whole blocks, or lies within one
        for first in range(0, rows, span):
            scales, last = self.scales[first // block_rows : (first + span) // block_rows], min(rows, first + span)
            for begin in range(first, last, wanted):
                run = slice(begin, min(last, begin + wanted))
                block = min(block_rows, run.stop - begin), block_columns
                yield run, self._replace(codes=self.codes[run], scales=scales, block=block)

    def _decode_codes(self) -> Tensor:
        return self.codes.view(torch.int8).float() if self.number == "int8" else _look_up(self.number, self.codes)

    def _decode_scales(self) -> Tensor:
        scales = self.scales.float() if self.scale_number is None else _look_up(self.scale_number, self.scales)
        return scales if self.divisor == 1 else divide(scales, self.divisor)


def _look_up(number: Number | ScaleNumber, codes: Tensor) -> Tensor:
    """fp32 [rows,values] from uint8 [rows,bytes]."""
    table = _values_by_byte(number, codes.device)
    return table.index_select(0, codes.int().flatten()).view(len(codes), codes.shape[1] * table.shape[1])


@functools.cache
def _values_by_byte(number: Number | ScaleNumber, device: torch.device) -> Tensor:
    """[256,1], or [256,2] for four bits."""
    every = torch.arange(256, device=device)[:, None]
    if number in ("e4m3", "ue8m0"):
        return E4M3.decode(every) if number == "e4m3" else decode_ue8m0(every)
    halves = torch.cat([every & 15, every >> 4], 1)
    return halves.float() - 8 if number == "int4" else E2M1.decode(halves)
