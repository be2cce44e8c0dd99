"""`Trace`: recorded indices, and their file format."""

import json
import os
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from indexcache.files import replaced_file, require_library, require_writable_file, safetensors_metadata, user_path

FORMAT = "indexcache.trace"
VERSION = 1


@dataclass(frozen=True)
class Sequence:
    """One sequence without its padding."""

    tokens: Tensor  # int64 [n]
    indices: dict[int, Tensor]  # for each Full layer, int32 [n,k]: places among this sequence's indexer keys


@dataclass(frozen=True)
class Recording:
    """What a trace holds."""

    model: dict[str, Any]  # what a model must have in common with the recorded one
    sequences: list[Sequence] = field(default_factory=list)


@dataclass(eq=False, repr=False)
class Trace:
    """The indices that each Full layer chose for each token of some sequences. `record` makes one."""

    _recording: Recording

    @property
    def tokens(self) -> list[Tensor]:
        """The token ids of each sequence, without padding."""
        return [sequence.tokens for sequence in self._recording.sequences]

    def indices(self, layer: int) -> list[Tensor]:
        """A Full layer's choice for each sequence, as int32 [tokens, k]."""
        full_layers = self._recording.model["full_layers"]
        if layer not in full_layers:
            raise ValueError(f"layer must be one of the Full layers {full_layers}, not {layer}")
        return [sequence.indices[layer] for sequence in self._recording.sequences]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors file, atomically. It replaces an earlier trace, but no other file."""
        require_library("safetensors", "saving a trace")
        from safetensors.torch import save_file

        if not self._recording.sequences:
            raise ValueError("the trace is empty: it fills when its `with record(model)` block ends")
        path = require_writable_file(path)
        if path.exists() and path.stat().st_size and safetensors_metadata(path).get("format") != FORMAT:
            raise FileExistsError(f"{path} exists and is not a trace, so it is not replaced")
        model = self._recording.model
        tensors = {f"indices.{layer}": torch.cat(self.indices(layer)) for layer in model["full_layers"]}
        tensors["tokens"] = torch.cat(self.tokens)
        tensors["lengths"] = torch.tensor([len(tokens) for tokens in self.tokens])
        with replaced_file(path) as scratch:
            save_file(tensors, scratch, {"format": FORMAT, "version": str(VERSION), "model": json.dumps(model)})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Trace":
        """Reads a file that `save` wrote."""
        require_library("safetensors", "loading a trace")
        from safetensors.torch import load_file

        path = user_path(path)
        if not path.is_file():
            raise FileNotFoundError(f"{path} is not a file")
        metadata = safetensors_metadata(path)
        if metadata.get("format") != FORMAT:
            raise ValueError(f"{path} is not an indexcache trace, or is cut short")
        if metadata.get("version") != str(VERSION):
            raise ValueError(f"{path} has trace version {metadata.get('version')}; this release reads {VERSION}")
        try:
            # The copies keep the trace whole if the file is later changed.
            tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
            return cls(_from_tensors(json.loads(metadata["model"]), tensors))
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"{path} is a damaged trace ({type(error).__name__}: {error})") from None

    def __repr__(self) -> str:
        return f"<Trace of {len(self._recording.sequences)} sequences, {sum(map(len, self.tokens))} tokens>"


def recording_of(trace: Trace) -> Recording:
    return trace._recording


def _from_tensors(model: dict[str, Any], tensors: dict[str, Tensor]) -> Recording:
    tokens, lengths = tensors["tokens"], tensors["lengths"].tolist()
    if tokens.dim() != 1 or tokens.dtype != torch.int64:
        raise ValueError("tokens must be an int64 vector")
    sequences = [Sequence(ids, {}) for ids in tokens.split(lengths)]
    for layer in model["full_layers"]:
        indices = tensors[f"indices.{layer}"]
        if indices.dtype != torch.int32 or indices.shape != (len(tokens), model["keys_selected"]):
            raise ValueError(f"indices.{layer} must be int32 [{len(tokens)}, {model['keys_selected']}]")
        for sequence, rows in zip(sequences, indices.split(lengths), strict=True):
            sequence.indices[layer] = rows
    return Recording(model, sequences)
