"""The Metal back end, for Apple GPUs. It lays out each kernel's arguments as the .metal files declare them."""

import functools
import math
import platform
from importlib import resources
from typing import Any

import torch
from torch import Tensor

from indexcache.backends.blocks import fill_scores, scored_blocks
from indexcache.backends.interface import UNVALIDATED, Attention, Indexer
from indexcache.backends.native import DTYPES
from indexcache.backends.tiles import row_blocks
from indexcache.cache import int8
from indexcache.cache.formats import FORMATS
from indexcache.cache.keys import Keys

DEVICE_TYPE = "mps"
SCRATCH_BYTES = 64 << 20

_FILES = ("tensors", "keys", "scores", "topk", "attention")
# These mirror constants in the kernels.
_THREADS, _TOPK_THREADS = 128, 256
_TILE_KEYS, _BLOCK_HEADS, _SEGMENT = 32, 16, 256


def refusal(device: torch.device) -> str | None:
    return None if device.type == DEVICE_TYPE else f"it takes MPS tensors, and these are on {device.type}"


def architecture(device: torch.device) -> str:
    return platform.machine()


def summary(device: torch.device) -> str:
    return f"Metal kernels on macOS {platform.mac_ver()[0]}; {UNVALIDATED}"


def index_scores(indexer: Indexer, out: Tensor) -> None:
    fill_scores(_score, indexer, out, SCRATCH_BYTES)


def topk(
    scores: Tensor, starts: Tensor | None, ends: Tensor | None, best_first: bool, offset: int, out: Tensor
) -> None:
    rows, k = math.prod(out.shape[:2]), out.shape[-1]
    chosen, ranks = (torch.empty_like(out), torch.empty_like(out)) if best_first else (out, out)
    call = [*_describe(scores, starts, ends), k, offset, int(best_first)]
    _run("select_row", (1, rows), _TOPK_THREADS, scores, starts, ends, chosen, ranks, call)
    if best_first:
        _run("sort_row", (math.ceil(k / _THREADS), rows), _THREADS, chosen, ranks, out, call)


def select(indexer: Indexer, best_first: bool, offset: int, out: Tensor) -> None:
    for scores, part, indices in scored_blocks(_score, indexer, out, SCRATCH_BYTES):
        topk(scores, part.starts, part.ends, best_first, offset, indices)


def sparse_attention(attention: Attention, out: Tensor, lse: Tensor) -> None:
    q, kv, indices, scale, sink, _ = attention
    (heads, size), v_dim = q.shape[2:], out.shape[-1]
    segments, blocks = math.ceil(indices.shape[-1] / _SEGMENT), math.ceil(heads / _BLOCK_HEADS)
    padded_heads, padded_values = blocks * _BLOCK_HEADS, _round_up(v_dim, 64)
    for rows in row_blocks(out, SCRATCH_BYTES // (4 * padded_heads * (segments * padded_values + size))):
        keys, count = kv.part(*rows), math.prod(out[rows].shape[:2])
        wide = _prepared(q[rows], None, padded_heads, in_int8=False)[0]
        values = lse.new_empty((count, segments, padded_heads, padded_values))
        sums = lse.new_empty((count, segments, padded_heads, 2))
        call = [
            *_describe(indices[rows], sink, out[rows]),
            *_describe_keys(keys),
            segments,
            padded_heads,
            padded_values,
        ]
        inputs = wide, indices[rows], *keys[:3]
        _run("attend", (segments * blocks, count), _THREADS, *inputs, values, sums, call, float(scale))
        _run("merge", (heads, count), _THREADS, values, sums, sink, out[rows], lse[rows], call)


def source() -> str:
    return "\n".join(resources.files(__name__).joinpath(f"{name}.metal").read_text("ascii") for name in _FILES)


def _score(indexer: Indexer, out: Tensor) -> None:
    q, keys, weights, starts, ends, in_int8, _, _ = indexer
    (batch, queries, heads, size), tiles = q.shape, math.ceil(keys.length / _TILE_KEYS)
    padded_heads = _round_up(heads, 8)
    group = max(1, min(32, batch * queries * tiles // 512))  # queries that share each decoded tile of keys
    call = [*_describe(starts, ends), *_describe_keys(keys), queries, group, padded_heads]
    call += [int(in_int8), int8.dropped_bits(size)]
    inputs = *_prepared(q, weights, padded_heads, in_int8), starts, ends, *keys[:3]
    _run("score", (tiles, batch * math.ceil(queries / group)), _THREADS, *inputs, out, call)


def _prepared(q: Tensor, weights: Tensor | None, padded_heads: int, in_int8: bool) -> tuple[Tensor, Tensor]:
    """The queries as fp32 padded with zeros to whole matrices; and their weights, followed by a scale."""
    rows, (heads, size) = math.prod(q.shape[:2]), q.shape[2:]
    wide = q.new_empty((rows, padded_heads, _round_up(size, 8)), dtype=torch.float32)
    factors = wide.new_empty((rows, padded_heads + 1))
    call = [*_describe(q, weights), padded_heads, int(in_int8), int8.weight_levels(heads), int8.dropped_bits(size)]
    _run("prepare", (1, rows), _THREADS, q, weights, wide, factors, call)
    return wide, factors


def _run(name: str, groups: tuple[int, int], threads: int, first: Tensor, *rest: Any) -> None:
    """Metal needs a buffer for an absent tensor too, and counts the grid in threads."""
    arguments = [first if argument is None else argument for argument in rest]
    kernel = getattr(_library(), name)
    kernel(first, *arguments, threads=(groups[0] * threads, groups[1]), group_size=(threads, 1))


@functools.cache
def _library() -> Any:
    return torch.mps.compile_shader(source())


def _describe(*tensors: Tensor | None) -> list[int]:
    """As consecutive Layout structs."""
    numbers: list[int] = []
    for x in tensors:
        padding = [] if x is None else [0] * (4 - x.dim())
        numbers += [-1, *[0] * 8] if x is None else [DTYPES[x.dtype], *x.shape, *padding, *x.stride(), *padding]
    return numbers


def _describe_keys(keys: Keys) -> list[int]:
    number = 0 if keys.format is None else FORMATS[keys.format].number
    return [*_describe(*keys[:3]), number, keys.head_dim, keys.scale_bytes, keys.length]


def _round_up(size: int, unit: int) -> int:
    return math.ceil(size / unit) * unit
