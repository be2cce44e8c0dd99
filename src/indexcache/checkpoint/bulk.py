"""Reading large tensors over and over, while taking as little as possible from the cores that compute."""

import contextlib
import io
import mmap
import os
import queue
import weakref
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor

from indexcache.checkpoint.shards import Entry

MIN_BYTES = 1 << 20  # a smaller tensor is read plainly

_PAGE = 4096  # to which a direct read is aligned, in the file and in memory


class BulkReader:
    def __init__(self, streamed_bytes: int) -> None:
        """Weights that the system's file cache could not keep bypass it. Filling it would only cost time."""
        self.is_direct = hasattr(os, "O_DIRECT") and streamed_bytes > psutil.virtual_memory().available // 2
        self._free: dict[int, queue.SimpleQueue[mmap.mmap]] = {}  # by size

    def read(self, entry: Entry, *, recycle: bool) -> Tensor:
        """With `recycle`, its memory is kept for the next of its size. Fresh pages cost more than the read does."""
        lead = entry.offset % _PAGE
        if entry.nbytes < MIN_BYTES or lead % entry.dtype.itemsize:
            return entry.read()
        pages = self._lend((entry.nbytes // _PAGE + 2) * _PAGE, recycle)
        with self._open(entry.path) as file:
            file.seek(entry.offset - lead)
            done = 0
            while done < lead + entry.nbytes:
                if not (count := file.readinto(pages[done:].data)):
                    raise entry.cut_short()
                done += count
        return torch.from_numpy(pages)[lead : lead + entry.nbytes].view(entry.dtype).view(entry.shape)

    def _open(self, path: Path) -> io.FileIO:
        if self.is_direct:
            with contextlib.suppress(OSError):  # some file systems have no direct reads
                return io.FileIO(os.open(path, os.O_RDONLY | os.O_DIRECT))
        return io.FileIO(path)

    def _lend(self, size: int, recycle: bool) -> np.ndarray:
        free = self._free.setdefault(size, queue.SimpleQueue())
        try:
            memory = free.get_nowait()
        except queue.Empty:
            memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        pages = np.frombuffer(memory, np.uint8)
        if recycle:
            weakref.finalize(pages, free.put, memory)  # once no tensor refers to it
        return pages
