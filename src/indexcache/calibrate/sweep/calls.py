"""Calling decoder layers one at a time, with the arguments that the family's own decoder would give them."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from indexcache.hf.layout import ModelLayout


class LayerCall(NamedTuple):
    """All but the hidden states: masks, angles and the like, which depend only on the tokens."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def capture_calls(layout: ModelLayout, tokens: Tensor) -> tuple[Tensor, list[LayerCall]]:
    """What enters the first layer, and each layer's other arguments. No layer runs."""
    calls: list[LayerCall] = []
    entering: list[Tensor] = []

    def note(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        entering.append(hidden_states)
        calls.append(LayerCall(args, kwargs))
        return _as_layer_output(layout, hidden_states)

    _run_decoder(layout, tokens, layers=_layers(layout, note))
    return entering[0], calls


def final_states(layout: ModelLayout, tokens: Tensor, hidden: Tensor) -> Tensor:
    """The decoder's output, if `hidden` is that of its last layer."""
    # Only the shape, dtype and device of the embeddings matter, so none are read.
    embeddings = Function(lambda *args, **kwargs: hidden.flatten(2)[..., :1])
    layers = _layers(layout, lambda *args, **kwargs: _as_layer_output(layout, hidden))
    return _run_decoder(layout, tokens, layers=layers, embed_tokens=embeddings)


class Function(nn.Module):
    """Stands in for a module."""

    def __init__(self, forward: Any) -> None:
        super().__init__()
        self.forward = forward


@contextlib.contextmanager
def replaced(parent: Any, **children: nn.Module) -> Iterator[None]:
    """Inside the block, `parent` has these submodules in place of its own."""
    own = {name: getattr(parent, name) for name in children}
    try:
        for name, child in children.items():
            setattr(parent, name, child)
        yield
    finally:
        for name, child in own.items():
            setattr(parent, name, child)


def _layers(layout: ModelLayout, forward: Any) -> nn.ModuleList:
    return nn.ModuleList([Function(forward)] * layout.config.num_hidden_layers)


def _as_layer_output(layout: ModelLayout, hidden: Tensor) -> Tensor | tuple[Tensor, None]:
    return (hidden, None) if layout.family.returns_indices else hidden


def _run_decoder(layout: ModelLayout, tokens: Tensor, **parts: nn.Module) -> Tensor:
    assert layout.decoder is not None
    with replaced(layout.decoder, **parts):
        return layout.decoder(input_ids=tokens, use_cache=False)[0]
