"""The config keys that state a pattern."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from indexcache import families
from indexcache.families.base_family import ConfigKeys, listed
from indexcache.files import read_json_object
from indexcache.pattern import letters as spelling
from indexcache.protocols import Config

SCHEDULE_KEYS = ("index_topk_freq", "index_skip_topk_offset")
PATTERN_KEYS = ("indexer_types", "index_topk_pattern", *SCHEDULE_KEYS)  # the first that is present decides
# Ours: the layers that have an indexer, in a config whose other keys give a letter to every layer.
INDEXED_LAYERS_KEY = "indexcache_layers"

_DERIVED_KEYS = ("layer_types", "num_hidden_layers", "max_position_embeddings")
_LETTERS = {"f": "F", "s": "S", "full": "F", "shared": "S"}
_TYPES = {"F": "full", "S": "shared"}


@dataclass(frozen=True)
class Layers:
    """Which decoder layers have an indexer, and which of them have a letter in the config's keys.

    The two differ in hybrid models whose configs give a letter to every layer. Both forms of a pattern are accepted.
    """

    indexed: tuple[int, ...]
    lettered: tuple[int, ...]

    @classmethod
    def of(cls, keys: ConfigKeys) -> "Layers":
        """Multi-token-prediction layers are never counted."""
        family, depth = families.by_config(keys), _depth(keys)
        indexed = tuple(family.indexed_layers(keys, depth))
        lettered = tuple(range(depth)) if family.letter_for_every_layer else indexed
        return cls(indexed or lettered, lettered)

    def short(self, letters: str) -> str:
        """One letter for each indexer layer."""
        if len(letters) == len(self.lettered):
            by_layer = dict(zip(self.lettered, letters, strict=True))
            return "".join(by_layer[layer] for layer in self.indexed)
        spelling.check_length(letters, len(self.indexed))
        return letters

    def long(self, letters: str) -> str:
        """The letters as a config states them, with F for each layer that has no indexer."""
        if len(letters) == len(self.lettered):
            return letters
        by_layer = dict(zip(self.indexed, self.short(letters), strict=True))
        return "".join(by_layer.get(layer, "F") for layer in self.lettered)


def read_config(config: Any) -> dict[str, Any]:
    """The text model's keys that are not null, from a dict, a transformers config, or a config.json or its folder."""
    if isinstance(config, str | os.PathLike):
        path = Path(config).expanduser()
        config = read_json_object(path / "config.json" if path.is_dir() else path)
    elif callable(getattr(config, "to_dict", None)):
        text_config = config.get_text_config() if hasattr(config, "get_text_config") else config
        # Some configs work these out from keys of their own, or know them by another name.
        derived = {key: getattr(text_config, key, None) for key in _DERIVED_KEYS}
        config = {**text_config.to_dict(), **{key: value for key, value in derived.items() if value is not None}}
    if not isinstance(config, Mapping):
        raise TypeError(f"config must be a dict, a transformers config or a path, not {type(config).__name__}")
    if isinstance(config.get("text_config"), Mapping):
        return read_config({"model_type": config.get("model_type"), **config["text_config"]})
    return {key: value for key, value in config.items() if value is not None}


def context_limit(config: Config) -> int:
    """The tokens that a text model was made for. One that states no limit gets a million."""
    return getattr(config, "max_position_embeddings", None) or 1 << 20


def require_indexer(keys: ConfigKeys) -> None:
    """Raises for the config of a model that has no indexer, and states no pattern."""
    family = families.by_config(keys)
    if (family.is_dense or not family.model_type) and not any(str(key).startswith("index") for key in keys):
        raise ValueError(f"this {keys['model_type']!r} config has no index_topk, so the model has no DSA indexer")


def read_letters(keys: ConfigKeys) -> str:
    layers = Layers.of(keys)
    letters = _under_key(keys, "indexer_types", layers) if "indexer_types" in keys else _without_types(keys, layers)
    return layers.short(letters) if keys.get(INDEXED_LAYERS_KEY) == list(layers.indexed) else letters


def vllm_disagreement(keys: ConfigKeys) -> str | None:
    """How an older vLLM's reading of a config differs from ours, if it does."""
    if "indexer_types" not in keys or not families.by_config(keys).vllm_shares:
        return None
    layers = Layers.of(keys)
    ours = _under_key(keys, "indexer_types", layers)
    try:
        theirs = _without_types(keys, layers)
    except ValueError as error:
        theirs = f"an invalid pattern ({error})"
    if theirs == ours:
        return None
    return (
        f"indexer_types gives {ours}, which transformers, SGLang, our plugin and vLLM 0.35 on CUDA follow, but "
        f"vLLM 0.32 ignores that key and reads {theirs}; Pattern.to_config() gives keys on which they agree"
    )


def keys_for(letters: str, layers: Layers | None) -> dict[str, Any]:
    stated = letters if layers is None else layers.long(letters)
    keys = {
        "indexer_types": [_TYPES[letter] for letter in stated],
        "index_topk_pattern": stated,
        "use_index_cache": True,
    }
    if layers is not None and stated != letters:
        keys[INDEXED_LAYERS_KEY] = list(layers.indexed)
    return keys


def _depth(keys: ConfigKeys) -> int:
    if "num_hidden_layers" in keys:
        depth = keys["num_hidden_layers"]
        return spelling.check_count("num_hidden_layers", depth, minimum=1, maximum=spelling.MAX_LAYERS)
    if isinstance(keys.get("indexer_types"), list | tuple):
        return len(keys["indexer_types"])
    raise ValueError("config has no num_hidden_layers")


def _without_types(keys: ConfigKeys, layers: Layers) -> str:
    if "index_topk_pattern" in keys:
        return _under_key(keys, "index_topk_pattern", layers)
    family = families.by_config(keys)
    if "index_topk_freq" not in keys and (stated := family.stated_letters(keys, _depth(keys))):
        return spelling.cleaned(stated)
    freq = spelling.check_count("index_topk_freq", keys.get("index_topk_freq", family.default_freq), minimum=1)
    offset = spelling.check_count("index_skip_topk_offset", keys.get("index_skip_topk_offset", 2), minimum=0)
    return spelling.uniform(len(layers.lettered), freq, offset)


def _under_key(keys: ConfigKeys, key: str, layers: Layers) -> str:
    """The pattern under `key`: a string of letters, or a list of "full" and "shared"."""
    letters = keys[key]
    if not isinstance(letters, str):
        letters = ""
        for position, entry in enumerate(listed(keys, key)):
            if (name := str(entry).strip().lower()) not in _LETTERS:
                raise ValueError(f'{key} has {entry!r} at position {position} (from 0); use only "full" and "shared"')
            letters += _LETTERS[name]
    try:
        letters = spelling.cleaned(letters)
        # A config that is cut to fewer layers keeps its lists, and transformers reads their start. A pattern that
        # stands alone was typed for this model, so its length must be right.
        if "indexer_types" in keys:
            letters = letters[: len(layers.lettered)]
        layers.short(letters)
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from None
    return letters
