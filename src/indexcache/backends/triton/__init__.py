"""The Triton back end, for NVIDIA and AMD GPUs. Triton is imported at the first call.

No launch reads a tensor's values on the host or depends on them for a shape, so CUDA graphs can capture it.
"""

import functools
import importlib
import os
from types import ModuleType

import numpy as np
import torch
from packaging.version import Version
from torch import Tensor

from indexcache.backends import gates
from indexcache.backends.interface import UNVALIDATED, Attention, BuildError, Indexer, Pooling

_MIN_RELEASE = (3, 6)
_INTERPRETER = "interpreter"


def refusal(device: torch.device) -> str | None:
    if device.type == "cuda":
        return _gpu_refusal(device)
    if device.type == "cpu" and _has_interpreter():
        return _release_refusal() or _interpreter_refusal()
    return f"it takes CUDA or ROCm tensors, or CPU ones under TRITON_INTERPRET=1, and these are on {device.type}"


@functools.cache
def architecture(device: torch.device) -> str:
    if device.type == "cpu" or _has_interpreter():
        return _INTERPRETER
    properties = torch.cuda.get_device_properties(device)
    return properties.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{properties.major}{properties.minor}"


def is_interpreting(device: torch.device) -> bool:
    return architecture(device) == _INTERPRETER


def summary(device: torch.device) -> str:
    if is_interpreting(device):
        return f"Triton {release()} kernels under its interpreter, which is for tests"
    return f"Triton {release()} kernels on {torch.cuda.get_device_name(device)} ({architecture(device)}); {UNVALIDATED}"


def index_scores(indexer: Indexer, out: Tensor) -> None:
    _launchers().index_scores(architecture(out.device), indexer, out)


def pooled_scores(pooling: Pooling, out: Tensor) -> None:
    _launchers().pooled_scores(architecture(out.device), pooling, out)


def topk(
    scores: Tensor, starts: Tensor | None, ends: Tensor | None, best_first: bool, offset: int, out: Tensor
) -> None:
    _launchers().topk(architecture(out.device), scores, starts, ends, best_first, offset, out)


def select(indexer: Indexer, best_first: bool, offset: int, out: Tensor) -> None:
    _launchers().select(architecture(out.device), indexer, best_first, offset, out)


def sparse_attention(attention: Attention, out: Tensor, lse: Tensor, max_logits: Tensor | None = None) -> None:
    _launchers().sparse_attention(architecture(out.device), attention, out, lse, max_logits)


def write_cache(pages: Tensor, slots: Tensor, rows: Tensor, format: str | None, ue8m0: bool) -> None:
    """`slots` is [N], and `rows` [N,D] or [N,G,D]."""
    _launchers().write_cache(architecture(pages.device), pages, slots, rows, format, ue8m0)


def hadamard(x: Tensor, out: Tensor) -> None:
    """`x` is [N,D]."""
    _launchers().hadamard(architecture(out.device), x, out)


@functools.cache
def release() -> Version | None:
    """ROCm and Windows builds have other distribution names, so the module is asked."""
    try:
        return Version(importlib.import_module("triton").__version__)
    except (ImportError, OSError):
        return None


def _release_refusal() -> str | None:
    if (found := release()) is None or found.release < _MIN_RELEASE:
        return f'it needs Triton 3.6 or later, and found {found or "none"}: pip install "indexcache[triton]"'
    return None


def _interpreter_refusal() -> str | None:
    if (found := release()) and found.release < (3, 7) and Version(np.__version__).release >= (2, 4):
        return f"the interpreter of Triton {found} needs NumPy before 2.4, and found {np.__version__}"
    return None


@functools.cache
def _gpu_refusal(device: torch.device) -> str | None:
    """Triton can be installed and still not work: it needs a C compiler, and a driver as new as its assembler."""
    if reason := _release_refusal() or gates.barred_outright("triton", architecture(device)):
        return reason
    from indexcache.backends.triton import runtime

    try:
        runtime.probe(architecture(device), device)
    except BuildError as error:
        return str(error)
    return None


@functools.cache
def _launchers() -> ModuleType:
    from indexcache.backends.triton import launch

    return launch


def _has_interpreter() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on")
