"""Progress bars, on standard error and only where it is a terminal."""

import os
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def bar(
    items: Iterable[Any] | None, label: str, unit: str, total: int | None = None, *, shown: bool = True
) -> "tqdm[Any]":
    is_quiet = not shown or os.environ.get("RANK", "0") != "0" or None  # under torchrun, only the first rank draws
    return tqdm(items, desc=label, unit=unit, total=total, leave=False, disable=is_quiet, dynamic_ncols=True)
