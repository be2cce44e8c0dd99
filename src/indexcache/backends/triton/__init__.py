"""The Triton back end, for NVIDIA and AMD GPUs. Triton is imported at the first call.

No launch reads a tensor's values on the host or depends on them for a shape, so CUDA graphs can capture it.
"""

import functools
import importlib
import os
from types import ModuleType

import torch
from packaging.version import Version
from torch import Tensor

from indexcache.backends.interface import UNVALIDATED, Attention, Indexer

_MIN_RELEASE = (3, 7)
INTERPRETER = "interpreter"


def refusal(device: torch.device) -> str | None:
    if device.type != "cuda" and not (device.type == "cpu" and _is_interpreted()):
        return f"it takes CUDA or ROCm tensors, or CPU ones under TRITON_INTERPRET=1, and these are on {device.type}"
    if (release := _release()) is None or release.release < _MIN_RELEASE:
        return f'it needs Triton 3.7 or later, and found {release or "none"}: pip install "indexcache[triton]"'
    return None


def architecture(device: torch.device) -> str:
    if _is_interpreted():
        return INTERPRETER
    properties = torch.cuda.get_device_properties(device)
    return properties.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{properties.major}{properties.minor}"


def summary(device: torch.device) -> str:
    if _is_interpreted():
        return f"Triton {_release()} kernels under its interpreter, which is for tests"
    return (
        f"Triton {_release()} kernels on {torch.cuda.get_device_name(device)} ({architecture(device)}); {UNVALIDATED}"
    )


def index_scores(indexer: Indexer, out: Tensor) -> None:
    _launchers().index_scores(architecture(out.device), indexer, out)


def topk(
    scores: Tensor, starts: Tensor | None, ends: Tensor | None, best_first: bool, offset: int, out: Tensor
) -> None:
    _launchers().topk(architecture(out.device), scores, starts, ends, best_first, offset, out, scores.shape[1])


def select(indexer: Indexer, best_first: bool, offset: int, out: Tensor) -> None:
    _launchers().select(architecture(out.device), indexer, best_first, offset, out)


def sparse_attention(attention: Attention, out: Tensor, lse: Tensor) -> None:
    _launchers().sparse_attention(architecture(out.device), attention, out, lse)


def _launchers() -> ModuleType:
    from indexcache.backends.triton import launch

    return launch


def _is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on")


@functools.cache
def _release() -> Version | None:
    """ROCm and Windows builds have other distribution names, so the module is asked."""
    try:
        return Version(importlib.import_module("triton").__version__)
    except ImportError:
        return None
