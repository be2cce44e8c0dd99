"""What `replay` does: it finds each row's recorded sequence, and hands the layers its indices."""

import bisect
from typing import NamedTuple

import torch
from torch import Tensor

from indexcache.attention.hooks import Hook
from indexcache.attention.indexing import Indexing
from indexcache.attention.positions import Positions
from indexcache.recording.recorder import refuse_packed
from indexcache.recording.trace import Sequence


class SequenceIndex:
    """The recorded sequences in the order of their tokens' bytes, in which those that start alike are neighbours."""

    def __init__(self, sequences: list[Sequence]) -> None:
        self._sequences = sequences
        self._sorted = sorted((_as_bytes(sequence.tokens), number) for number, sequence in enumerate(sequences))

    def match(self, row: int, tokens: Tensor) -> Sequence:
        """A sequence that starts with `tokens`, or else lacks only the last. The one recorded in this row is first."""
        own = self._sequences[row : row + 1]
        near = own + self._neighbours(tokens)
        for sequence in near:
            if torch.equal(sequence.tokens[: len(tokens)], tokens):
                return sequence
        for sequence in own + self._neighbours(tokens[:-1]):
            if torch.equal(sequence.tokens, tokens[:-1]):
                return sequence

        nearest = max(near, key=lambda sequence: _common_length(tokens, sequence.tokens))
        common, length = _common_length(tokens, nearest.tokens), len(nearest.tokens)
        fault = f"differs at token {common}" if common < length else f"has only {length}"
        raise ValueError(
            f"trace does not fit the tokens: row {row} has {len(tokens)} tokens, "
            f"and the nearest recorded sequence {fault}"
        )

    def _neighbours(self, tokens: Tensor) -> list[Sequence]:
        place = bisect.bisect_left(self._sorted, (_as_bytes(tokens),))
        return [self._sequences[number] for _, number in self._sorted[max(0, place - 1) : place + 1]]


class _Row(NamedTuple):
    columns: Tensor  # of its valid tokens
    sequence: Sequence


class Player(Hook):
    def __init__(self, index: SequenceIndex, input_ids: Tensor) -> None:
        self._index, self._tokens = index, input_ids
        self._rows: list[_Row] = []

    def select(self, indexing: Indexing) -> Tensor:
        layer, ends = indexing.plan.layer, indexing.ends
        self._rows = self._rows or self._match_rows(indexing.positions)
        width = self._rows[0].sequence.indices[layer].shape[1]
        selected = torch.full((*ends.shape, width), -1, dtype=torch.int32, device="cpu")
        unrecorded = torch.zeros(ends.shape, dtype=torch.bool, device="cpu")
        for row, (columns, sequence) in enumerate(self._rows):
            known = min(len(columns), len(sequence.tokens))
            selected[row, columns[:known]] = sequence.indices[layer][:known]
            unrecorded[row, columns[known:]] = True

        selected, unrecorded = selected.to(ends.device), unrecorded.to(ends.device)
        if ((selected.amax(-1) >= ends) | (selected.amin(-1) < -1)).any():
            raise ValueError(f"trace is damaged: layer {layer} selects keys that their queries cannot see")
        for token in unrecorded.any(0).nonzero().flatten().tolist():
            fresh = indexing.select(slice(token, token + 1))[:, 0]
            selected[:, token] = fresh.where(unrecorded[:, token, None], selected[:, token])
        return selected

    def _match_rows(self, positions: Positions) -> list[_Row]:
        refuse_packed(positions)
        if positions.past.any():
            raise ValueError("replay drives a forward pass over whole sequences, not one that continues a cache")
        columns = [valid.nonzero()[:, 0] for valid in positions.valid.cpu()]
        return [_Row(own, self._index.match(row, self._tokens[row, own])) for row, own in enumerate(columns)]


def _as_bytes(tokens: Tensor) -> bytes:
    return tokens.numpy().tobytes()


def _common_length(a: Tensor, b: Tensor) -> int:
    length = min(len(a), len(b))
    return int((a[:length] == b[:length]).cumprod(0).sum())
