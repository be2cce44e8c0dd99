"""Running a layer for several inputs so that its streamed experts are read once for all of them.

The stock layer cannot wait in the middle. So each call runs as far as the experts and is abandoned, the experts serve
all the calls, and each then runs again with the results of its attention and of its experts at hand.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from indexcache.checkpoint.stand_ins import Routed, StoredExperts, stored_modules
from indexcache.hf.partial import LayerCall, with_stand_ins


class _ReachedExpertsError(Exception):
    def __init__(self, routed: Routed) -> None:
        self.routed = routed


def rereads_experts(layer: nn.Module) -> bool:
    """Whether each call of the layer would read its experts again."""
    return any(x.is_streamed and not x.store.holds_experts for x in _experts_in(layer).values())


def run_together(layer: nn.Module, calls: Sequence[LayerCall]) -> list[Any]:
    """The layer's output for each call."""
    if len(calls) == 1 or not rereads_experts(layer):
        return [layer(*call.args, **call.kwargs) for call in calls]
    experts = next(iter(_experts_in(layer).values()))

    def attempt(call: LayerCall, attention: dict[nn.Module, Callable[..., Any]], serve: Callable[..., Tensor]) -> Any:
        return with_stand_ins(layer, {**attention, experts: serve})(*call.args, **call.kwargs)

    attentions = [{x: _once(x) for name, x in layer.named_children() if name.endswith("attn")} for _ in calls]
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


def _once(module: nn.Module) -> Callable[..., Any]:
    """Runs `module` at the first call, and repeats its result at the next."""
    results: list[Any] = []

    def forward(*args: Any, **kwargs: Any) -> Any:
        if not results:
            results.append(module(*args, **kwargs))
        return results[0]

    return forward
