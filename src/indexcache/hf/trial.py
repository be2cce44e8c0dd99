"""Accepting a model by what it does: a miniature of it must give stock's results when patched.

A dense model's architecture is always tried, since no list says which ones work. A DSA family is tried on a release of
transformers that we have not tested. A pass is remembered, as an empty file in the user's cache folder.
"""

import contextlib
import functools
import hashlib
import inspect
import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import indexcache
from indexcache.attention.call import AttentionCall
from indexcache.attention.hooks import Hook
from indexcache.files import cache_folder
from indexcache.hf import miniature
from indexcache.hf.compat import TESTED, require_transformers, stock_implementation
from indexcache.hf.dense.attention_function import StaysDense
from indexcache.hf.installation import install
from indexcache.hf.layout import ModelLayout, find_layout
from indexcache.hf.patch_options import checked_options
from indexcache.pattern import Pattern
from indexcache.protocols import Config

_FOLDER = "passed-v1"
_LENGTH, _PADDING = 24, 5
_TOLERANCE = 3e-4  # of the largest value, and far above the rounding of fp32

_passed: set[str] = set()  # also where the folder cannot be written


class DiffersError(Exception):
    """Says how a miniature's result is not stock's."""


def is_tested_release() -> bool:
    version = require_transformers()
    return f"{version.major}.{version.minor}" in TESTED and not version.is_prerelease


def require_as_stock(layout: ModelLayout) -> None:
    if not layout.family.is_dense and is_tested_release():
        return
    from transformers import MODEL_MAPPING

    # FSDP gives a module a class of its own making.
    classes = (kind for kind in type(layout.decoder).__mro__ if not kind.__module__.startswith("torch."))
    decoder_class: Any = MODEL_MAPPING[type(layout.config)] if layout.decoder is None else next(classes)
    implementation = "sdpa" if stock_implementation(layout.config) == "sdpa" else "eager"
    changes = {} if layout.family.is_dense else layout.family.miniature_keys

    def build(config: Config) -> nn.Module:
        config._attn_implementation = implementation
        return decoder_class(config)

    def attempt() -> bool:
        model = miniature.miniature(build, layout.config, **changes)
        if model is not None:
            _compare_patched(model)
        return model is not None

    require_once(f"patch under {implementation}", decoder_class, layout.config, attempt)


def require_once(what: str, model_class: type, config: Config, attempt: Callable[[], bool]) -> None:
    """Raises if `attempt` does, unless it has passed before. It returns False if it could build no miniature."""
    version = require_transformers()
    keys = {key: value for key, value in config.to_dict().items() if key not in ("_name_or_path", "dtype")}
    facts = what, indexcache.__version__, str(version), _source_of(model_class), keys
    name = hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()[:32]
    marker = cache_folder() / _FOLDER / name
    with contextlib.suppress(OSError):
        if name in _passed or marker.exists():
            return

    subject = f"{config.model_type} under transformers {version}"
    try:
        with miniature.aside():
            was_tried = attempt()
    except Exception as error:
        cause = error if isinstance(error, DiffersError | StaysDense) else f"{type(error).__name__}: {error}"
        raise ValueError(f"{subject} is not supported. In a trial of {what}, on a tiny model: {cause}") from error
    _passed.add(name)
    if not was_tried:
        warnings.warn(f"{subject} could not be made tiny, so {what} was not compared with stock", stacklevel=4)
        return
    with contextlib.suppress(OSError):
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


def require_close(what: str, actual: Tensor, expected: Tensor) -> None:
    error = float((actual - expected).abs().max() / expected.abs().max())
    if not error <= _TOLERANCE:
        raise DiffersError(f"{what} differed from stock's by {error:.2g} of its size")


def _source_of(model_class: type) -> object:
    """An installation from git changes its files, but not its version."""
    with contextlib.suppress(OSError, TypeError):
        return model_class.__qualname__, Path(inspect.getfile(model_class)).stat().st_mtime_ns
    return model_class.__qualname__


def _compare_patched(model: nn.Module) -> None:
    layout = find_layout(model)
    # Two keys or experts may tie so nearly that rounding decides, so a difference counts only if it shows twice.
    texts = torch.randint(3, miniature.VOCABULARY // 2, (2, 2, _LENGTH))
    expected: list[list[Tensor]] = [[], []]
    for tokens, noted in zip(texts, expected, strict=True):
        _run(layout, tokens, lambda what, hidden, noted=noted: noted.append(hidden.clone()))  # type: ignore[misc]

    if layout.family.is_dense:
        pattern, top_k = Pattern("F".ljust(len(layout.indexed), "S")), 2 * _LENGTH
    else:
        pattern, top_k = layout.fullest_pattern(), None
    installation = install(model, layout, pattern, checked_options(layout, top_k=top_k))
    warnings.simplefilter("error", StaysDense)
    try:
        _run(layout, texts[0], functools.partial(_match, expected[0]))
    except DiffersError:
        _run(layout, texts[1], functools.partial(_match, expected[1]))

    attended: set[int] = set()
    with installation.hooked(lambda kwargs: _Attendance(attended)):
        model(input_ids=texts[0, :, :2], use_cache=False)
    if absent := sorted(set(layout.layers.indexed) - attended):
        raise DiffersError(f"layer {absent[0]} never reached sparse attention")


def _run(layout: ModelLayout, tokens: Tensor, observe: Callable[[str, Tensor], object]) -> None:
    """Reads a padded prompt, some more tokens and then one, and shows `observe` what each layer makes of them."""
    mask, cache, step = torch.ones_like(tokens), None, ""
    mask[1, :_PADDING] = 0

    def show(what: str, module: nn.Module, args: object, output: Any) -> None:
        hidden = output if isinstance(output, Tensor) else output[0]
        is_prompt = hidden.shape[1] > _PADDING
        observe(f"{what} for {step}", hidden[:, _PADDING:] if is_prompt else hidden)

    watched: dict[str, Any] = {f"layer {number}'s output": x for number, x in enumerate(layout.decoder_layers)}
    with contextlib.ExitStack() as hooks:
        for what, module in (watched | {"the decoder's output": layout.whole_decoder}).items():
            hooks.enter_context(module.register_forward_hook(functools.partial(show, what)))
        for step, start, stop in (("a prompt", 0, -4), ("its continuation", -4, -1), ("one token", -1, None)):  # noqa: B007
            inputs = {"input_ids": tokens[:, start:stop], "attention_mask": mask[:, :stop], "cache": cache}
            cache = layout.whole_decoder(**inputs, use_cache=True, return_dict=True).cache


def _match(expected: list[Tensor], what: str, hidden: Tensor) -> None:
    """The next layer then gets stock's values, since a deep random model would blow rounding up."""
    stock = expected.pop(0)
    require_close(what, hidden, stock)
    hidden.copy_(stock)


class _Attendance(Hook):
    def __init__(self, layers: set[int]) -> None:
        self._layers = layers

    def attend(self, call: AttentionCall) -> Tensor:
        self._layers.add(call.plan.layer)
        return super().attend(call)
