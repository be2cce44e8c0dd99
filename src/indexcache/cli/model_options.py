"""The model that a command runs: its options, and loading and patching it."""

import argparse
import functools
import re
import shutil
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from indexcache import families
from indexcache.cli import options
from indexcache.families.base_family import Family
from indexcache.files import require_library, user_path
from indexcache.pattern.config import context_limit, read_config
from indexcache.pattern.gguf_file import is_gguf
from indexcache.pattern.letters import is_auto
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
    def limit(self) -> int:
        return context_limit(self.config.get_text_config())

    @property
    def default_context(self) -> int:
        """Eight times k in tokens, or the model's limit."""
        return min(8 * self.family.top_k_tokens(self.config.get_text_config(), self.top_k), self.limit)

    def warn_if_too_long(self, what: str, tokens: int) -> None:
        if tokens > self.limit:
            warnings.warn(f"{what} is over the {self.limit:,} tokens that the model was made for", stacklevel=1)


def configure(parser: argparse.ArgumentParser, with_pattern: bool = True) -> None:
    """Without a pattern, every layer that has indexer weights is Full."""
    parser.add_argument(
        "model", metavar="MODEL", help="a DSA or dense model: a folder, a name on the Hugging Face Hub, or a GGUF"
    )
    parser.set_defaults(pattern=None, freq=None, fullest=not with_pattern)
    if with_pattern:
        options.add_pattern(parser)
    parser.add_argument(
        "--top-k",
        metavar="K",
        type=options.at_least(1),
        help="keys that a query attends to, in place of the config's. A dense model needs it unless the "
        "pattern brings its own, and is then approximated",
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


def describe(arguments: argparse.Namespace, *, config_only: bool = False) -> Description:
    """Bad options fail here, before the weights load. With `config_only`, the model may be named by its config."""
    from indexcache import backends
    from indexcache.calibrate.auto import default_top_k
    from indexcache.checkpoint import pretrained

    backends.choose(arguments.backend, options.chosen_device(arguments))
    options.quiet_transformers()
    is_file = config_only and user_path(arguments.model).is_file() and not is_gguf(user_path(arguments.model))
    config = config_in(user_path(arguments.model)) if is_file else pretrained.load_config(arguments.model)
    keys = read_config(config)
    if reason := families.refusal(keys):
        raise ValueError(reason)
    options.chosen_pattern(arguments, keys)

    family, search = families.by_config(keys), named_search(arguments.pattern)
    searched_top_k = search.identity.get("k") if search else None
    top_k = arguments.top_k or searched_top_k or family.config_top_k(config.get_text_config())
    if top_k is None and is_auto(arguments.pattern):
        top_k = default_top_k(family, config.get_text_config())
    if top_k is None:
        raise ValueError(families.dense_needs(config.model_type, "--top-k"))
    return Description(config, arguments.model, family, top_k)


def config_file(source: str) -> Path:
    """From a config's own path, its folder, or a model's name on the Hub. Imports no torch."""
    path = user_path(source)
    if path.exists() or path.suffix.lower() in (".json", ".gguf") or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source):
        return path / "config.json" if path.is_dir() else path
    require_library("huggingface_hub", "a model on the Hub", "'indexcache[transformers]'")
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(source, "config.json"))


def config_in(file: Path) -> Config:
    """As transformers reads it, whatever the file's name."""
    from indexcache.checkpoint.pretrained import load_config

    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(file, Path(folder, "config.json"))
        try:
            config = load_config(folder)
        except ValueError as error:
            raise ValueError(
                str(error).replace(f"{folder}/config.json", str(file)).replace(folder, str(file))
            ) from None
    config.name_or_path = ""
    return config


def load_patched(arguments: argparse.Namespace, described: Description) -> tuple[Any, dict[str, Any]]:
    """The patched model, and a report of how it runs."""
    from indexcache import backends
    from indexcache.checkpoint.loader import open_model
    from indexcache.hf.layout import find_layout
    from indexcache.patching import patch

    device = options.chosen_device(arguments)
    dtype = options.chosen_dtype(arguments, device.type)
    model = open_model(arguments.model, dtype, device, arguments.max_memory, described.config)
    given = options.chosen_pattern(arguments, read_config(described.config)) or arguments.pattern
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
