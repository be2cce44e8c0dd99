"""Falling back to the reference, and saying why once."""

import functools
import warnings
from typing import Any

from indexcache.backends.interface import BuildError


class WithFallback:
    """A back end that nobody named. Its kernels are built at their first call, so that is when one may fail."""

    def __init__(self, name: str, backend: object, fallback: object, device_type: str) -> None:
        self.name, self.backend, self.fallback, self.device_type = name, backend, fallback, device_type

    def __getattr__(self, attribute: str) -> Any:
        def run(*arguments: Any) -> Any:
            try:
                return getattr(self.backend, attribute)(*arguments)
            except BuildError as error:
                warn_once(self.device_type, f"{self.name}: {error}")
                return getattr(self.fallback, attribute)(*arguments)

        setattr(self, attribute, run)
        return run


@functools.cache
def warn_once(device_type: str, reasons: str) -> None:
    warnings.warn(
        f"indexcache is using its slow PyTorch reference on {device_type} ({reasons}). "
        'Pass backend="reference" to choose it without this warning.',
        stacklevel=3,
    )
