"""A model as search and distillation use it, and the batches that go with it."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from indexcache.attention.plan import LOCAL_KEY, SINK_KEY
from indexcache.backends.tiles import spans
from indexcache.checkpoint.stand_ins import is_streamed
from indexcache.hf import trial
from indexcache.hf.compat import require_transformers
from indexcache.hf.installation import Installation, existing_installation, install
from indexcache.hf.layout import find_layout
from indexcache.hf.partial import PartialRunner
from indexcache.hf.patch_options import checked_options, config_pattern, with_top_k
from indexcache.pattern import Pattern

_MAX_LOGITS = 1 << 25  # held at a time
_MAX_ROWS = 4096  # since a model may make a mask for as many tokens


class CalibrationModel:
    def __init__(self, model: Any, top_k: int | None = None) -> None:
        """The model may be patched or not. Its patch gives the options, such as the back end, but for a given k."""
        require_transformers()
        self.model, self.layout = model, find_layout(model)
        if not self.layout.indexed:
            raise ValueError("model must be a whole DSA model, not one of its layers")
        trial.require_as_stock(self.layout)
        self.runner = PartialRunner(self.layout)
        self.config, self.family = self.layout.config, self.layout.family
        self.indexed_layers, self.depth = self.layout.layers.indexed, self.config.num_hidden_layers
        patched = existing_installation(self.layout)
        self._own_pattern = None if patched is None else patched.pattern
        self.options = self._own_options = (
            checked_options(self.layout, top_k=top_k) if patched is None else patched.options
        )
        if top_k is not None and top_k != self.options.top_k:
            self.options = with_top_k(self.layout, self.options, top_k)

    @property
    def device(self) -> torch.device:
        """That of the model's input."""
        return self.layout.input_device

    @functools.cached_property
    def is_streamed(self) -> bool:
        return is_streamed(self.model)

    @property
    def top_k(self) -> int:
        return self.layout.top_k(self.options)

    @property
    def dense_length(self) -> int:
        return self.family.dense_length(self.config, self.top_k)

    @property
    def baseline_name(self) -> str:
        """That of the model which a pattern stands in for."""
        return "unpatched" if self.family.is_dense else "all-Full"

    @property
    def baseline_pattern(self) -> str | None:
        """None for a model without its patch."""
        return None if self.family.is_dense else str(self.layout.fullest_pattern())

    def set_letters(self, pattern: str | None) -> None:
        """None removes the patch."""
        if pattern is not None:
            self.set_pattern(pattern)
        elif installation := existing_installation(self.layout):
            installation.remove()

    def is_baseline(self, pattern: str) -> bool:
        return not self.family.is_dense and self.layout.layers.short(pattern) == str(self.layout.fullest_pattern())

    @property
    def option_keys(self) -> dict[str, int]:
        """The config keys that an engine needs besides the pattern, to select as this model does."""
        keys: dict[str, int] = {}
        if self.top_k != self.family.config_top_k(self.config):
            keys |= self.family.top_k_keys(self.config, self.top_k)
        if self.family.is_dense:
            keys |= {SINK_KEY: self.options.sink_tokens, LOCAL_KEY: self.options.local_tokens}
        return keys

    @contextlib.contextmanager
    def eval_mode(self) -> Iterator[None]:
        """Afterwards the model's modes and its patch, or lack of one, are as before."""
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        try:
            yield
        finally:
            for module, mode in modes.items():
                module.training = mode
            if self._own_pattern is None:
                self.set_letters(None)
            else:
                install(self.model, self.layout, self._own_pattern, self._own_options)

    def set_pattern(self, pattern: Pattern | str | None) -> Installation:
        """None is the pattern that the model came with: its patch's, or else its config's."""
        if pattern is None:
            pattern = self._own_pattern or config_pattern(self.layout)
        return install(self.model, self.layout, Pattern(pattern), self.options)

    def logits(self, hidden: Tensor) -> Tensor:
        """[N,vocabulary] in fp32, from the decoder's output [N,width]."""
        return self.runner.logits(self.model, hidden[None])[0].float()

    def token_losses(self, hidden: Tensor, tokens: Tensor) -> Iterator[Tensor]:
        """The losses of `tokens[:, 1:]`, flattened and in parts, so that a long sample's logits are never all held."""
        hidden, targets = hidden[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()
        for rows in spans(len(targets), min(max(16, _MAX_LOGITS // self.config.vocab_size), _MAX_ROWS)):
            logits = self.logits(hidden[rows])
            yield functional.cross_entropy(logits, targets[rows].to(logits.device), reduction="none")

    def checked_batches(self, batches: Iterable[Tensor], limit: int | None = None) -> list[Tensor]:
        """The first `limit` batches, on the device of the model's input."""
        if isinstance(batches, str | Tensor) or not isinstance(batches, Iterable):
            raise TypeError(f"batches must be an iterable of [B,T] tensors of token ids, not {type(batches).__name__}")
        numbered = enumerate(itertools.islice(batches, limit))
        checked = [self.checked_tokens(f"batches[{number}]", tokens) for number, tokens in numbered]
        if not checked:
            raise ValueError("batches is empty")
        return checked

    def checked_tokens(self, name: str, tokens: object) -> Tensor:
        if not isinstance(tokens, Tensor) or tokens.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{name} must be an integer tensor of token ids")
        if tokens.dim() != 2 or not len(tokens):
            raise ValueError(f"{name} must be [B,T] with B at least 1, not {list(tokens.shape)}")
        if tokens.shape[1] <= self.dense_length:
            raise ValueError(
                f"{name} has {tokens.shape[1]} tokens, but up to {self.dense_length} every key is selected "
                f"(k={self.top_k}) and all patterns are the same; use longer samples"
            )
        if tokens.min() < 0 or tokens.max() >= self.config.vocab_size:
            raise ValueError(f"{name} has token ids outside the vocabulary of {self.config.vocab_size}")
        return tokens.to(self.device, torch.int64)
