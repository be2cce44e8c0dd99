"""Checks of shapes, dtypes and devices. They run inside each op, so no caller reaches a kernel without them."""

import math

import torch
from torch import Tensor

from indexcache.backends.interface import Attention, Indexer, Pooling
from indexcache.backends.tiles import query_tiles
from indexcache.cache import int8
from indexcache.cache.formats import FORMATS
from indexcache.cache.keys import Keys
from indexcache.cache.weights import QuantizedWeight
from indexcache.ops import arguments
from indexcache.ops.arguments import INT32_MAX

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_INDEX_QUERIES = (*_FLOATS, torch.float8_e4m3fn)
_INTEGERS = (torch.int32, torch.int64)
_CODE_BITS = {"e4m3": 8, "int8": 8, "int4": 4, "e2m1": 4}
_FLOAT32_MAX = torch.finfo(torch.float32).max


def check_indexer(given: Indexer) -> int:
    """Takes the inputs in the caller's shapes. Returns S."""
    q, keys, shape = given.q, given.keys, given.q.shape
    length, _ = _check_query_and_keys(q, "k", keys)
    if given.int8 and keys.format not in (None, "int8"):
        raise ValueError(f'int8 needs keys that are floats or in the "int8" format, not {keys.format!r}')
    if given.int8 and (shape[-2] > int8.MAX_HEADS or shape[-1] > int8.MAX_HEAD_DIM):
        raise ValueError(f"int8 takes up to {int8.MAX_HEADS} heads of size {int8.MAX_HEAD_DIM}, but q is {list(shape)}")
    for name, per_head in (("weights", given.weights), ("bias", given.bias)):
        if per_head is not None:
            _check_kind(name, per_head, _FLOATS, q)
            if per_head.shape != shape[:-1]:
                raise ValueError(f"{name} must have shape {list(shape[:-1])} to match q, not {list(per_head.shape)}")
    rows = shape[:-2]
    if given.candidates is not None:
        _check_kind("candidates", given.candidates, _INTEGERS, q)
        if given.candidates.shape[:-1] != rows:
            found = list(given.candidates.shape)
            raise ValueError(f"candidates must have shape {_shown(*rows, 'C')} to match q, not {found}")
    _check_per_query("starts", given.starts, rows, q)
    _check_per_query("ends", given.ends, rows, q)
    return length


def check_pooling(given: Pooling) -> int:
    """Takes the inputs in the caller's shapes. Returns S."""
    q = given.q
    _check_kind("q", q, _FLOATS, q)
    length, _ = _check_query_and_keys(q, "k", given.keys)
    _check_scale(given.scale)
    _check_per_query("starts", given.starts, q.shape[:-2], q)
    _check_per_query("ends", given.ends, q.shape[:-2], q)
    return length


def check_candidate_values(candidates: Tensor, length: int) -> None:
    """`candidates` is [B,T,C]. On an accelerator this would stall the stream, so no kernel relies on it."""
    if not candidates.is_cpu or not candidates.numel():
        return
    for batch, queries in query_tiles(candidates, candidates.shape[-1]):
        rows = candidates[batch, queries]
        lowest, highest = map(int, rows.aminmax())
        if lowest < -1 or highest >= length:
            raise ValueError(f"candidates holds {lowest if lowest < -1 else highest}, but k has {length} columns")
        earlier, later = rows[:, :-1], rows[:, 1:]
        if (((later <= earlier) | (earlier < 0)) & (later >= 0)).any():
            raise ValueError("each row of candidates must ascend without repeats, and then be -1 to its end")


def check_scores(scores: Tensor, starts: Tensor | None, ends: Tensor | None) -> None:
    _check_kind("scores", scores, _FLOATS, scores)
    if scores.dim() not in (2, 3):
        raise ValueError(f"scores must be [B,T,S] or [T,S], not {list(scores.shape)}")
    _check_per_query("starts", starts, scores.shape[:-1], scores)
    _check_per_query("ends", ends, scores.shape[:-1], scores)


def check_selection(keys: int, top_k: int, offset: int) -> None:
    if top_k < 1:
        raise ValueError(f"top_k must be at least 1, not {top_k}")
    if offset < 0 or offset + keys - 1 > INT32_MAX or keys > INT32_MAX:
        raise ValueError(f"offset must be at least 0 and keep every index within int32, not {offset} with {keys} keys")


def check_attention(given: Attention, v_dim: int | None) -> int:
    """Takes the inputs in the caller's shapes. Returns the width of the values."""
    q, keys, indices, scale, sink, v = given
    _, groups = _check_query_and_keys(q, "kv", keys)
    shape = q.shape
    rows, lists = shape[:-2], indices.shape[:-1]
    _check_kind("indices", indices, _INTEGERS, q)
    if lists != rows and lists != (*rows, groups):
        wanted = f"{_shown(*rows, 'K')} or {_shown(*rows, groups, 'K')}"
        raise ValueError(f"indices must have shape {wanted} to match q and kv, not {list(indices.shape)}")
    _check_scale(scale)
    width = shape[-1] if v is None else _check_values(v, keys, q)
    if v_dim is not None and not 1 <= v_dim <= width:
        raise ValueError(f"v_dim must be from 1 to {width}, the width of {'kv' if v is None else 'v'}, not {v_dim}")
    if sink is not None:
        _check_kind("sink", sink, _FLOATS, q)
        if sink.shape != (shape[-2],):
            raise ValueError(f"sink must have shape [{shape[-2]}], one for each head of q, not {list(sink.shape)}")
    return width if v_dim is None else v_dim


def check_write(pages: Tensor, slots: Tensor, values: Tensor, format: str | None) -> None:
    _check_kind("values", values, _FLOATS, pages)
    _check_kind("slots", slots, _INTEGERS, pages)
    head_dim = _check_pages("pages", Keys(pages, format=format), values)
    wanted = (*slots.shape, *pages.shape[2:-1], head_dim)
    if values.shape != wanted:
        raise ValueError(f"values must have shape {list(wanted)} to match slots and pages, not {list(values.shape)}")
    arguments.writable("pages", pages)


def check_hadamard(x: Tensor) -> None:
    _check_kind("x", x, _FLOATS, x)
    if not x.dim() or int(x.shape[-1]).bit_count() != 1:
        raise ValueError(f"x must have a power of two as its last size, not {list(x.shape)}")


def check_quantized(weight: QuantizedWeight) -> None:
    codes, number, columns, scales, block, scale_number, _ = weight
    if number not in _CODE_BITS:
        raise ValueError(f"number must be one of {', '.join(map(repr, _CODE_BITS))}, not {number!r}")
    if scale_number not in (None, "e4m3", "ue8m0"):
        raise ValueError(f'scale_number must be "e4m3", "ue8m0" or None, not {scale_number!r}')
    _check_kind("codes", codes, (torch.uint8,), codes)
    is_float = scale_number is None and scales.is_floating_point()
    _check_kind("scales", scales, (scales.dtype,) if is_float else (torch.uint8,) if scale_number else _FLOATS, codes)
    if not 0 <= columns <= INT32_MAX or len(block) != 2 or not 1 <= min(block) <= max(block) <= INT32_MAX:
        raise ValueError(f"columns must be a size and block two positive sizes, not {columns} and {list(block)}")
    shape, row_bytes = codes.shape, (columns * _CODE_BITS[number] + 7) // 8
    if len(shape) != 2 or shape[1] < row_bytes or (shape[1] > 1 and codes.stride(1) != 1):
        raise ValueError(
            f"codes must have contiguous rows of {row_bytes} bytes or more, but its shape is {list(shape)}"
        )
    wanted = (shape[0] + block[0] - 1) // block[0], (columns + block[1] - 1) // block[1]
    if scales.shape != wanted:
        raise ValueError(f"scales must have shape {list(wanted)}, one for each block, not {list(scales.shape)}")


def check_linear(x: Tensor, weight_shape: tuple[int, int], bias: Tensor | None, like: Tensor) -> None:
    outputs, inputs = weight_shape
    _check_kind("x", x, (*_FLOATS, torch.float64), like)
    if not x.dim() or x.shape[-1] != inputs:
        raise ValueError(f"x must have shape [..., {inputs}] to match the weight, not {list(x.shape)}")
    if bias is not None:
        _check_kind("bias", bias, (x.dtype,), like)
        if bias.shape != (outputs,):
            raise ValueError(f"bias must have shape [{outputs}] to match the weight, not {list(bias.shape)}")


def new_output(name: str, like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if math.prod(shape) > INT32_MAX:
        arguments.addressable(name, shape)
    return like.new_empty(*shape, dtype=dtype)  # a tuple takes twice as long to parse


def _check_query_and_keys(q: Tensor, name: str, keys: Keys) -> tuple[int, int]:
    """Returns S and G."""
    _check_kind("q", q, _INDEX_QUERIES if name == "k" else _FLOATS, q)
    shape = q.shape
    if len(shape) not in (3, 4) or shape[-1] == 0 or shape[-2] == 0:
        raise ValueError(f"q must be [B,T,H,D] or [T,H,D] with H and D at least 1, not {list(shape)}")
    if keys.table is None:
        length, groups = _check_plain(q, name, keys)
    else:
        length, groups = _check_paged(q, name, keys, keys.table), keys.groups
    if groups == 0 or shape[-2] % groups:
        raise ValueError(f"{name} has {groups} groups, which must divide the {shape[-2]} heads of q")
    return length, groups


def _check_plain(q: Tensor, name: str, keys: Keys) -> tuple[int, int]:
    if keys.requests is not None or keys.format is not None:
        raise ValueError("requests and format need a block_table")
    _check_kind(name, keys.pages, _FLOATS, q)
    shape, found = q.shape, keys.pages.shape
    batch, head_dim = shape[:-3], shape[-1]
    is_grouped = len(found) == len(shape)
    if not (is_grouped or len(found) == len(shape) - 1) or found[: len(batch)] != batch or found[-1] != head_dim:
        wanted = f"{_shown(*batch, 'S', head_dim)} or {_shown(*batch, 'S', 'G', head_dim)}"
        raise ValueError(f"{name} must have shape {wanted} to match q, not {list(found)}")
    return found[len(batch)], found[-2] if is_grouped else 1


def _check_paged(q: Tensor, name: str, keys: Keys, table: Tensor) -> int:
    """Returns S."""
    if (head_dim := _check_pages(f"{name}.pages", keys, q)) != q.shape[-1]:
        raise ValueError(f"{name}.pages holds rows of {head_dim} elements, but the heads of q have {q.shape[-1]}")
    if keys.format is not None and FORMATS[keys.format].for_indexer != (name == "k"):
        raise ValueError(f"format {keys.format!r} is not for {'the indexer' if name == 'k' else 'attention'}")
    _check_kind("block_table", table, _INTEGERS, q)
    batch = q.shape[0] if q.dim() == 4 else 1
    if table.dim() != 2 or (keys.requests is None and table.shape[0] != batch):
        wanted = batch if keys.requests is None else "requests"
        raise ValueError(f"block_table must have shape [{wanted}, pages], not {list(table.shape)}")
    if (length := keys.length) > INT32_MAX:
        raise ValueError(f"block_table spans {length} positions, which must fit in int32")
    if keys.requests is not None:
        _check_per_query("requests", keys.requests, q.shape[:-2], q)
    return length


def _check_pages(name: str, keys: Keys, like: Tensor) -> int:
    """Returns D."""
    pages, format = keys.pages, keys.format
    if format is not None and format not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(map(repr, FORMATS))} or None, not {format!r}")
    _check_kind(name, pages, _FLOATS if format is None else (torch.uint8,), like)
    if pages.dim() not in (3, 4) or pages.shape[1] == 0:
        raise ValueError(f"{name} must be [N,P,row] or [N,P,G,D] with P at least 1, not {list(pages.shape)}")
    head_dim = keys.head_dim
    if format is not None:
        if pages.dim() == 4:
            raise ValueError(f"format {format!r} cannot hold groups of keys, but {name} is {list(pages.shape)}")
        if not head_dim:
            raise ValueError(f"{name} has {pages.shape[2]} bytes a token; {format!r} has {FORMATS[format].token_bytes}")
        if pages.stride()[1:] != (pages.shape[2], 1) and not pages[:1].is_contiguous():  # slicing is slow
            raise ValueError(f"{name} must have each page contiguous, since {format!r} is a layout of bytes")
    return head_dim


def _check_values(v: Tensor, keys: Keys, like: Tensor) -> int:
    """Returns their width."""
    if keys.format is not None:
        raise ValueError(f"v cannot go with format {keys.format!r}, whose rows hold their own values")
    _check_kind("v", v, _FLOATS, like)
    shape, rows = v.shape, keys.pages.shape[:-1]
    if shape[:-1] != rows or shape[-1] == 0:
        raise ValueError(f"v must have shape {_shown(*rows, 'Dv')} to match kv, not {list(shape)}")
    return shape[-1]


def _check_scale(scale: float) -> None:
    if not abs(scale) <= _FLOAT32_MAX:
        raise ValueError(f"scale must be finite in fp32, not {scale}")


def _check_per_query(name: str, tensor: Tensor | None, rows: torch.Size, like: Tensor) -> None:
    if tensor is not None:
        _check_kind(name, tensor, _INTEGERS, like)
        if tensor.shape != (rows[-1:] if tensor.dim() == 1 else rows):
            wanted = f"[{rows[-1]}]" + (f" or {list(rows)}" if len(rows) > 1 else "")
            raise ValueError(f"{name} must have shape {wanted}, one for each query, not {list(tensor.shape)}")


def _check_kind(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], like: Tensor) -> None:
    if tensor.dtype not in dtypes:
        wanted = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise TypeError(f"{name} must have dtype {wanted}, not {tensor.dtype}")
    if not (tensor.is_cpu and like.is_cpu) and tensor.device != like.device:
        raise ValueError(f"{name} is on device {tensor.device}, but the other inputs are on {like.device}")
    if tensor.numel() > INT32_MAX:
        arguments.addressable(name, tensor.shape)


def _shown(*sizes: int | str) -> str:
    return f"[{', '.join(map(str, sizes))}]"
