"""Spreading work over the ranks of torch.distributed, each of which holds the whole model and the same batches."""

import hashlib
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1

    @classmethod
    def current(cls, distributed: bool = True) -> "Ranks":
        is_group = distributed and dist.is_available() and dist.is_initialized()
        return cls(dist.get_rank(), dist.get_world_size()) if is_group else cls()

    def sum(self, values: Tensor) -> Tensor:
        if self.count == 1:
            return values
        total = values.to("cuda" if dist.get_backend() == "nccl" else "cpu", copy=True)
        dist.all_reduce(total)
        return total.to(values.device)

    def share(self, count: int) -> range:
        """This rank's part of so many samples."""
        return range(self.rank, count, self.count)

    def gather(self, rows: list[list[float]], count: int) -> list[list[float]]:
        """Rows with a value for each of `count` samples, from those with one for each of this rank's share."""
        values = torch.zeros(len(rows), count, dtype=torch.float64)
        values[:, self.rank :: self.count] = torch.tensor(rows, dtype=torch.float64)
        return self.sum(values).tolist()  # ranks add only zeros to each other's, so their number changes no result

    def require_same(self, what: str, value: object) -> None:
        """Ranks that disagree would wait for each other for ever, or average unrelated numbers."""
        digests = torch.zeros(self.count, dtype=torch.int64)
        digests[self.rank] = int(hashlib.sha256(repr(value).encode()).hexdigest()[:15], 16)
        if len(self.sum(digests).unique()) > 1:
            raise ValueError(f"every rank must have the same {what}; pass distributed=False to work alone")
