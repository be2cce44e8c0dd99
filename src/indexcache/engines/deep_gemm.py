"""DeepGEMM's indexer functions, on any device. Unseen keys always score -inf, where DeepGEMM may leave garbage."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from indexcache import ops
from indexcache.cache.formats import FORMATS
from indexcache.cache.numbers import E4M3
from indexcache.ops import arguments

__all__ = [
    "fp8_fp4_mqa_logits",
    "fp8_fp4_paged_mqa_logits",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_num_sms",
    "get_paged_mqa_logits_metadata",
]

_PAGE = 64  # tokens
_SCALE_BYTES = 4  # of a key or a head: one fp32, or an int32 of up to four UE8M0 scales
_FP8_TYPES, _FP4_TYPES = (torch.float8_e4m3fn, torch.uint8), (torch.int8, torch.uint8)


def fp8_fp4_mqa_logits(
    q: tuple[Tensor, Tensor | None],
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Scores [M,N]. With `max_seqlen_k`, the result has that many columns, and each row begins at its own start.

    In FP8, `q` is e4m3 [M,H,D] and None, with its scale in `weights`, and `kv` is e4m3 [N,D] and fp32 scales [N].
    In FP4, `q` is int8 pairs [M,H,D/2] and int32 scales [M,H], and `kv` is [N,D/2] and [N] of the same kinds.
    """
    (keys, scales), width = _pair("kv", kv), arguments.integer("max_seqlen_k", max_seqlen_k, least=0)
    queries, format = _queries(q, axes=3)
    _check_dtype(logits_dtype)
    codes = _bytes("kv[0]", keys, _FP8_TYPES if format == "fp8" else _FP4_TYPES, axes=2)
    scales = _scale_bytes("kv[1]", scales, codes, torch.float32 if format == "fp8" else torch.int32)
    count = len(codes)
    if not count:
        return codes.new_full((len(queries), width), -math.inf, dtype=logits_dtype)

    # In pages of a fixed size, every number of keys has the same alignment, and so the same kernel.
    codes, scales = (functional.pad(x, (0, 0, 0, -count % _PAGE)).unflatten(0, (-1, _PAGE)) for x in (codes, scales))
    pages = _as_pages(codes, scales, format)
    cache = ops.PagedCache(pages, torch.arange(len(pages), dtype=torch.int32, device=pages.device)[None], format)
    scores = ops.index_scores(queries, cache, weights, starts=cu_seq_len_k_start, ends=cu_seq_len_k_end)[:, :count]
    if width:
        columns = cu_seq_len_k_start[:, None] + torch.arange(width, device=scores.device)
        scores = scores.gather(1, columns.clamp(0, count - 1)).where(columns < count, -math.inf)
    return scores.to(logits_dtype)


def fp8_fp4_paged_mqa_logits(
    q: tuple[Tensor, Tensor | None],
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Any,
    max_context_len: int,
    clean_logits: bool = False,
    logits_dtype: torch.dtype = torch.float32,
    indices: Tensor | None = None,
) -> Tensor:
    """Scores [B*n, max_context_len] of `q`, as above but [B,n,H,*], over uint8 `kv_cache` [pages,P,1,bytes].

    A token has D + 4 bytes in FP8, and D/2 + 4 in FP4. `context_lens` is [B,n], or [B] for the last of each request's
    n tokens. `schedule_meta` and `indices` only schedule DeepGEMM's kernel, and are not read.
    """
    (queries, format), width = _queries(q, axes=4), arguments.integer("max_context_len", max_context_len, least=0)
    _check_dtype(logits_dtype)
    arguments.tensors(kv_cache=kv_cache, weights=weights, context_lens=context_lens, block_table=block_table)
    (batch, length, heads, _), code_bytes = queries.shape, q[0].shape[-1]
    if kv_cache.dim() != 4 or kv_cache.shape[2:] != (1, code_bytes + _SCALE_BYTES) or not kv_cache.shape[1]:
        wanted = f"[pages, tokens in a page, 1, {code_bytes + _SCALE_BYTES}]"
        raise ValueError(f"kv_cache must be {wanted} to match q, not {list(kv_cache.shape)}")
    if weights.shape != (batch * length, heads):
        raise ValueError(f"weights must be [B*n,H] to match q, not {list(weights.shape)}")
    if context_lens.dim() == 1:
        context_lens = context_lens[:, None] + torch.arange(1 - length, 1, device=context_lens.device)

    pages, tokens = kv_cache[:, :, 0], kv_cache.shape[1]
    if format == "mxfp4" and code_bytes < 16 * _SCALE_BYTES:  # its scales are padded, which ours are not
        codes, scales = pages.flatten(1).split([tokens * code_bytes, tokens * _SCALE_BYTES], 1)
        pages = _as_pages(codes.unflatten(1, (tokens, -1)), scales.unflatten(1, (tokens, -1)), format)
    cache = ops.PagedCache(pages, block_table[..., : -(-width // tokens)], format)
    scores = ops.index_scores(queries, cache, weights.unflatten(0, (batch, length)), ends=context_lens).flatten(0, 1)
    if width > scores.shape[1]:
        scores = functional.pad(scores, (0, width - scores.shape[1]), value=-math.inf)
    return scores[:, :width].to(logits_dtype)


def fp8_mqa_logits(
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> Tensor:
    """`fp8_fp4_mqa_logits` for e4m3 `q` [M,H,D], in fp32."""
    return fp8_fp4_mqa_logits((q, None), kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, clean_logits, max_seqlen_k)


def fp8_paged_mqa_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Any,
    max_context_len: int,
    clean_logits: bool = False,
    indices: Tensor | None = None,
) -> Tensor:
    """`fp8_fp4_paged_mqa_logits` for e4m3 `q` [B,n,H,D], in fp32."""
    inputs = (q, None), kv_cache, weights, context_lens, block_table
    return fp8_fp4_paged_mqa_logits(*inputs, schedule_meta, max_context_len, clean_logits, indices=indices)


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """A tensor of the shape that callers keep. Our kernels need no schedule."""
    return context_lens.new_zeros((num_sms + 1, 2))


def get_num_sms() -> int:
    """The current GPU's multiprocessors, or else torch's threads."""
    return (
        torch.cuda.get_device_properties().multi_processor_count
        if torch.cuda.is_available()
        else torch.get_num_threads()
    )


def _queries(q: Any, axes: int) -> tuple[Tensor, str]:
    """As the ops take them, with their exact values, and the format of the keys that go with them."""
    values, scales = _pair("q", q)
    if scales is None:
        codes = _bytes("q", values, _FP8_TYPES, axes)
        return E4M3.decode(codes).bfloat16() if codes.is_mps else codes.view(torch.float8_e4m3fn), "fp8"
    codes = _bytes("q[0]", values, _FP4_TYPES, axes)
    if codes.shape[-1] not in (16, 32, 48, 64):
        raise ValueError(f"FP4 heads must have 32, 64, 96 or 128 elements, but those of q have {2 * codes.shape[-1]}")
    scales = _scale_bytes("q[1]", scales, codes, torch.int32)
    return FORMATS["mxfp4"].decode(codes, scales[..., : codes.shape[-1] // 16]).bfloat16(), "mxfp4"


def _as_pages(codes: Tensor, scales: Tensor, format: str) -> Tensor:
    """From the bytes [pages,P,*] of each."""
    used = scales if format == "fp8" else scales[..., : codes.shape[-1] // 16]
    return torch.cat([codes.flatten(1), used.flatten(1)], 1).unflatten(1, (codes.shape[1], -1))


def _pair(name: str, value: Any) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{name} must be a pair: the values and their scales")
    return value[0], value[1]


def _bytes(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, torch.dtype], axes: int) -> Tensor:
    arguments.tensors(**{name: tensor})
    if tensor.dtype not in dtypes:
        wanted = str(dtypes[0]).removeprefix("torch.")
        raise TypeError(f"{name} must have dtype {wanted}, or be its bytes, not {tensor.dtype}")
    if tensor.dim() != axes:
        raise ValueError(f"{name} must have {axes} axes, not shape {list(tensor.shape)}")
    return tensor.view(torch.uint8)


def _scale_bytes(name: str, scales: Tensor, codes: Tensor, dtype: torch.dtype) -> Tensor:
    """[...,4], for `codes` [...,bytes]."""
    arguments.tensors(**{name: scales})
    rows = codes.shape[:-1]
    if scales.numel() != rows.numel() or scales.dtype != dtype:
        kind = "fp32" if dtype == torch.float32 else "int32"
        raise ValueError(f"{name} must hold {rows.numel()} {kind} scales, one for each row")
    return scales.reshape(*rows, 1).clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _check_dtype(logits_dtype: Any) -> None:
    if logits_dtype not in (torch.float32, torch.bfloat16):
        raise TypeError(f"logits_dtype must be torch.float32 or torch.bfloat16, not {logits_dtype!r}")
