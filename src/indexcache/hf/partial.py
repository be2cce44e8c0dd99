"""Running part of a model. Its own forwards run, on a shallow copy in which other parts are stood in for.

So each architecture still makes its own masks, angles and layer arguments, and the model itself is never changed.
"""

import contextlib
import copy
import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from indexcache.attention.sharing import ForwardPass
from indexcache.hf.installation import existing_installation
from indexcache.hf.layout import ModelLayout

Forwards = Mapping[nn.Module, Callable[..., Any]]


class LayerCall(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _ReachedLayerError(Exception):
    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


def with_stand_ins(root: nn.Module, forwards: Forwards) -> Any:
    """`root`, with these forwards for some of its modules. The modules on the way to them run their class's own."""
    children = {name: None if x is None else with_stand_ins(x, forwards) for name, x in root._modules.items()}
    if root not in forwards and all(children[name] is child for name, child in root._modules.items()):
        return root
    twin = copy.copy(root)
    vars(twin).pop("forward", None)
    vars(twin).update(_modules=children, _forward_hooks=OrderedDict(), _forward_pre_hooks=OrderedDict())
    if root in forwards:
        vars(twin)["forward"] = forwards[root]
    return twin


class PartialRunner:
    """For a whole model, patched or not."""

    def __init__(self, layout: ModelLayout) -> None:
        self._layout, self._layers = layout, layout.decoder_layers

    def run(self, layers: range, tokens: Tensor, hidden: Tensor | None, current: ForwardPass, **kwargs: Any) -> Tensor:
        """The output of `layers`, with the final norm if they end the model. `hidden` enters them, or else `tokens`."""
        forwards = {} if hidden is None else self._entering(hidden, layers.start)
        forwards |= dict.fromkeys(self._layers[layers.stop : layers.stop + 1], _stop)
        try:
            return self._run_decoder(forwards, tokens, current, layers, kwargs)
        except _ReachedLayerError as reached:
            return reached.hidden

    def layer_calls(self, tokens: Tensor) -> tuple[Tensor, list[LayerCall]]:
        """What enters the first layer, and each layer's other arguments. No layer runs."""
        entering, calls = self._note_calls(tokens, self._as_output)
        return entering[0], calls

    def final_states(self, tokens: Tensor, hidden: Tensor) -> Tensor:
        """The decoder's output, if `hidden` is that of its last layer."""
        return self._run_decoder(self._entering(hidden, len(self._layers)), tokens, ForwardPass(), None, {})

    def logits(self, model: nn.Module, hidden: Tensor) -> Tensor:
        """What `model` makes of its decoder's output [B,T,width], with any scale or cap that it applies."""
        output = _decoder_output_class()(last_hidden_state=hidden)
        forwards = {self._layout.whole_decoder: lambda *args, **kwargs: output, **self._no_embedding(hidden)}
        tokens = hidden.new_zeros(hidden.shape[:2], dtype=torch.int64)
        with_head = with_stand_ins(self._layout.with_head(model), forwards)
        return with_head(input_ids=tokens, use_cache=False, return_dict=True).logits

    def _run_decoder(
        self, forwards: Forwards, tokens: Tensor, current: ForwardPass, layers: range | None, kwargs: dict[str, Any]
    ) -> Tensor:
        decoder = with_stand_ins(self._layout.whole_decoder, forwards)
        forward = functools.partial(type(decoder).forward, decoder)
        kwargs = {**kwargs, "input_ids": tokens, "use_cache": False}
        if (installation := existing_installation(self._layout)) is None:
            return forward(**kwargs)[0]
        installation.prepare(tokens, kwargs, layers)
        return installation.run(forward, kwargs, current)[0]

    def _entering(self, hidden: Tensor, layer: int) -> dict[nn.Module, Callable[..., Any]]:
        """Stand-ins under which `hidden` enters `layer`, and no earlier weight is read."""
        output = self._as_output(hidden)
        return dict.fromkeys(self._layers[:layer], lambda *args, **kwargs: output) | self._no_embedding(hidden)

    def _no_embedding(self, hidden: Tensor) -> dict[nn.Module, Callable[..., Any]]:
        embedding = self._layout.whole_decoder.get_input_embeddings()
        zeros = hidden.new_zeros(*hidden.shape[:2], embedding.weight.shape[-1])
        return {embedding: lambda *args, **kwargs: zeros}

    def _note_calls(self, tokens: Tensor, as_output: Callable[[Tensor], Any]) -> tuple[list[Tensor], list[LayerCall]]:
        entering: list[Tensor] = []
        calls: list[LayerCall] = []

        def note(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
            first = entering[0] if entering else hidden_states
            if hidden_states.shape[:2] != tokens.shape or not hidden_states.is_set_to(first):
                raise self._inseparable()
            entering.append(hidden_states)
            calls.append(LayerCall(args, kwargs))
            return as_output(hidden_states)

        self._run_decoder(dict.fromkeys(self._layers, note), tokens, ForwardPass(), None, {})
        if len(calls) != len(self._layers):
            raise self._inseparable()
        return entering, calls

    @functools.cached_property
    def _as_output(self) -> Callable[[Tensor], Any]:
        """Some decoders take a layer's result as a tensor, and others as the first of a pair."""
        if not self._layout.family.is_dense:
            return _as_pair if self._layout.family.returns_indices else _as_tensor
        token = torch.zeros(1, 1, dtype=torch.int64, device=self._layout.input_device)
        with contextlib.suppress(ValueError, IndexError):
            self._note_calls(token, _as_tensor)
            return _as_tensor
        second = torch.zeros(())
        _, calls = self._note_calls(token, lambda hidden: (hidden, second))
        if any(argument is second for call in calls for argument in (*call.args, *call.kwargs.values())):
            raise self._inseparable()
        return _as_pair

    def _inseparable(self) -> ValueError:
        return ValueError(
            f"{self._layout.config.model_type} does more than run its layers in turn, so they cannot run apart, "
            "as search, run_layers and the retrieval test need; eval leaves that test out with --questions 0"
        )


def _as_tensor(hidden: Tensor) -> Tensor:
    return hidden


def _as_pair(hidden: Tensor) -> tuple[Tensor, None]:
    return hidden, None


def _stop(hidden_states: Tensor, *args: Any, **kwargs: Any) -> None:
    raise _ReachedLayerError(hidden_states)


@functools.cache
def _decoder_output_class() -> Any:
    from transformers.modeling_outputs import BaseModelOutputWithPast

    class DecoderOutput(BaseModelOutputWithPast):
        """Whatever else a model hands on from its decoder, such as its routers' logits, is absent."""

        def __getattr__(self, name: str) -> None:
            if name.startswith("_"):
                raise AttributeError(name)

    return DecoderOutput
