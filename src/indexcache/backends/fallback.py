"""Falling back to the reference, and saying why once."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor

from indexcache.backends import reference
from indexcache.backends.interface import BuildError
from indexcache.cache import keys


def _hadamard(x: Tensor, out: Tensor) -> None:
    out.copy_(reference.hadamard(x))


_STAND_INS: dict[str, Callable[..., None]] = {
    "index_scores": reference.index_scores,
    "pooled_scores": reference.pooled_scores,
    "topk": reference.topk,
    "select": reference.select,
    "sparse_attention": reference.sparse_attention,
    "write_cache": keys.write,
    "hadamard": _hadamard,
}


class WithFallback:
    """A back end that nobody named. Its kernels are built at their first call, so that is when one may fail."""

    def __init__(self, name: str, backend: object, device_type: str) -> None:
        self.name, self.backend, self.device_type = name, backend, device_type

    def __getattr__(self, attribute: str) -> Any:
        if attribute not in _STAND_INS:
            return getattr(self.backend, attribute)

        def run(*arguments: Any) -> None:
            try:
                getattr(self.backend, attribute)(*arguments)
            except BuildError as error:
                warn_once(self.device_type, f"{self.name}: {error}")
                _STAND_INS[attribute](*arguments)

        setattr(self, attribute, run)
        return run


@functools.cache
def warn_once(device_type: str, reasons: str) -> None:
    warnings.warn(
        f"indexcache is using its slow PyTorch reference on {device_type} ({reasons}). "
        'Pass backend="reference" to choose it without this warning.',
        stacklevel=3,
    )
