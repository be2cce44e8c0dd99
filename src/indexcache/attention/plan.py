"""Each layer's part in a pattern."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

# Where a dense model's config states how many tokens are always kept.
SINK_KEY = "index_num_sink_tokens"
LOCAL_KEY = "index_num_local_tokens"


@dataclass(frozen=True)
class Options:
    """The choices of `patch` that all layers have in common."""

    backend: str | None = None
    int8: bool = False
    top_k: int | None = None  # in place of the model's own
    # For a dense model: how many of those are always the first tokens, and how many the latest.
    sink_tokens: int = 0
    local_tokens: int = 0
    indexer_loss: float = 0.0  # the multiple of the indexers' KL that a model in training mode adds to its loss
    indexer_warmup: bool = False  # whether it then attends densely


@dataclass(frozen=True)
class LayerPlan:
    layer: int
    source: int | None  # the layer whose indexer serves this one; None where no indexer is used
    options: Options = Options()

    @property
    def is_full(self) -> bool:
        return self.source == self.layer


def sources(layers: Sequence[int], letters: str) -> dict[int, int]:
    """For each of the indexer `layers`, which have one letter each, the Full layer whose indices it uses."""
    found: dict[int, int] = {}
    source = None
    for layer, letter in zip(layers, letters, strict=True):
        if letter == "F":
            source = layer
        if source is None:
            raise ValueError(f"layer {layer} is Shared, but no earlier layer runs an indexer for it to share")
        found[layer] = source
    return found


def teachers(plans: Iterable[LayerPlan]) -> dict[int, list[int]]:
    """For each Full layer, the layers that it serves, itself first."""
    served: dict[int, list[int]] = {}
    for plan in plans:
        if plan.source is not None:
            served.setdefault(plan.source, []).append(plan.layer)
    return served
