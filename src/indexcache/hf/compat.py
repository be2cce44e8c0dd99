"""The transformers releases whose mask and cache internals the patch is tested against."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

from packaging.specifiers import SpecifierSet

SUPPORTED = ">=5.26,<5.28"  # keep equal to the extra in pyproject.toml


def require_transformers() -> None:
    """Raises unless a supported release is installed."""
    advice = f'pip install "transformers{SUPPORTED}"'
    try:
        version = importlib.import_module("transformers").__version__
    except ImportError as error:
        raise RuntimeError(f"this needs transformers, which does not import ({error}): {advice}") from None
    if not SpecifierSet(SUPPORTED).contains(version, prereleases=True):
        raise RuntimeError(f"transformers {version} is not supported, since its internals differ: {advice}")


def with_former_cache_name(stock: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a replacement forward take `past_key_values` for `cache`, with the warning that `stock` gives."""
    from transformers.utils.deprecation import deprecate_kwarg

    @functools.wraps(inspect.unwrap(stock))  # the warning names the function
    def forward(*args: Any, **kwargs: Any) -> Any:
        return replacement(*args, **kwargs)

    return deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")(forward)
