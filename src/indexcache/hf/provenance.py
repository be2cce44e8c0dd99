"""Telling a loaded indexer from one that transformers filled at random because the checkpoint had none."""

import functools
import re
from pathlib import Path

import torch
from torch import Tensor

from indexcache.files import read_json_object
from indexcache.protocols import AttentionModule, IndexerModule

_QUANTISATION_DETAIL = re.compile(r"(_scale|scale_inv|_zero_point|weight_shape|g_idx|\.scale)$")


class Provenance:
    def __init__(self, name_or_path: str) -> None:
        self._source = name_or_path
        self._stock_names: set[str] | None = None

    def was_loaded(self, attention: AttentionModule, indexer: IndexerModule) -> bool:
        """False only if the layer came from a checkpoint and some of its indexer did not."""
        own = {id(weight) for weight in indexer.parameters()}
        if not own:
            return True
        is_loaded_layer = any(_is_marked(weight) for weight in attention.parameters() if id(weight) not in own)
        if not is_loaded_layer and not self._source:
            return True

        # Adapters and quantisers add parameters after loading, so only the class's own are evidence.
        stock_names = self._names_in_class(attention, indexer)
        weights = [x for name, x in indexer.named_parameters() if name.replace(".base_layer", "") in stock_names]
        marks = [_is_marked(weight) for weight in weights if not weight.is_meta]
        if is_loaded_layer and len(marks) == len(stock_names) and all(marks):
            return True

        # Copying, moving, offloading or replacing a weight drops its mark, so the checkpoint has the last word.
        in_layer = re.compile(rf"(^|\.)layers\.{attention.layer_idx}\.")
        stored = [name for name in self._names_in_checkpoint if in_layer.search(name)]
        if stored:
            of_indexer = [name for name in stored if "indexer" in name and not _QUANTISATION_DETAIL.search(name)]
            return len(of_indexer) >= len(stock_names)
        return not is_loaded_layer or all(marks)

    def _names_in_class(self, attention: AttentionModule, indexer: IndexerModule) -> set[str]:
        if self._stock_names is None:
            stock_class = next(x for x in type(indexer).__mro__ if x.__module__.startswith("transformers."))
            with torch.device("meta"):
                blank = stock_class(getattr(indexer, "config", attention.config), attention.layer_idx)
            self._stock_names = {name for name, _ in blank.named_parameters()}
        return self._stock_names

    @functools.cached_property
    def _names_in_checkpoint(self) -> list[str]:
        return _tensor_names(self._source) if self._source else []


def _is_marked(weight: Tensor) -> bool:
    """transformers marks each tensor that it reads from a checkpoint."""
    return getattr(weight, "_is_hf_initialized", False)


def _tensor_names(source: str) -> list[str]:
    """The names in a local or already downloaded safetensors checkpoint, or none."""
    from huggingface_hub import try_to_load_from_cache
    from safetensors import SafetensorError, safe_open

    def find(name: str) -> str | None:
        if Path(source).is_dir():
            return str(Path(source, name)) if Path(source, name).is_file() else None
        cached = try_to_load_from_cache(source, name)
        return cached if isinstance(cached, str) else None

    try:
        if whole := find("model.safetensors"):
            with safe_open(whole, "pt") as file:
                return list(file.keys())
        index = find("model.safetensors.index.json")
        return list(read_json_object(index).get("weight_map", ())) if index else []
    except (OSError, ValueError, SafetensorError):  # the source has gone or changed since it was loaded
        return []
