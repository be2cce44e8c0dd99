"""Weights that a model holds as they are stored: in memory, or in their shards until they are needed."""

import collections
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from indexcache.checkpoint.budget import EXPERTS_AHEAD
from indexcache.checkpoint.bulk import BulkReader
from indexcache.checkpoint.stored_weights import StoredWeight, Weight, on_device, rows_of

Expert = Sequence[StoredWeight]  # its matrices, with the down projection last

_STORES: "weakref.WeakSet[Store]" = weakref.WeakSet()


class Store:
    """A block is a decoder layer, or a module outside the layers. A block's streamed matrices are read together, while
    the block before it computes, and stay until the model moves on. Experts are read once the router has chosen them.
    """

    def __init__(
        self,
        blocks: list[list[StoredWeight]],
        resident: dict[StoredWeight, Weight],
        reader: BulkReader,
        holds_experts: bool,
    ) -> None:
        """`blocks` leaves out the experts. With `holds_experts`, there is room for all of one layer's."""
        self.reader, self.holds_experts = reader, holds_experts
        self.bytes_read = 0  # since loading
        self._blocks = [[weight for weight in block if weight not in resident] for block in blocks]
        self._resident = resident
        self.start_afresh()
        _STORES.add(self)

    def start_afresh(self) -> None:
        """A forked process has none of its parent's threads, so it would wait for ever for their reads and locks."""
        self._block: int | None = None
        self._held: dict[StoredWeight, Future[Weight]] = {}
        self._lock = threading.RLock()
        self._threads = ThreadPoolExecutor(2, "indexcache-read")

    def __deepcopy__(self, memo: object) -> "Store":
        return self  # its weights never change

    def is_resident(self, weight: StoredWeight) -> bool:
        return weight in self._resident

    def fetch(self, weight: StoredWeight, block: int, device: torch.device) -> Weight:
        return on_device(self._wait(self._request(weight, block, device, is_expert=False)), device)

    def fetch_rows(self, weight: StoredWeight, rows: list[int], device: torch.device) -> Weight:
        if weight in self._resident:
            return on_device(rows_of(self._resident[weight], rows), device)
        parts = weight.read_rows(rows)
        with self._lock:
            self.bytes_read += sum(part.nbytes for part in parts.values())
        return on_device(weight.from_parts(parts), device)

    def each_expert(self, experts: Iterable[Expert], block: int, device: torch.device) -> Iterator[list[Weight]]:
        """Their matrices in turn."""
        queue: collections.deque[list[Weight | Future[Weight]]] = collections.deque()
        for expert in experts:
            queue.append([self._request(weight, block, device, is_expert=True) for weight in expert])
            if len(queue) > EXPERTS_AHEAD:
                yield [self._wait(x) for x in queue.popleft()]
        while queue:
            yield [self._wait(x) for x in queue.popleft()]

    def forget(self, weight: StoredWeight) -> None:
        """For a weight that the model no longer takes from here. A copy of the model would read it again."""
        with self._lock:
            self._resident.pop(weight, None)
            self._blocks = [[x for x in block if x is not weight] for block in self._blocks]

    def _enter(self, block: int, device: torch.device) -> None:
        if block == self._block:
            return
        self._block, count = block, len(self._blocks)
        later = (self._blocks[(block + step) % count] for step in range(1, count))
        wanted = [*self._blocks[block], *next(filter(None, later), [])]
        self._held = {weight: self._held[weight] for weight in wanted if weight in self._held}
        for weight in wanted:
            if weight not in self._held:
                self._held[weight] = self._start(weight, device)

    def _request(
        self, weight: StoredWeight, block: int, device: torch.device, is_expert: bool
    ) -> Weight | Future[Weight]:
        if weight in self._resident:
            moved = self._resident[weight] = on_device(self._resident[weight], device)  # it follows `model.to`
            return moved
        with self._lock:
            self._enter(block, device)
            pending = self._held.get(weight) or self._start(weight, device, is_expert)
            if is_expert and self.holds_experts:
                self._held[weight] = pending
        return pending

    def _start(self, weight: StoredWeight, device: torch.device, is_expert: bool = False) -> Future[Weight]:
        self.bytes_read += weight.nbytes
        return self._threads.submit(self._read, weight, device, is_expert)

    def _read(self, weight: StoredWeight, device: torch.device, is_expert: bool) -> Weight:
        parts = {role: self.reader.read(entry, recycle=is_expert) for role, entry in weight.entries.items()}
        return on_device(weight.from_parts(parts), device)

    def _wait(self, pending: Weight | Future[Weight]) -> Weight:
        try:
            return pending.result() if isinstance(pending, Future) else pending
        except (OSError, ValueError):
            with self._lock:  # the next pass tries again
                self._block, self._held = None, {}
            raise


def _after_fork() -> None:
    for store in _STORES:
        store.start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
