"""What the rest of the library may ask about a model family, with the answers that most families give."""

from collections.abc import Mapping
from typing import Any

from indexcache.protocols import AttentionModule, Config, IndexerModule

ConfigKeys = Mapping[str, Any]  # the keys of a text model's config.json that are not null


class Family:
    model_type = ""  # also the name of its package in transformers
    attention_class = ""
    adapter: str | None = None  # which of hf/dsa runs its attention; None if `patch` cannot
    is_dense = False  # whether it was trained with no indexer, so that selecting only approximates it

    # How configs state its pattern.

    letter_for_every_layer = True  # whether they give a letter even to layers that have no indexer
    default_freq = 1  # of index_topk_freq
    stock_shares = False  # whether transformers follows the pattern, and builds no indexer for a Shared layer
    vllm_shares = False  # whether vLLM follows it, by keys other than indexer_types
    engines_share = True  # whether its users may have an engine that reads the pattern's keys
    note: str | None = None  # what `indexcache pattern` tells its users

    def indexed_layers(self, keys: ConfigKeys, depth: int) -> list[int]:
        """Which of the `depth` decoder layers attend to an indexer's choice."""
        if "layer_types" not in keys:
            return list(range(depth))
        return layers_where(keys, "layer_types", "indexed_attention", depth)

    def stated_letters(self, keys: ConfigKeys, depth: int) -> str | None:
        """The pattern that keys of the family's own give, where the usual ones are absent."""
        return None

    # How much a query selects.

    top_k_key = "index_topk"  # in the config

    def top_k(self, indexer: IndexerModule) -> int:
        return indexer.index_topk

    def config_top_k(self, config: Config) -> int | None:
        return getattr(config, self.top_k_key, None)

    def top_k_keys(self, config: Config, top_k: int) -> dict[str, int]:
        """The config keys that state another k."""
        return {self.top_k_key: top_k}

    def top_k_step(self, config: Config) -> int:
        """How much of k one selected key takes, since it may stand for several tokens."""
        return config.index_group_size

    def selection_width(self, config: Config, top_k: int) -> int:
        """The indices that a trace holds for each token."""
        return top_k // self.top_k_step(config)

    def top_k_tokens(self, config: Config, top_k: int) -> int:
        """The tokens that the k selected keys stand for."""
        return top_k

    def dense_length(self, config: Config, top_k: int) -> int:
        """The longest sequence in which every query selects every key."""
        return self.top_k_tokens(config, top_k)

    # The config keys under which a text of two dozen tokens is sparse. With few heads, ReLU would leave ties.
    miniature_keys: Mapping[str, int] = {"index_topk": 4, "index_n_heads": 24}

    # How transformers builds it.

    returns_indices = False  # whether its attention and decoder layers return a selection after their output
    takes_packed = True  # whether it keeps apart the samples that are packed into one row
    needs_indexer = True  # whether a model with no indexer layer has nothing to gain from `patch`

    def uses_indexer(self, attention: AttentionModule) -> bool:
        """Whether the layer attends to an indexer's choice, and so has a letter in the pattern."""
        return True

    def indexer(self, attention: AttentionModule) -> IndexerModule | None:
        return attention.indexer

    def kv_source(self, config: Config, layer: int) -> int:
        """The layer whose keys and values this one attends to."""
        sources = getattr(config, "kv_source_layers", None)
        return sources[layer] if sources else layer

    def residual_width(self, config: Config) -> int:
        """The numbers for each token that pass from one layer to the next."""
        return config.hidden_size * getattr(config, "hc_mult", 1)


def listed(keys: ConfigKeys, key: str) -> list[Any]:
    if not isinstance(keys[key], list | tuple):
        raise ValueError(f"{key} must be a list, not {keys[key]!r}")
    return list(keys[key])


def layers_where(keys: ConfigKeys, key: str, value: object, depth: int) -> list[int]:
    """The layers whose entry under `key` is `value`. Entries past `depth` are for multi-token prediction."""
    return [layer for layer, entry in enumerate(listed(keys, key)[:depth]) if entry == value]
