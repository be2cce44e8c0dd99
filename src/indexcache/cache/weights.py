"""A weight matrix as quantised checkpoints store it: narrow codes, and a scale for each block of them."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from indexcache.cache.numbers import E2M1, E4M3, Minifloat, decode_ue8m0, divide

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
        """The fp32 matrix. This is the specification, and it runs on any device."""
        rows, columns = self.shape
        block_rows, block_columns = min(self.block[0], rows), min(self.block[1], columns)
        row_scales = self._decode_scales().repeat_interleave(block_rows, 0)[:rows]
        scales = row_scales.repeat_interleave(block_columns, 1)[:, :columns]
        return self._decode_codes()[:, :columns] * scales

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
        if self.number == "int8":
            return self.codes.view(torch.int8).float()
        if self.number == "e4m3":
            return _look_up(E4M3, self.codes)
        halves = torch.stack([self.codes & 15, self.codes >> 4], -1).flatten(1)
        return halves.float() - 8 if self.number == "int4" else _look_up(E2M1, halves)

    def _decode_scales(self) -> Tensor:
        if self.scale_number is None:
            scales = self.scales.float()
        else:
            scales = decode_ue8m0(self.scales) if self.scale_number == "ue8m0" else E4M3.decode(self.scales)
        return divide(scales, self.divisor)


def _look_up(number: Minifloat, codes: Tensor) -> Tensor:
    count = 2 ** (1 + number.exponent_bits + number.mantissa_bits)
    table = number.decode(torch.arange(count, device=codes.device))
    return table.index_select(0, codes.flatten().int()).view(codes.shape)
