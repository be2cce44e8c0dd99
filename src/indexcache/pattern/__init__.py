"""`Pattern`: which layers run an indexer. Imports no torch."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from indexcache.pattern import config as config_keys
from indexcache.pattern import letters as spelling
from indexcache.pattern.config import Layers


@dataclass(frozen=True, init=False, repr=False)
class Pattern:
    """One letter for each indexer layer: F runs its own indexer, and S reuses the nearest earlier F's indices.

    Letter case and white space are ignored. Positions in errors count letters from 0, as layers do.

    >>> from indexcache import Pattern
    >>> Pattern("fs sf")
    Pattern('FSSF')
    """

    _letters: str
    _layers: Layers | None = field(default=None, compare=False)  # those of the model that it was made for

    def __init__(self, letters: "str | Pattern") -> None:
        if not isinstance(letters, str | Pattern):
            raise TypeError(f"pattern must be a string of F and S, not {type(letters).__name__}")
        object.__setattr__(self, "_letters", spelling.cleaned(str(letters)))
        object.__setattr__(self, "_layers", letters._layers if isinstance(letters, Pattern) else None)

    @classmethod
    def uniform(cls, layers: int, freq: int, offset: int = 2) -> "Pattern":
        """The engines' schedule: the first `offset` layers are F, and then every `freq`-th one.

        >>> from indexcache import Pattern
        >>> Pattern.uniform(8, 4), Pattern.uniform(8, 4, offset=1)
        (Pattern('FFSSSFSS'), Pattern('FSSSFSSS'))
        """
        return cls(spelling.uniform(layers, freq, offset))

    @classmethod
    def from_config(cls, config: Any) -> "Pattern":
        """The pattern of a dict, a transformers config, or a config.json or its folder.

        As in transformers, `indexer_types` wins over `index_topk_pattern`, which wins over `index_topk_freq`
        and `index_skip_topk_offset`. Null means absent. Warns if vLLM would read the config differently.

        >>> from indexcache import Pattern
        >>> Pattern.from_config({"num_hidden_layers": 6, "index_topk_freq": 2})
        Pattern('FFSFSF')
        """
        keys = config_keys.read_config(config)
        config_keys.require_indexer(keys)
        pattern = placed(config_keys.read_letters(keys), Layers.of(keys))
        if disagreement := config_keys.vllm_disagreement(keys):
            warnings.warn(disagreement, stacklevel=2)
        return pattern

    def to_config(self) -> dict[str, Any]:
        """Config overrides that transformers, vLLM and SGLang all read as this pattern.

        >>> from indexcache import Pattern
        >>> Pattern("FS").to_config()
        {'indexer_types': ['full', 'shared'], 'index_topk_pattern': 'FS', 'use_index_cache': True}
        """
        return config_keys.keys_for(self._letters, self._layers)

    def __str__(self) -> str:
        return self._letters

    def __repr__(self) -> str:
        return f"Pattern({self._letters!r})"

    def __len__(self) -> int:
        return len(self._letters)

    def __iter__(self) -> Iterator[str]:
        return iter(self._letters)

    def __getitem__(self, layer: int) -> str:
        return self._letters[layer]


def placed(letters: str | Pattern, layers: Layers) -> Pattern:
    """The pattern, if it fits these layers. Its `to_config` then gives each letter to the right one."""
    pattern = Pattern(letters)
    layers.short(str(pattern))
    object.__setattr__(pattern, "_layers", layers)
    return pattern


def is_untested_uniform(pattern: Pattern) -> bool:
    """Whether it keeps every Nth layer, and was typed rather than found for a model's layers."""
    size = len(pattern)
    schedules = (spelling.uniform(size, freq, offset) for freq in range(2, size + 1) for offset in (1, 2))
    return pattern._layers is None and "S" in pattern and str(pattern) in schedules


def with_pattern(config: Mapping[str, Any], pattern: Pattern, layers: Layers | None = None) -> dict[str, Any]:
    """A copy of a config.json that every engine reads as this pattern. `layers` is for one that does not list them."""
    overrides = placed(pattern, layers or Layers.of(config_keys.read_config(config))).to_config()
    outdated = (*config_keys.SCHEDULE_KEYS, config_keys.INDEXED_LAYERS_KEY)

    def updated(keys: Mapping[str, Any]) -> dict[str, Any]:
        if isinstance(keys.get("text_config"), Mapping):
            return {**keys, "text_config": updated(keys["text_config"])}
        return {key: value for key, value in keys.items() if key not in outdated} | overrides

    return updated(config)
