"""`record` and `replay`: the indices of one run drive another, as reinforcement learning needs."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from indexcache.attention.hooks import Hook
from indexcache.hf.installation import Installation, installation_of
from indexcache.protocols import Cache
from indexcache.recording.player import Player, SequenceIndex
from indexcache.recording.recorder import Recorder
from indexcache.recording.trace import Recording, Trace, recording_of


@contextlib.contextmanager
def record(model: nn.Module) -> Iterator[Trace]:
    """Captures the indices of every forward pass that this thread makes through a patched model.

    The trace is complete when the block ends. It holds 4 * k bytes for each token and Full layer, on the CPU.

    >>> import indexcache
    >>> handle = indexcache.patch(model, "FSSF")
    >>> with indexcache.record(model) as trace:
    ...     tokens = model.generate(input_ids, max_new_tokens=4)
    >>> trace
    <Trace of 1 sequences, 43 tokens>
    """
    installation = installation_of(model)
    recording = Recording(_description(installation))
    recorder = Recorder(recording)
    try:
        with _hooked(model, installation, recording, recorder.start_pass):
            yield Trace(recording)
    finally:
        recorder.finish()


@contextlib.contextmanager
def replay(model: nn.Module, trace: Trace) -> Iterator[None]:
    """Makes this thread's forward passes through a patched model use the indices of `trace`.

    Each row of a batch must be a recorded sequence or the start of one; order and padding are free. It may have
    one token more, since generation never feeds back its last token, and that token is selected afresh.

    >>> import indexcache
    >>> handle = indexcache.patch(model, "FSSF")
    >>> with indexcache.record(model) as trace:
    ...     tokens = model.generate(input_ids, max_new_tokens=4)
    >>> with indexcache.replay(model, trace):
    ...     model(tokens, labels=tokens).loss.backward()
    """
    if not isinstance(trace, Trace):
        raise TypeError(f"trace must be a Trace, not {type(trace).__name__}")
    installation, recording = installation_of(model), recording_of(trace)
    _check_fit(installation, recording)
    if not recording.sequences:
        raise ValueError("trace is empty: no forward pass was recorded in it")
    index = SequenceIndex(recording.sequences)
    with _hooked(model, installation, recording, lambda input_ids, cache: Player(index, input_ids)):
        yield


@contextlib.contextmanager
def _hooked(
    model: nn.Module,
    installation: Installation,
    recording: Recording,
    make_hook: Callable[[Tensor, Cache | None], Hook],
) -> Iterator[None]:
    thread = threading.get_ident()
    outer_ids: Tensor | None = None

    # A multimodal model gives its decoder only embeddings, so the tokens are noted on their way in.
    def note_tokens(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        nonlocal outer_ids
        if threading.get_ident() == thread:
            outer_ids = args[0] if args else kwargs.get("input_ids")

    def start_pass(kwargs: dict[str, Any]) -> Hook:
        nonlocal outer_ids
        _check_fit(installation, recording)
        input_ids = outer_ids if kwargs.get("input_ids") is None else kwargs["input_ids"]
        outer_ids = None
        if input_ids is None:
            raise ValueError("record and replay need input_ids, not inputs_embeds, to tell sequences apart")
        return make_hook(input_ids.to("cpu", copy=True).long(), kwargs.get("cache"))

    with installation.hooked(start_pass), model.register_forward_pre_hook(note_tokens, with_kwargs=True):
        yield


def _description(installation: Installation) -> dict[str, Any]:
    """What must be the same for indices to mean the same. The weights are free to change."""
    layout, config = installation.layout, installation.layout.config
    plans = [installation.plans[attention] for attention in layout.indexed]
    top_k = layout.top_k(installation.options)
    return {
        "model_type": config.model_type,
        "layers": config.num_hidden_layers,
        "vocab_size": config.vocab_size,
        "hidden_size": layout.whole_decoder.get_input_embeddings().weight.shape[-1],
        "index_topk": top_k,
        "keys_selected": layout.family.selection_width(config, top_k),
        "pattern": "".join("F" if plan.is_full else "S" for plan in plans),
        "full_layers": [plan.layer for plan in plans if plan.is_full],
    }


def _check_fit(installation: Installation, recording: Recording) -> None:
    for name, value in _description(installation).items():
        if (recorded := recording.model.get(name)) != value:
            raise ValueError(f"trace does not fit the model: its {name} is {recorded}, and the model's is {value}")
