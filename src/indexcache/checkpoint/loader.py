"""`load`: opening a checkpoint as its makers publish it."""

import os
import warnings
from typing import Any

import torch

from indexcache import families
from indexcache.checkpoint import hub
from indexcache.checkpoint.budget import parse_size
from indexcache.checkpoint.model_methods import replace_methods
from indexcache.checkpoint.pretrained import load_config, load_model
from indexcache.pattern.config import read_config
from indexcache.protocols import Config

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16, "float64": torch.float64}


def load(
    source: str | os.PathLike[str],
    *,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | None = None,
    max_memory: int | str | None = None,
    revision: str | None = None,
) -> Any:
    """A transformers model, ready for `patch` and `search`, from a folder or a name on the Hugging Face Hub.

    It reads bf16, block FP8, MXFP8, DeepSeek-V4's FP4, NVIDIA's modelopt and compressed-tensors shards as they are,
    on any device. Quantised weights stay quantised in memory, and are widened as they are multiplied.

    `dtype` is that of the arithmetic, by default the config's. `device` is the CPU by default. `max_memory` bounds the
    weights on it, in bytes or as text such as "20GiB". The others stay in their shards, and are read when needed.
    `revision` is a branch, a tag or a commit on the Hub.

    >>> import indexcache
    >>> model.save_pretrained("saved")
    >>> streamed = indexcache.load("saved", max_memory="64KiB")
    >>> streamed(input_ids).logits.allclose(model(input_ids).logits, atol=1e-4)
    True
    """
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source must be a folder or a name, not {type(source).__name__}")
    chosen = None if dtype in (None, "auto") else _DTYPES.get(str(dtype).lower().removeprefix("torch."))
    if chosen is None and dtype not in (None, "auto"):
        raise ValueError(f"dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}")
    limit = None if max_memory is None else parse_size("max_memory", max_memory)
    place = torch.empty(0, device=device or "cpu").device  # which fails at once, and gives "cuda" its number

    name = hub.checked(os.fspath(source))
    model = open_model(name, chosen, place, limit, load_config(name, revision=revision))
    keys = read_config(model.config)
    if "index_topk" in keys and families.by_config(keys).is_dense:
        warnings.warn(
            f"{source} was saved sparse, but runs densely until you call indexcache.patch(model)", stacklevel=2
        )
    return model


def open_model(
    name: str, dtype: torch.dtype | None, device: torch.device, max_memory: int | None, config: Config | None = None
) -> Any:
    """`load`, for checked arguments."""
    model = load_model(name, dtype, config, device=device, max_memory=max_memory)
    replace_methods(model)
    return model
