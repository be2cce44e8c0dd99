"""Running a layer for several inputs so that its streamed experts are read once for all of them.

The stock layer cannot wait in the middle. So each call runs as far as the experts and is abandoned, the experts serve
all the calls, and each then runs again with the results of its attention and of its experts at hand.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn

from indexcache.calibrate.sweep.calls import Function, replaced
from indexcache.checkpoint.stand_ins import Routed, StoredExperts, stored_modules

_T = TypeVar("_T")


class _ReachedExpertsError(Exception):
    def __init__(self, routed: Routed) -> None:
        self.routed = routed


def rereads_experts(layer: nn.Module) -> bool:
    """Whether each call of the layer would read its experts again."""
    return any(x.is_streamed and not x.store.holds_experts for x in _experts_in(layer).values())


def run_together(layer: nn.Module, calls: Sequence[Callable[[], _T]]) -> list[_T]:
    """Each of `calls` runs `layer` once."""
    if len(calls) == 1 or not rereads_experts(layer):
        return [call() for call in calls]
    path, experts = next(iter(_experts_in(layer).items()))
    parent, _, name = path.rpartition(".")

    def attempt(call: Callable[[], _T], attention: dict[str, nn.Module], serve: Callable[..., Tensor]) -> _T:
        with replaced(layer, **attention), replaced(layer.get_submodule(parent), **{name: Function(serve)}):
            return call()

    attentions = [{key: _once(x) for key, x in layer.named_children() if key.endswith("attn")} for _ in calls]
    routed = []
    for call, attention in zip(calls, attentions, strict=True):
        try:
            attempt(call, attention, _stop)
        except _ReachedExpertsError as reached:
            routed.append(reached.routed)
    outputs = experts.run(routed)
    routed.clear()
    return [attempt(call, attentions.pop(0), lambda *args, **kwargs: outputs.pop(0)) for call in calls]


def _experts_in(layer: nn.Module) -> dict[str, StoredExperts]:
    return {name: module for name, module in stored_modules(layer).items() if isinstance(module, StoredExperts)}


def _stop(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    raise _ReachedExpertsError(Routed(hidden_states, top_k_index, top_k_weights))


def _once(module: nn.Module) -> nn.Module:
    """Runs `module` at the first call, and repeats its result at the next."""
    results: list[Any] = []

    def forward(*args: Any, **kwargs: Any) -> Any:
        if not results:
            results.append(module(*args, **kwargs))
        return results[0]

    return Function(forward)
