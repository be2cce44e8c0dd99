"""Activations that wait for the next layer: in the CPU's memory while they fit, and otherwise on disk."""

import itertools
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from indexcache.checkpoint.shards import Entry, as_bytes

Stashed = dict[str, Tensor | Entry]


class Stash:
    def __init__(self, memory: int) -> None:
        self._room = memory
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._numbers = itertools.count()

    def put(self, tensors: dict[str, Tensor]) -> Stashed:
        return {name: self._put(name, tensor) for name, tensor in tensors.items()}

    def get(self, stashed: Stashed, device: torch.device) -> dict[str, Tensor]:
        return {name: (x.read() if isinstance(x, Entry) else x).to(device) for name, x in stashed.items()}

    def release(self, stashed: Stashed) -> None:
        for tensor in stashed.values():
            if isinstance(tensor, Entry):
                tensor.path.unlink()
            else:
                self._room += tensor.nbytes
        stashed.clear()

    def close(self) -> None:
        if self._folder is not None:
            self._folder.cleanup()

    def _put(self, name: str, tensor: Tensor) -> Tensor | Entry:
        if tensor.nbytes <= self._room:
            self._room -= tensor.nbytes
            return tensor.cpu()
        self._folder = self._folder or tempfile.TemporaryDirectory(prefix="indexcache-activations-")
        path = Path(self._folder.name, str(next(self._numbers)))
        try:
            path.write_bytes(as_bytes(tensor).numpy().data)
        except OSError as error:
            reason = f"{error.strerror}; set TMPDIR to a larger disk, or allow more memory"
            raise OSError(error.errno, f"activations do not fit in {path.parents[1]}: {reason}") from None
        return Entry(name, path, 0, tensor.dtype, tuple(tensor.shape))
