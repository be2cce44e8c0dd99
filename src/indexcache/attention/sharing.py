"""IndexCache: what one forward pass carries from its Full layers to its Shared ones."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from indexcache.attention.hooks import Hook
from indexcache.attention.plan import LayerPlan
from indexcache.attention.positions import Positions

# The keyword under which a ForwardPass travels from the decoder to its layers. Gradient checkpointing keeps
# a layer's keywords for its recomputation, so that too reads the indices of its own pass.
PASS = "indexcache_pass"


class ForwardPass:
    """It travels with the layers' arguments rather than on the model, so threads never see each other's.

    It is no dataclass, since FSDP hands each layer a copy of those.
    """

    def __init__(self, hook: Hook | None = None, *, keep_all: bool = False) -> None:
        """A backward pass may recompute any layer, and needs `keep_all`. Otherwise only the latest indices are kept."""
        self.hook = hook or Hook()
        self.indices: dict[int, Tensor] = {}  # by Full layer
        self.pools: dict[int, Tensor | None] = {}  # candidates, by the layer that chose them for later indexers too
        self._keep_all = keep_all
        self._latest_positions: tuple[Tensor, Positions] | None = None

    def indices_for(self, plan: LayerPlan, kwargs: Mapping[str, Any], select: Callable[[], Tensor]) -> Tensor:
        """The slots that a layer attends to: its own choice, or its source's. Those in its keywords win."""
        indices = kwargs.get("topk_indices")
        if plan.is_full:
            indices = select() if indices is None else indices
            if not self._keep_all:
                self.indices.clear()
            self.indices[plan.layer] = indices
        elif indices is None:
            indices = kwargs.get("prev_topk_indices")
        return self._lookup(plan) if indices is None else indices

    def _lookup(self, plan: LayerPlan) -> Tensor:
        if plan.source not in self.indices:
            raise ValueError(
                f"layer {plan.layer} is Shared, but was given no indices from layer {plan.source}; "
                "call the whole model, or carry them with indexcache.run_layers"
            )
        return self.indices[plan.source]

    def store_pool(self, plan: LayerPlan, pool: Tensor | None) -> None:
        if not self._keep_all:
            self.pools.clear()
        self.pools[plan.layer] = pool

    def lookup_pool(self, plan: LayerPlan) -> Tensor | None:
        """The latest before this layer."""
        earlier = [layer for layer in self.pools if layer < plan.layer]
        if not earlier:
            raise ValueError(f"layer {plan.layer} selects from an earlier layer's pool, so they must run together")
        return self.pools[max(earlier)]

    def positions(self, mask: Tensor, length: int) -> Positions:
        """Worked out once for all the layers that are given the same counts."""
        if self._latest_positions is not None:
            known_mask, known = self._latest_positions
            if known_mask is mask and known.length == length:
                return known
        positions = Positions(mask, length)
        self._latest_positions = mask, positions
        return positions
