"""The C++ back end: packs each op's arguments as csrc/ops.h and csrc/layer_ops.h declare them."""

import contextlib
import ctypes
import mmap
import os
import struct
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from indexcache.backends import native
from indexcache.backends.interface import UNVALIDATED, Attention, Indexer, Pooling
from indexcache.cache.formats import FORMATS
from indexcache.cache.keys import Keys

_CPU = torch.device("cpu")
_HUGE_PAGE = 2 << 20
_CERTIFY = {"where it pays": 0, "always": 1, "never": 2, "always finely": 3}

When = Literal["where it pays", "always", "never", "always finely"]  # the last takes the widest codes that there are


@dataclass
class Tally:
    """What certified selection did. Rows for which it was not tried are in neither count."""

    certified_rows: int = 0
    fallback_rows: int = 0  # scanned in full, because a sample left too many keys in doubt
    rescored_keys: int = 0


class _Certifying(threading.local):
    when = "where it pays"
    counts: Tensor | None = None


_certifying = _Certifying()


def refusal(device: torch.device) -> str | None:
    if device != _CPU and device.type != "cpu":  # comparing is several times cheaper than reading the type
        return f"it takes CPU tensors, and these are on {device.type}"
    loaded = native.load()
    return loaded if isinstance(loaded, str) else None


def architecture(device: torch.device) -> str:
    return native.instruction_set()


def summary(device: torch.device) -> str:
    library = native.library()
    why = f"set by {native.ISA_VARIABLE}" if os.environ.get(native.ISA_VARIABLE) else "the fastest"
    threads = f"{torch.get_num_threads()} of torch's threads"
    if library.parallel_for is None:
        threads = "one thread, since this torch does not export torch_parallel_for"
    name = native.instruction_set()
    doubt = f"; {UNVALIDATED}" if name.startswith("neon") else ""  # these have run only under qemu
    return f"C++ kernels for {name} ({why} of {', '.join(library.instruction_sets)}) on {threads}{doubt}"


def has_bf16_dot() -> bool:
    """Whether bf16 runs faster than fp32 here."""
    return not isinstance(native.load(), str) and native.instruction_set().endswith("_bf16")


def can_certify() -> bool:
    """Whether this instruction set has the integer products that certified selection needs."""
    return native.instruction_set() not in ("portable", "avx512", "neon")


def index_scores(indexer: Indexer, out: Tensor) -> None:
    native.call("index_scores", _describe_indexer(indexer) + native.describe(out))


def pooled_scores(pooling: Pooling, out: Tensor) -> None:
    q, keys, scale, starts, ends = pooling
    tensors = native.describe(q, starts, ends, out)
    native.call("pooled_scores", tensors + _describe_keys(keys) + struct.pack("=d", scale))


def topk(
    scores: Tensor, starts: Tensor | None, ends: Tensor | None, best_first: bool, offset: int, out: Tensor
) -> None:
    native.call("topk", native.describe(scores, starts, ends, out) + struct.pack("=qq", offset, best_first))


def select(indexer: Indexer, best_first: bool, offset: int, out: Tensor) -> None:
    selection = native.describe(out) + struct.pack("=qqq", offset, best_first, _CERTIFY[_certifying.when])
    native.call("select", _describe_indexer(indexer) + selection + native.describe(_certifying.counts))


@contextlib.contextmanager
def certifying(when: When = "where it pays") -> Iterator[Tally]:
    """For tests and benchmarks: sets when this thread's `select` is certified. The tally is filled in on leaving."""
    before = _certifying.when, _certifying.counts
    tally, counts = Tally(), torch.zeros(3, dtype=torch.int64, device=_CPU)
    _certifying.when, _certifying.counts = when, counts
    try:
        yield tally
    finally:
        _certifying.when, _certifying.counts = before
        tally.certified_rows, tally.fallback_rows, tally.rescored_keys = counts.tolist()


def sparse_attention(attention: Attention, out: Tensor, lse: Tensor, max_logits: Tensor | None = None) -> None:
    q, kv, indices, scale, sink, v = attention
    sink = None if sink is None else sink.float()
    result = torch.empty_like(out, dtype=torch.float32) if out.dtype == torch.float16 else out
    tensors = native.describe(q, indices, sink, result, lse, v, max_logits)
    native.call("sparse_attention", tensors + _describe_keys(kv) + struct.pack("=d", scale))
    if result is not out:
        out.copy_(result)


def write_cache(pages: Tensor, slots: Tensor, rows: Tensor, format: str | None, ue8m0: bool) -> None:
    """Stores `rows` [N,D] or [N,G,D] at `slots` [N], but for those that are out of range."""
    if rows.untyped_storage().data_ptr() == pages.untyped_storage().data_ptr():
        rows = rows.clone()  # or one row's write could change a later row
    keys = _describe_keys(Keys(pages, format=format))
    native.call("write_cache", native.describe(slots, rows) + keys + struct.pack("=q", ue8m0))


def hadamard(x: Tensor, out: Tensor) -> None:
    """`x` is [N,D]."""
    native.call("hadamard", native.describe(x, out) + struct.pack("=d", x.shape[1] ** -0.5))


def peak_flops(operand_bytes: int, rounds: int) -> int:
    """Keeps every thread busy with bare multiply-adds, and returns the FLOPs that it did. For the benchmark."""
    counts = torch.empty(torch.get_num_threads(), dtype=torch.int64)
    native.call("peak_flops", native.describe(counts) + struct.pack("=qq", operand_bytes, rounds))
    return 2 * int(counts.sum())


def empty_on_huge_pages(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """`like.new_empty`, on huge pages where Linux has them.

    Attention gathers rows up to half faster from those, and faulting small ones in can take as long as filling them.
    """
    tensor = like.new_empty(shape, dtype=dtype)
    if type(tensor) is Tensor and tensor.is_cpu and tensor.nbytes >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -tensor.data_ptr() % _HUGE_PAGE
        start, length = tensor.data_ptr() + skipped, (tensor.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
    return tensor


def _describe_keys(keys: Keys) -> bytes:
    number = 0 if keys.format is None else FORMATS[keys.format].number
    return native.describe(*keys[:3]) + struct.pack("=qqq", number, keys.head_dim, keys.scale_bytes)


def _describe_indexer(indexer: Indexer) -> bytes:
    q, keys, weights, starts, ends, int8, bias, candidates = indexer
    return native.describe(q, weights, starts, ends, bias, candidates) + _describe_keys(keys) + struct.pack("=q", int8)
