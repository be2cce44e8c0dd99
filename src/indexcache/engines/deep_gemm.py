"""DeepGEMM's indexer functions, on any device. Unseen keys always score -inf, where DeepGEMM may leave garbage."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from indexcache import ops
from indexcache.cache.numbers import E4M3
from indexcache.ops import arguments

__all__ = ["fp8_mqa_logits", "fp8_paged_mqa_logits", "get_paged_mqa_logits_metadata"]


def fp8_mqa_logits(
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> Tensor:
    """fp32 scores [M,N] of e4m3 `q` [M,H,D], whose scale is in `weights`, and `kv`: e4m3 keys [N,D] and scales [N].

    With `max_seqlen_k`, the result has that many columns, and each row begins at its own start.
    """
    if not isinstance(kv, tuple | list) or len(kv) != 2:
        raise TypeError("kv must be a pair: the keys and their scales")
    (keys, scales), width = kv, arguments.integer("max_seqlen_k", max_seqlen_k, least=0)
    codes, wide = _codes("kv[0]", keys, 2), _widened(q, 3)
    arguments.tensors(**{"kv[1]": scales})
    if scales.numel() != len(keys) or scales.dtype != torch.float32:
        raise ValueError(f"kv[1] must hold {len(keys)} fp32 scales, one for each key")
    if not len(keys):
        return q.new_full((len(q), width), -math.inf, dtype=torch.float32)
    page = torch.cat([codes.flatten(), scales.contiguous().flatten().view(torch.uint8)]).view(1, len(keys), -1)
    cache = ops.PagedCache(page, page.new_zeros((1, 1), dtype=torch.int32), "fp8")
    scores = ops.index_scores(wide, cache, weights, starts=cu_seq_len_k_start, ends=cu_seq_len_k_end)
    if not width:
        return scores
    columns = cu_seq_len_k_start[:, None] + torch.arange(width, device=q.device)
    return scores.gather(1, columns.clamp(0, len(keys) - 1)).where(columns < len(keys), -math.inf)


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
    """fp32 scores [B*n, max_context_len] of e4m3 `q` [B,n,H,D] over uint8 `kv_cache` [pages,P,1,D+4].

    `context_lens` is [B,n], or [B] for the last of each request's n tokens. `schedule_meta` and `indices` only
    schedule DeepGEMM's kernel, and are not read.
    """
    wide, width = _widened(q, 4), arguments.integer("max_context_len", max_context_len, least=0)
    arguments.tensors(kv_cache=kv_cache, weights=weights, context_lens=context_lens, block_table=block_table)
    if kv_cache.dim() != 4 or kv_cache.shape[2] != 1 or not kv_cache.shape[1]:
        raise ValueError(f"kv_cache must be [pages, tokens in a page, 1, D + 4], not {list(kv_cache.shape)}")
    if weights.shape != (q.shape[0] * q.shape[1], q.shape[2]):
        raise ValueError(f"weights must be [B*n,H] to match q, not {list(weights.shape)}")
    if context_lens.dim() == 1:
        context_lens = context_lens[:, None] + torch.arange(1 - q.shape[1], 1, device=context_lens.device)
    cache = ops.PagedCache(kv_cache[:, :, 0], block_table[..., : -(-width // kv_cache.shape[1])], "fp8")
    scores = ops.index_scores(wide, cache, weights.unflatten(0, q.shape[:2]), ends=context_lens).flatten(0, 1)
    return (
        scores[:, :width]
        if width <= scores.shape[1]
        else functional.pad(scores, (0, width - scores.shape[1]), value=-math.inf)
    )


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """A tensor of the shape that callers keep. Our kernels need no schedule."""
    return context_lens.new_zeros((num_sms + 1, 2))


def _widened(q: Tensor, axes: int) -> Tensor:
    return E4M3.decode(_codes("q", q, axes)).bfloat16()  # exact


def _codes(name: str, tensor: Tensor, axes: int) -> Tensor:
    arguments.tensors(**{name: tensor})
    if tensor.dtype not in (torch.float8_e4m3fn, torch.uint8):
        raise TypeError(f"{name} must have dtype float8_e4m3fn, or be its bytes, not {tensor.dtype}")
    if tensor.dim() != axes:
        raise ValueError(f"{name} must have {axes} axes, not shape {list(tensor.shape)}")
    return tensor.view(torch.uint8)
