"""What a sweep takes, for those who plan one. Imports no torch."""

from collections.abc import Sequence

DEFAULT_MEMORY = 2 << 30

_COPIES = 6  # of its hidden states that a lane holds while it waits for the experts, whose sums are fp32


def group_size(hidden_bytes: int, memory: int) -> int:
    """The lanes that can meet a layer's experts together. They have half the memory; those that wait, the rest."""
    return max(1, memory // 2 // (_COPIES * hidden_bytes))


def lane_counts(patterns: Sequence[str], indexed_layers: Sequence[int], depth: int) -> list[int]:
    """For each decoder layer, how many times one sample goes through it."""
    letters_so_far = [sum(indexed <= layer for indexed in indexed_layers) for layer in range(depth)]
    return [len({pattern[:count] for pattern in patterns}) for count in letters_so_far]
