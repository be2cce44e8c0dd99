"""What `record` does: it notes each forward pass, and joins those that continue one cache into whole sequences."""

from typing import Any

import torch
from torch import Tensor

from indexcache.attention.hooks import Hook
from indexcache.attention.indexing import Indexing
from indexcache.attention.positions import Positions
from indexcache.protocols import Cache
from indexcache.recording.trace import Recording, Sequence

_ROW_MOVES = ("reorder_cache", "batch_select_indices", "batch_repeat_interleave")


class Recorder:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._cache: Cache | None = None
        self._passes: list[RecordedPass] = []  # those that have filled that cache

    def start_pass(self, input_ids: Tensor, cache: Cache | None) -> Hook:
        past = self._length_of(cache)
        if not past:
            self.finish()
        elif cache is not self._cache:
            raise ValueError("record must see a sequence from its first token, but this cache was filled elsewhere")
        elif any(getattr(cache, name).called for name in _ROW_MOVES):
            raise ValueError("record cannot follow a cache whose rows are reordered, as beam search does")
        else:
            self._crop(past)
        return RecordedPass(self, input_ids, cache)

    def add(self, finished: "RecordedPass") -> None:
        if finished.cache is not None and finished.cache is not self._cache:
            self._cache = finished.cache
            for name in _ROW_MOVES:
                setattr(finished.cache, name, _WatchedMethod(finished.cache, name))
        self._passes.append(finished)

    def finish(self) -> None:
        """Moves the passes so far into the recording."""
        if self._cache is not None:
            if length := self._length_of(self._cache):  # otherwise it has been reset for its next use
                self._crop(length)
            for name in _ROW_MOVES:
                delattr(self._cache, name)
        passes, self._passes, self._cache = self._passes, [], None
        if not passes:
            return
        tokens = torch.cat([each.tokens for each in passes], 1)
        valid = torch.cat([each.valid for each in passes], 1)
        layers = list(passes[0].indices)
        indices = {layer: torch.cat([each.indices.pop(layer) for each in passes], 1) for layer in layers}
        for row, kept in enumerate(valid):
            own_indices = {layer: indices[layer][row, kept] for layer in layers}
            self._recording.sequences.append(Sequence(tokens[row, kept], own_indices))

    def _length_of(self, cache: Cache | None) -> int:
        return 0 if cache is None else int(cache.get_seq_length(self._recording.model["full_layers"][0]))

    def _crop(self, length: int) -> None:
        """Forgets the tokens that were cropped from the cache, as rejected drafts are."""
        excess = sum(each.length for each in self._passes) - length
        if excess < 0:
            raise ValueError("the cache has grown by passes that record did not see")
        while self._passes and excess >= self._passes[-1].length:
            excess -= self._passes.pop().length
        if excess:
            self._passes[-1].crop(self._passes[-1].length - excess)


def refuse_packed(positions: Positions) -> None:
    if positions.starts.any():
        raise ValueError("record and replay take padded batches, not packed sequences")


class RecordedPass(Hook):
    def __init__(self, recorder: Recorder, tokens: Tensor, cache: Cache | None) -> None:
        self.tokens, self.cache = tokens, cache
        self.valid = torch.ones_like(tokens, dtype=torch.bool)
        self.indices: dict[int, Tensor] = {}
        self._recorder = recorder
        self._is_finished = False

    @property
    def length(self) -> int:
        return self.tokens.shape[1]

    def select(self, indexing: Indexing) -> Tensor:
        selected = indexing.run()
        if not self._is_finished:
            refuse_packed(indexing.positions)
            self.valid = indexing.positions.valid.cpu()
            self.indices[indexing.plan.layer] = selected.to("cpu", copy=True)
        return selected

    def finish(self) -> None:
        self._is_finished = True
        self._recorder.add(self)

    def crop(self, length: int) -> None:
        self.tokens, self.valid = self.tokens[:, :length], self.valid[:, :length]
        self.indices = {layer: indices[:, :length] for layer, indices in self.indices.items()}


class _WatchedMethod:
    """Stands in for a method of a cache, and notes that it was called."""

    def __init__(self, cache: Cache, name: str) -> None:
        self.cache, self.name, self.called = cache, name, False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.called = True
        return getattr(type(self.cache), self.name)(self.cache, *args, **kwargs)
