"""The keys of a call as back ends get them, and reading and writing them in PyTorch."""

from typing import NamedTuple

import torch
from torch import Tensor

from indexcache.cache import int8
from indexcache.cache.formats import FORMATS, as_floats


class Keys(NamedTuple):
    """A plain tensor [B,S,D] or [B,S,G,D] is one page for each request, with no table."""

    pages: Tensor  # [N,P,D] or [N,P,G,D] floats, or [N,P,bytes] in a format
    table: Tensor | None = None  # [requests, pages of a request]
    requests: Tensor | None = None  # [B,T]; without it, the batch index is the request
    format: str | None = None

    @property
    def length(self) -> int:
        """S: the positions that a request can have."""
        return self.pages.shape[1] * (1 if self.table is None else self.table.shape[1])

    @property
    def head_dim(self) -> int:
        """D."""
        return self.pages.shape[-1] if self.format is None else FORMATS[self.format].head_dim(self.pages.shape[-1])

    @property
    def groups(self) -> int:
        """G."""
        return self.pages.shape[2] if self.pages.dim() == 4 else 1

    @property
    def scale_bytes(self) -> int:
        return 0 if self.format is None else FORMATS[self.format].scale_bytes(self.head_dim)

    @property
    def is_empty(self) -> bool:
        return not self.pages.numel() or (self.table is not None and not self.table.numel())

    def operand(self, q: Tensor) -> torch.dtype:
        """The narrowest type that holds both `q` and these keys."""
        own = self.pages.dtype if self.format is None else torch.bfloat16
        return own if own == q.dtype else torch.float32

    def normalised(self, q: Tensor, has_batch: bool) -> "Keys":
        """A caller's keys as back ends get them for `q` [B,T,H,D]: with a batch axis, and no axis of one group."""
        pages = self.pages if has_batch or self.table is not None else self.pages.unsqueeze(0)
        if pages.dim() == 4 and pages.shape[2] == 1:
            pages = pages.squeeze(2)
        requests = None if self.requests is None else self.requests.expand(q.shape[:2])
        return Keys(pages, self.table, requests, self.format)

    def group(self, number: int) -> "Keys":
        """One group's keys, with no group axis."""
        return self._replace(pages=self.pages[:, :, number]) if self.pages.dim() == 4 else self

    def heads_of(self, group: int, heads: int) -> slice:
        """Those of a query's `heads` that read `group`."""
        count = heads // self.groups
        return slice(group * count, (group + 1) * count)

    def part(self, batches: slice, queries: slice) -> "Keys":
        """The keys as some of a call's rows see them."""
        if self.requests is not None:
            return self._replace(requests=self.requests[batches, queries])
        return Keys(self.pages[batches]) if self.table is None else self._replace(table=self.table[batches])

    def read(self, request: int, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The rows [...,D] at `positions`, and which of them exist. The others hold anything."""
        page, slot, exists = self._locate(request, positions)
        if self.format is None:
            return self.pages[page, slot], exists
        format = FORMATS[self.format]
        return format.decode(*(part[page, slot] for part in format.split(self.pages))), exists

    def gather(self, request: int, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """As `read`, in `dtype` and with zeros for a row that does not exist."""
        rows, exists = self.read(request, positions)
        return rows.to(dtype).masked_fill_(~exists[..., None], 0), exists

    def read_int8(self, request: int, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """As `read`, with codes and scales in place of the rows."""
        page, slot, exists = self._locate(request, positions)
        if self.format is None:
            return *int8.quantise(self.pages[page, slot]), exists
        codes, scales = (part[page, slot] for part in FORMATS[self.format].split(self.pages))
        return codes.view(torch.int8), as_floats(scales)[..., 0], exists

    def _locate(self, request: int, positions: Tensor) -> tuple[Tensor | int, Tensor, Tensor]:
        exists = (positions >= 0) & (positions < self.length)
        positions, tokens = positions.where(exists, 0), self.pages.shape[1]
        if self.table is None:
            return request, positions, exists
        if not 0 <= request < len(self.table):
            return 0, 0 * positions, torch.zeros_like(exists)
        page = self.table[request][positions // tokens]
        exists &= (page >= 0) & (page < len(self.pages))
        return page.where(exists, 0), positions % tokens, exists


def write(pages: Tensor, slots: Tensor, values: Tensor, format: str | None, ue8m0: bool) -> None:
    """Stores `values` [n,...] at `slots` [n], but for those that are out of range. It never waits for the device."""
    if format is None:
        parts = [(pages, values.to(pages.dtype))]
    else:
        parts = list(zip(FORMATS[format].split(pages), FORMATS[format].encode(values.float(), ue8m0), strict=True))
    tokens, slots = pages.shape[1], slots.long()
    valid = (slots >= 0) & (slots < len(pages) * tokens)
    if slots.is_cpu and valid.all() and (len(slots) == 1 or len(slots.unique()) == len(slots)):
        for stored, new in parts:
            stored[slots // tokens, slots % tokens] = new
        return
    # Writes to one slot race, so all must carry the same bytes: those of the last row that names it.
    # A skipped row repeats the write of the first valid one; with none, slot 0 gets its own bytes back.
    ordered, rows = slots.sort(stable=True)
    last = rows[torch.searchsorted(ordered, slots.contiguous(), right=True) - 1]
    source = last[torch.arange(len(slots), device=slots.device).where(valid, valid.int().argmax())]
    slots, valid = slots.where(valid, 0)[source], valid[source].view(-1, *[1] * (values.dim() - 1))
    place = slots // tokens, slots % tokens
    for stored, new in parts:
        stored[place] = new[source].where(valid, stored[place])
