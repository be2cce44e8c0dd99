"""The model that a command runs: its options, and loading and patching it."""

import argparse
import functools
import sys
from dataclasses import dataclass
from typing import Any

from indexcache import families
from indexcache.cli import options
from indexcache.families.base_family import Family
from indexcache.pattern.config import read_config
from indexcache.protocols import Config, Tokenizer
from indexcache.search_result import named_search


@dataclass(frozen=True)
class Description:
    """What is known before the weights load."""

    config: Config
    source: str
    family: Family
    top_k: int

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        from indexcache.checkpoint.pretrained import load_tokenizer

        return load_tokenizer(self.source, self.config)

    @property
    def dense_length(self) -> int:
        return self.family.dense_length(self.config.get_text_config(), self.top_k)

    @property
    def default_context(self) -> int:
        """Eight times k in tokens, or the model's limit."""
        config = self.config.get_text_config()
        limit = getattr(config, "max_position_embeddings", None) or sys.maxsize
        return min(8 * self.family.top_k_tokens(config, self.top_k), limit)


def configure(parser: argparse.ArgumentParser, with_pattern: bool = True) -> None:
    """Without a pattern, every layer that has indexer weights is Full."""
    parser.add_argument(
        "model", metavar="MODEL", help="a DSA or dense model: a folder, or a name on the Hugging Face Hub"
    )
    parser.set_defaults(pattern=None, freq=None, fullest=not with_pattern)
    if with_pattern:
        options.add_pattern(parser)
    parser.add_argument(
        "--top-k",
        metavar="K",
        type=options.at_least(1),
        help="keys that a query attends to, in place of the config's. A dense model needs it, and is then approximated",
    )
    options.add_dtype(parser)
    parser.add_argument("--int8", action="store_true", help="score in the exact int8 mode")
    parser.add_argument(
        "--max-memory",
        metavar="SIZE",
        type=options.size,
        help="for the weights, such as 20GiB; the rest are read from their shards when needed",
    )
    options.add_device(parser)
    options.add_backend(parser)


def describe(arguments: argparse.Namespace) -> Description:
    """Bad options fail here, before the weights load."""
    from indexcache import backends
    from indexcache.checkpoint import pretrained

    backends.choose(arguments.backend, options.chosen_device(arguments))
    options.quiet_transformers()
    config = pretrained.load_config(arguments.model)
    keys = read_config(config)
    if reason := families.refusal(keys):
        raise ValueError(reason)
    options.chosen_pattern(arguments, keys)

    family, search = families.by_config(keys), named_search(arguments.pattern)
    searched_top_k = search.identity.get("k") if search else None
    top_k = arguments.top_k or searched_top_k or family.config_top_k(config.get_text_config())
    if top_k is None:
        raise ValueError(families.dense_needs(config.model_type, "--top-k"))
    return Description(config, arguments.model, family, top_k)


def load_patched(arguments: argparse.Namespace, described: Description) -> tuple[Any, dict[str, Any]]:
    """The patched model, and a report of how it runs."""
    from indexcache import backends
    from indexcache.checkpoint.loader import open_model
    from indexcache.hf.layout import find_layout
    from indexcache.hf.patch import patch

    device = options.chosen_device(arguments)
    dtype = options.chosen_dtype(arguments, device.type)
    model = open_model(arguments.model, dtype, device, arguments.max_memory, described.config)
    given = options.chosen_pattern(arguments, read_config(described.config))
    pattern = find_layout(model).fullest_pattern() if arguments.fullest else given
    is_own_top_k = described.top_k == described.family.config_top_k(described.config.get_text_config())
    top_k = None if is_own_top_k else described.top_k
    handle = patch(model, pattern, arguments.backend, int8=arguments.int8, top_k=top_k)
    return model, {
        "model": arguments.model,
        "pattern": str(handle.pattern),
        "top_k": described.top_k,
        "approximate": described.family.is_dense,
        "dtype": options.dtype_name(dtype),
        "int8": arguments.int8,
        "backend": arguments.backend or backends.automatic(device),
    }
