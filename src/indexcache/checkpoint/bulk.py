"""Reading large tensors over and over, while taking as little as possible from the cores that compute."""

import errno
import io
import mmap
import os
import queue
import weakref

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
        try:
            _fill(pages, entry, os.O_DIRECT if self.is_direct else 0)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
                raise
            self.is_direct = False  # a file system without direct reads may refuse the open, or only the read
            _fill(pages, entry, 0)
        return torch.from_numpy(pages)[lead : lead + entry.nbytes].view(entry.dtype).view(entry.shape)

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


def _fill(pages: np.ndarray, entry: Entry, flags: int) -> None:
    """From the start of the page in which the tensor begins."""
    lead, done = entry.offset % _PAGE, 0
    with io.FileIO(entry.path, opener=lambda path, mode: os.open(path, mode | flags)) as file:
        file.seek(entry.offset - lead)
        while done < lead + entry.nbytes:
            if not (count := file.readinto(pages[done:].data)):
                raise entry.cut_short()
            done += count
        entry.require_unchanged(file)
