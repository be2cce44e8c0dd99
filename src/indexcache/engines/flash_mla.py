"""FlashMLA's sparse attention functions, on any device. As there, a query with no valid index has an lse of +inf."""

import math
from typing import Any

import torch
from torch import Tensor

from indexcache import ops
from indexcache.ops import arguments, attention

__all__ = ["flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"]

_FORMATS = {656: "fp8_ds_mla", 584: "fp8_v4", 528: "fp8_v41", 288: "nvfp4_v41"}
_COLD = 2.0**40  # at this factor on the logits, their log-sum-exp is their maximum to the last bit


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """From `q` [T,H,D], `kv` [S,1,D] and `indices` [T,1,K]: `out` [T,H,d_v], `max_logits` and `lse` [T,H]."""
    rows, chosen = _one_head("kv", kv, 3), _first(_one_head("indices", indices, 3), topk_length)
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in (q, kv, attn_sink)):
        out, lse = ops.sparse_attention(q, rows, chosen, scale=sm_scale, v_dim=d_v, sink=attn_sink)
        max_logits = ops.sparse_attention(q, rows, chosen, scale=sm_scale * _COLD, v_dim=1)[1] / _COLD
    else:
        out, lse, max_logits = attention.with_max_logits(q, rows, chosen, scale=sm_scale, v_dim=d_v, sink=attn_sink)
    return out, max_logits, lse.where(lse != -math.inf, math.inf)


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: Any = None,
    num_splits: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """From `q` [B,T,H,D], `k_cache` [pages,P,1,*] and its slots `indices` [B,T,K]: `out`, and `lse` [B,H,T].

    A second cache joins the same softmax. The sparse form does not read the table, the lengths or the schedule.
    """
    if indices is None or causal:
        raise ValueError("only the sparse form is provided: pass indices, and leave causal False")
    if (extra_k_cache is None) != (extra_indices_in_kvcache is None):
        raise ValueError("extra_k_cache and extra_indices_in_kvcache must be given together")
    arguments.tensors(q=q)
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale

    def attend(name: str, cache: Tensor, slots: Any, length: Tensor | None, sink: Tensor | None) -> Any:
        pages = _one_head(name, cache, 4)
        if is_fp8_kvcache and (pages.element_size() != 1 or pages.shape[2] not in _FORMATS):
            raise ValueError(f"{name} must have 656, 584, 528 or 288 bytes a token, since is_fp8_kvcache is set")
        pages, format = (pages.view(torch.uint8), _FORMATS[pages.shape[2]]) if is_fp8_kvcache else (pages, None)
        in_order = torch.arange(len(pages), dtype=torch.int32, device=pages.device).expand(len(q), -1)
        rows = ops.PagedCache(pages, in_order, format)
        return ops.sparse_attention(q, rows, _first(slots, length), scale=scale, v_dim=head_dim_v, sink=sink)

    out, lse = attend("k_cache", k_cache, indices, topk_length, attn_sink if extra_k_cache is None else None)
    if extra_k_cache is not None:
        extra, extra_lse = attend("extra_k_cache", extra_k_cache, extra_indices_in_kvcache, extra_topk_length, None)
        both = lse.logaddexp(extra_lse)
        total = (both if attn_sink is None else both.logaddexp(attn_sink.float())).where(both != -math.inf, 0)
        out = out * (lse - total).exp()[..., None] + extra * (extra_lse - total).exp()[..., None]
        out, lse = out.to(q.dtype), both
    return out, lse.where(lse != -math.inf, math.inf).transpose(1, 2)


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[None, None]:
    """Our kernels need no schedule."""
    return None, None


def _one_head(name: str, tensor: Tensor, axes: int) -> Tensor:
    arguments.tensors(**{name: tensor})
    if tensor.dim() != axes or tensor.shape[-2] != 1:
        raise ValueError(f"{name} must have {axes} axes and one key-value head, not shape {list(tensor.shape)}")
    return tensor.squeeze(-2)


def _first(indices: Tensor, lengths: Tensor | None) -> Tensor:
    """Only the first `lengths` indices, which has one entry for each index of the first axis."""
    arguments.tensors(indices=indices)
    if lengths is None:
        return indices
    if lengths.shape != indices.shape[:1]:
        raise ValueError(f"topk_length must have shape [{len(indices)}], not {list(lengths.shape)}")
    places = torch.arange(indices.shape[-1], device=indices.device)
    return indices.where(places < lengths.reshape(-1, *[1] * (indices.dim() - 1)), -1)
