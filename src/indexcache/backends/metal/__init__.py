"""The Metal back end, for Apple GPUs. It lays out each kernel's arguments as the .metal files declare them."""

import functools
import math
import platform
import re
import struct
from importlib import resources
from typing import Any, NamedTuple

import torch
from torch import Tensor

from indexcache.backends import scoring_blocks
from indexcache.backends.interface import UNVALIDATED, Attention, BuildError, Indexer, Pooling
from indexcache.backends.native import DTYPES
from indexcache.backends.tiles import row_blocks
from indexcache.cache import int8
from indexcache.cache.formats import FORMATS
from indexcache.cache.keys import Keys

DEVICE_TYPE = "mps"
SCRATCH_BYTES = 64 << 20
_ENOUGH_THREADGROUPS = 512  # to fill the device

_FILES = ("tensors", "keys", "queries", "products", "scores", "softmax", "topk", "attention")
# These mirror constants in the kernels.
_THREADS, _TOPK_THREADS = 128, 256
_TILE_KEYS, _MAX_BLOCK_QUERIES, _PASS_ROWS, _SEGMENT = 32, 32, 64, 256


class _Heads(NamedTuple):
    """The struct of queries.metal."""

    key_groups: int
    group_heads: int
    slots: int


def refusal(device: torch.device) -> str | None:
    if device.type != DEVICE_TYPE:
        return f"it takes MPS tensors, and these are on {device.type}"
    built = _kernels()
    return built if isinstance(built, str) else None


def architecture(device: torch.device) -> str:
    return platform.machine()


def summary(device: torch.device) -> str:
    return f"Metal kernels on macOS {platform.mac_ver()[0]}; {UNVALIDATED}"


def index_scores(indexer: Indexer, out: Tensor) -> None:
    scoring_blocks.fill_scores(_score, indexer, out, SCRATCH_BYTES)


def pooled_scores(pooling: Pooling, out: Tensor) -> None:
    scoring_blocks.fill_pooled_scores(_pool, pooling, out, SCRATCH_BYTES)


def topk(
    scores: Tensor, starts: Tensor | None, ends: Tensor | None, best_first: bool, offset: int, out: Tensor
) -> None:
    rows, k = math.prod(out.shape[:2]), out.shape[-1]
    chosen, sort_keys = (torch.empty_like(out), torch.empty_like(out)) if best_first else (out, out)
    call = [*_describe(scores, starts, ends), k, offset, int(best_first)]
    _run("select_row", (1, rows), _TOPK_THREADS, scores, starts, ends, chosen, sort_keys, call)
    if best_first:
        _run("sort_row", (math.ceil(k / _THREADS), rows), _THREADS, chosen, sort_keys, out, call)


def select(indexer: Indexer, best_first: bool, offset: int, out: Tensor) -> None:
    for part, chosen in scoring_blocks.selection_blocks(indexer, indexer.columns, out, SCRATCH_BYTES):
        scores = out.new_empty((*chosen.shape[:2], indexer.columns), dtype=torch.float32)
        _score(part, scores)
        if part.candidates is None:
            topk(scores, part.starts, part.ends, best_first, offset, chosen)
        else:
            topk(scores, None, None, best_first, 0, chosen)  # places in the list, whose scores know the bounds
            columns = part.candidates.gather(-1, chosen.clamp_min(0).long())
            chosen.copy_((columns + offset).where(chosen >= 0, -1))


def sparse_attention(attention: Attention, out: Tensor, lse: Tensor, max_logits: Tensor | None = None) -> None:
    (_, _, head_count, head_dim), groups = attention.q.shape, attention.keys.groups
    group_heads = head_count // groups
    block_heads = 8 if group_heads <= 8 else 16
    heads = _Heads(groups, group_heads, _round_up(group_heads, block_heads))
    all_slots, padded_values = groups * heads.slots, _round_up(out.shape[-1], 64)
    segments = math.ceil(attention.indices.shape[-1] / _SEGMENT)

    for rows in row_blocks(out, SCRATCH_BYTES // (4 * all_slots * (segments * padded_values + head_dim))):
        part, count = attention.part(*rows), math.prod(out[rows].shape[:2])
        indices = part.indices if part.indices.dim() == 4 else part.indices[:, :, None].expand(-1, -1, groups, -1)
        wide, _, _ = _prepared(part.q, heads)
        values = lse.new_empty((count, segments, all_slots, padded_values))
        sums = lse.new_empty((count, segments, all_slots, 2))
        call = [*_describe(indices, part.sink, out[rows]), *_describe_keys(part.keys), *_describe_keys(part.values)]
        call += [*heads, int(part.v is not None), segments, block_heads, padded_values, int(max_logits is not None)]
        inputs = wide, indices, *part.keys[:3], part.values.pages
        grid = segments * all_slots // block_heads, count
        _run("attend", grid, _THREADS, *inputs, values, sums, call, float(part.scale))
        outputs = out[rows], lse[rows], None if max_logits is None else max_logits[rows]
        _run("merge", (head_count, count), _THREADS, values, sums, part.sink, *outputs, call)


def source() -> str:
    return "\n".join(resources.files(__name__).joinpath(f"{name}.metal").read_text("ascii") for name in _FILES)


def _pool(indexer: Indexer, scale: float, out: Tensor) -> None:
    keys, count = indexer.keys, indexer.weights.numel()
    group_heads = indexer.q.shape[2] // keys.groups
    heads = _Heads(keys.groups, group_heads, group_heads)
    lanes = min(scoring_blocks.POOLING_LANES, math.ceil(keys.length / _TILE_KEYS))
    sums, call = out.new_empty((count, lanes, 2)), _score_call(indexer, heads, 1, scale)
    inputs = _prepared(indexer.q, heads)[0], indexer.starts, indexer.ends, *keys[:3]
    grid = lanes * keys.groups, math.ceil(count // keys.groups / _PASS_ROWS)
    _run("sum_lanes", grid, _THREADS, *inputs, sums, call, lanes)
    _run("merge_lanes", (math.ceil(count / _THREADS), 1), _THREADS, sums, indexer.weights, indexer.bias, count, lanes)
    _score(indexer, out, scale)


def _score(indexer: Indexer, out: Tensor, scale: float | None = None) -> None:
    """With `scale`, exp takes the place of ReLU."""
    keys, (batch, queries, head_count, _) = indexer.keys, indexer.q.shape
    group_heads, tiles = head_count // keys.groups, math.ceil(indexer.columns / _TILE_KEYS)
    is_grouped = keys.groups > 1 or scale is not None
    kernel, slots = ("score_groups", group_heads) if is_grouped else ("score", _round_up(head_count, 8))
    heads = _Heads(keys.groups, group_heads, slots)
    block_queries = 1
    if indexer.candidates is None:
        # Larger blocks decode each key less often, and smaller ones fill the device.
        block_queries = max(1, min(_MAX_BLOCK_QUERIES, batch * queries * tiles // _ENOUGH_THREADGROUPS))

    limits = indexer.starts, indexer.ends, indexer.candidates
    call = _score_call(indexer, heads, block_queries, scale)
    inputs = *_prepared(indexer.q, heads, indexer.weights, indexer.bias, indexer.int8), *limits, *keys[:3]
    _run(kernel, (tiles, batch * math.ceil(queries / block_queries)), _THREADS, *inputs, out, call)


def _score_call(indexer: Indexer, heads: _Heads, block_queries: int, scale: float | None) -> list[int]:
    """The struct of products.metal."""
    batch, queries, _, head_dim = indexer.q.shape
    call = [*_describe(indexer.starts, indexer.ends, indexer.candidates), *_describe_keys(indexer.keys), *heads]
    call += [batch * queries, queries, indexer.columns, block_queries, int(indexer.bias is not None), int(indexer.int8)]
    call += [int8.dropped_bits(head_dim), int8.max_dot(head_dim), int(scale is not None)]
    return [*call, *struct.unpack("I", struct.pack("f", scale or 0.0))]


def _prepared(
    q: Tensor, heads: _Heads, weights: Tensor | None = None, bias: Tensor | None = None, in_int8: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """The `wide`, `factors` and `biases` of queries.metal."""
    batch, queries, head_count, head_dim = q.shape
    rows, all_slots = batch * queries, heads.key_groups * heads.slots
    # A matrix that starts at the last head reads seven more.
    wide = q.new_empty((rows * all_slots + 7, _round_up(head_dim, 8)), dtype=torch.float32)
    factors = wide.new_empty((rows, all_slots + 1))
    biases = factors if bias is None else torch.empty_like(factors)
    call = [*_describe(q, weights, bias), *heads, int(in_int8)]
    call += [int8.weight_levels(head_count), int8.dropped_bits(head_dim)]
    _run("prepare", (1, rows), _THREADS, q, weights, bias, wide, factors, biases, call)
    return wide, factors, biases


def _run(name: str, groups: tuple[int, int], threads: int, first: Tensor, *rest: Any) -> None:
    """Metal needs a buffer for an absent tensor too, and counts the grid in threads."""
    arguments = [first if argument is None else argument for argument in rest]
    built = _kernels()
    if isinstance(built, str):
        raise BuildError(built)
    try:
        built[name](first, *arguments, threads=(groups[0] * threads, groups[1]), group_size=(threads, 1))
    except (RuntimeError, ValueError) as error:  # such as a GPU that allows this kernel fewer threads
        raise BuildError(BuildError.describe(f"Metal's {name} kernel", error)) from error


@functools.cache
def _kernels() -> dict[str, Any] | str:
    """Or why there are none. Naming a kernel builds it for the GPU, which a virtual Mac's may not manage."""
    try:
        library = torch.mps.compile_shader(source())
        return {name: getattr(library, name) for name in re.findall(r"(?m)^kernel void (\w+)", source())}
    except (RuntimeError, SyntaxError) as error:  # torch raises the second for the source
        return BuildError.describe("building its kernels", error)


def _describe(*tensors: Tensor | None) -> list[int]:
    """As consecutive Layout structs."""
    numbers: list[int] = []
    for x in tensors:
        padding = [] if x is None else [0] * (4 - x.dim())
        numbers += [-1, *[0] * 8] if x is None else [DTYPES[x.dtype], *x.shape, *padding, *x.stride(), *padding]
    return numbers


def _describe_keys(keys: Keys) -> list[int]:
    number = 0 if keys.format is None else FORMATS[keys.format].number
    pages = keys.pages if keys.groups > 1 else keys.pages[:, :, None]
    return [*_describe(pages, keys.table, keys.requests), number, keys.head_dim, keys.scale_bytes, keys.length]


def _round_up(size: int, unit: int) -> int:
    return math.ceil(size / unit) * unit
