"""What a patch needs of transformers, and of the settings that it gives a model."""

import functools
import importlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from packaging.version import Version

from indexcache.protocols import Config

OLDEST = "5.26"  # keep equal to the extra in pyproject.toml
TESTED = ("5.26", "5.27")
ROUTED = "indexcache|"  # before the name of a dense model's own attention implementation


def require_transformers() -> Version:
    """The installed release. Raises if there is none, or it is too old."""
    advice = f'pip install "transformers>={OLDEST}"'
    try:
        version = Version(importlib.import_module("transformers").__version__)
    except ImportError as error:
        raise RuntimeError(f"this needs transformers, which does not import ({error}): {advice}") from None
    if version.release < Version(OLDEST).release:
        raise RuntimeError(f"transformers {version} is not supported, since its internals differ: {advice}")
    return version


def stock_implementation(config: Config) -> str:
    """The name of the model's attention function. Raises for one of the user's own, which a patch would skip."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    name = (config._attn_implementation or "eager").removeprefix(ROUTED)
    function = ALL_ATTENTION_FUNCTIONS.get(name)
    function = getattr(function, "func", function)  # a kernel from the Hub has a partial
    written_in = getattr(function, "__globals__", {}).get("__name__", "")
    if function is not None and not written_in.startswith("transformers."):
        raise ValueError(
            f"the model has its own attention function, {name!r}, which sparse attention would skip; "
            'call model.set_attn_implementation("sdpa") first'
        )
    return name


def refuse_output_attentions(config: Config, kwargs: Mapping[str, Any]) -> None:
    if kwargs.get("output_attentions", config.output_attentions):
        raise ValueError("a patched model never forms the attention matrix, so output_attentions is not available")


def with_former_cache_name(stock: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a replacement forward take `past_key_values` for `cache`, with the warning that `stock` gives."""
    from transformers.utils.deprecation import deprecate_kwarg

    @functools.wraps(inspect.unwrap(stock))  # the warning names the function
    def forward(*args: Any, **kwargs: Any) -> Any:
        return replacement(*args, **kwargs)

    return deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")(forward)
