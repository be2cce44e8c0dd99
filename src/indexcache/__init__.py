"""Fast, exact DeepSeek Sparse Attention with IndexCache."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from indexcache.pattern import Pattern
from indexcache.search_result import SearchResult

if TYPE_CHECKING:
    from indexcache.attention.mtp import mtp_indices
    from indexcache.calibrate.distill.loss import distillation_loss
    from indexcache.calibrate.distill.trainer import distill
    from indexcache.calibrate.search.methods import search
    from indexcache.checkpoint.loader import load
    from indexcache.hf.stages import run_layers
    from indexcache.ops import (
        PagedCache,
        causal_ends,
        hadamard,
        index_scores,
        select,
        sparse_attention,
        topk,
        write_cache,
    )
    from indexcache.patching import patch
    from indexcache.recording.record_replay import record, replay
    from indexcache.recording.trace import Trace

__version__ = "0.1.0"
__all__ = [
    "PagedCache",
    "Pattern",
    "SearchResult",
    "Trace",
    "causal_ends",
    "distill",
    "distillation_loss",
    "hadamard",
    "index_scores",
    "load",
    "mtp_indices",
    "patch",
    "record",
    "replay",
    "run_layers",
    "search",
    "select",
    "sparse_attention",
    "topk",
    "write_cache",
]

# These need torch, which takes seconds to import, so they load on first use.
_HOMES = {
    "causal_ends": "ops",
    "index_scores": "ops",
    "select": "ops",
    "sparse_attention": "ops",
    "topk": "ops",
    "PagedCache": "ops",
    "write_cache": "ops",
    "hadamard": "ops",
    "load": "checkpoint.loader",
    "patch": "patching",
    "run_layers": "hf.stages",
    "mtp_indices": "attention.mtp",
    "record": "recording.record_replay",
    "replay": "recording.record_replay",
    "Trace": "recording.trace",
    "search": "calibrate.search.methods",
    "distill": "calibrate.distill.trainer",
    "distillation_loss": "calibrate.distill.loss",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'indexcache' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"indexcache.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if sys.modules.get("torch"):
    importlib.import_module("indexcache.ops")  # registers torch.ops.indexcache, which exported graphs call
