"""Activations that wait for the next layer: in the CPU's memory while they fit, and otherwise on disk."""

import collections
import contextlib
import io
import os
import tempfile
from typing import NamedTuple

import torch
from torch import Tensor

from indexcache.checkpoint.shards import as_bytes


class _OnDisk(NamedTuple):
    offset: int
    nbytes: int
    dtype: torch.dtype
    shape: torch.Size


Stashed = dict[str, Tensor | _OnDisk]


class Stash:
    """Its file has no name, so the system removes it even if the process is killed."""

    def __init__(self, memory: int) -> None:
        self._room = memory
        self._file: io.BufferedRandom | None = None
        self._gaps: dict[int, list[int]] = collections.defaultdict(list)  # the offsets of released tensors, by size

    def put(self, tensors: dict[str, Tensor]) -> Stashed:
        return {name: self._put(tensor) for name, tensor in tensors.items()}

    def get(self, stashed: Stashed, device: torch.device) -> dict[str, Tensor]:
        return {name: (self._read(x) if isinstance(x, _OnDisk) else x).to(device) for name, x in stashed.items()}

    def release(self, stashed: Stashed) -> None:
        for tensor in stashed.values():
            if isinstance(tensor, _OnDisk):
                self._gaps[tensor.nbytes].append(tensor.offset)
            else:
                self._room += tensor.nbytes
        stashed.clear()

    def close(self) -> None:
        if self._file is not None:
            with contextlib.suppress(OSError):  # a write that failed is tried again, and fails again
                self._file.close()

    def _put(self, tensor: Tensor) -> Tensor | _OnDisk:
        if tensor.nbytes <= self._room:
            self._room -= tensor.nbytes
            return tensor.cpu()
        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115 (`close` ends it)
            gaps = self._gaps[tensor.nbytes]
            offset = self._file.seek(gaps.pop()) if gaps else self._file.seek(0, os.SEEK_END)
            self._file.write(as_bytes(tensor).numpy().data)
            self._file.flush()
        except OSError as error:
            reason = f"{error.strerror}; set TMPDIR to a larger disk, or allow more memory"
            raise OSError(error.errno, f"activations do not fit in {tempfile.gettempdir()}: {reason}") from None
        return _OnDisk(offset, tensor.nbytes, tensor.dtype, tensor.shape)

    def _read(self, place: _OnDisk) -> Tensor:
        assert self._file is not None
        data = torch.empty(place.nbytes, dtype=torch.uint8)
        self._file.seek(place.offset)
        self._file.readinto(data.numpy().data)
        return data.view(place.dtype).view(place.shape)
