"""The ops written densely in float64, apart from every back end, with the error that rounding allows."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

_EPSILON = torch.finfo(torch.float32).eps


def scores(
    q: Tensor, k: Tensor, weights: Tensor, bias: Tensor | None = None, **bounds: Tensor
) -> tuple[Tensor, Tensor]:
    """Scores [B,T,S] of finite inputs, and their margins."""
    q, k, weights = q.double(), k.double(), weights.double()
    shift = q.new_zeros(()) if bias is None else bias.double()[..., None]
    exact = torch.einsum("bths,bth->bts", (_dots(q, k) + shift).relu(), weights)
    terms = _dots(q.abs(), k.abs()) + shift.abs()
    magnitude = torch.einsum("bths,bth->bts", terms, weights.abs()).detach()
    return exact.where(visible(exact, **bounds), -math.inf), magnitude * _summing(q.shape[-1] + q.shape[-2])


def pooled_scores(q: Tensor, k: Tensor, scale: float, seen: Tensor) -> tuple[Tensor, Tensor]:
    """Scores [B,T,S] of finite inputs over the keys that are `seen` [B,T,S], and their margins."""
    q, k, hidden = q.double(), k.double(), ~seen[:, :, None]
    shares = (_dots(q, k) * scale).masked_fill(hidden, -math.inf).softmax(-1)
    magnitude = (_dots(q.abs(), k.abs()) * abs(scale)).masked_fill(hidden, 0).amax(-1, keepdim=True)
    # A logit's error enters both a share and the sum that divides it.
    relative = 2 * magnitude * _summing(q.shape[-1]) + _summing(k.shape[1]) + _summing(q.shape[2])
    return shares.sum(2).where(seen, -math.inf), (shares * relative).sum(2)


def int8_scores(q: Tensor, k: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    """The definition in docs/reference/caches.md, in NumPy and with 64-bit integers."""
    heads, head_dim = q.shape[-2:]
    k = k if k.dim() == 4 else k[:, :, None]
    limit, w = head_dim * 127 * 128, weights.float().numpy()
    shift = next(bits for bits in range(32) if limit >> bits < 2**15)
    with np.errstate(all="ignore"):
        (q_codes, q_scales), (k_codes, k_scales) = (_quantise(x.float().numpy(), 127, 2.0**-30) for x in (q, k))
        w_codes, w_scale = _quantise(w * q_scales, min(32767, 65535 // heads), 2.0**-60)
        b = np.zeros_like(w) if bias is None else bias.float().numpy()
        b_steps = np.clip(b / q_scales, -np.float32(2.0**100), np.float32(2.0**100))
        parts = []
        for group, mine in enumerate(np.split(np.arange(heads), k.shape[2])):
            scales = k_scales[:, None, :, group]
            per_step = np.float32(1) / np.maximum(scales, np.float32(2.0**-37))
            b_codes = np.rint(np.nan_to_num(b_steps[:, :, mine, None] * per_step[:, None]).clip(-limit, limit))
            dots = np.einsum("bthd,bsd->bths", q_codes[:, :, mine], k_codes[:, :, group])
            active = ((dots + b_codes).clip(0) - b_codes.clip(0)).astype(np.int64)
            total = np.einsum("bths,bth->bts", active >> shift, w_codes[:, :, mine])
            parts.append(total.astype(np.float32) * (w_scale * np.float32(2**shift))[..., None] * scales)
        if bias is not None:
            codes, scale = _quantise(w * (b.clip(0) + (b - b)), 32767, 2.0**-60)
            parts.append((codes.sum(-1).astype(np.float32) * scale)[..., None])
        result = torch.from_numpy(sum(parts[1:], start=parts[0]))
    return result.where(result.isfinite(), -math.inf)


def topk(scores: Tensor, top_k: int, order: str = "position", offset: int = 0, **bounds: Tensor) -> Tensor:
    eligible = scores.isfinite() & visible(scores, **bounds)
    result = torch.full((*scores.shape[:-1], top_k), -1, dtype=torch.int32)
    for row, allowed, out in zip(scores.flatten(0, -2), eligible.flatten(0, -2), result.view(-1, top_k), strict=True):
        columns = allowed.nonzero()[:, 0]
        best = columns[(0.0 - row[columns].double()).argsort(stable=True)[:top_k]]
        out[: len(best)] = (best if order == "score" else best.sort().values) + offset
    return result


def attention(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    scale: float,
    v_dim: int | None = None,
    sink: Tensor | None = None,
    v: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`out` and `lse` of finite inputs, and then their margins."""
    rounding = torch.finfo(q.dtype).eps  # of the softmax before it meets the values, and of the output
    q, k, values = q.double(), kv.double(), (kv if v is None else v).double()[..., :v_dim]
    times = times_listed(indices, kv.shape[1], q.shape[2])
    terms = (_dots(q, k) * scale).exp() * times
    total = terms.sum(-1)
    nonzero = total.where(total > 0, 1)
    weights = terms / (nonzero if sink is None else nonzero + sink.double().exp())[..., None]
    out, spread = (_dots(weights, x.transpose(1, -1)) for x in (values, values.abs()))
    logits = _dots(q.abs(), k.abs()).amax(-1).detach() * abs(scale)
    lse_margin = logits * _summing(q.shape[-1]) + _summing(indices.shape[-1]) + 8 * _EPSILON
    out_margin = spread.detach() * (2 * lse_margin[..., None] + rounding) + rounding * 2.0**-14
    return out, nonzero.log().where(total > 0, -math.inf), out_margin, lse_margin


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """The outputs of `weight` [out,in] or [H,out,in], and their margins."""
    terms = x.double()[..., None, :] * weight.double()
    shift = terms.new_zeros(()) if bias is None else bias.double()
    exact, magnitude = terms.sum(-1) + shift, terms.abs().sum(-1) + shift.abs()
    return exact, magnitude * _summing(x.shape[-1]) + exact.abs() * torch.finfo(x.dtype).eps / 2


def visible(like: Tensor, starts: Tensor | None = None, ends: Tensor | None = None) -> Tensor:
    columns = torch.arange(like.shape[-1]).expand(like.shape)
    after = columns >= (0 if starts is None else starts[..., None])
    return after if ends is None else after & (columns < ends[..., None])


def times_listed(indices: Tensor, keys: int, heads: int) -> Tensor:
    """How often `indices` [B,T,K] or [B,T,G,K] names each key, in a shape that broadcasts to [B,T,H,S]."""
    times = (indices[..., None] == torch.arange(keys)).sum(-2)
    return times[:, :, None] if times.dim() == 3 else times.repeat_interleave(heads // times.shape[2], 2)


def _dots(q: Tensor, k: Tensor) -> Tensor:
    """[B,T,H,S] from `q` [B,T,H,D] and `k` [B,S,D] or [B,S,G,D]."""
    k = k if k.dim() == 4 else k[:, :, None]
    return torch.einsum("btghd,bsgd->btghs", q.unflatten(2, (k.shape[2], -1)), k).flatten(2, 3)


def _quantise(values: Any, levels: int, min_amax: float) -> tuple[Any, Any]:
    amax = np.maximum(np.abs(values).max(-1, keepdims=True), np.float32(min_amax))
    codes = np.nan_to_num(np.rint(values * (np.float32(levels) / amax))).astype(np.int64)
    return codes, np.where(np.isfinite(amax), amax / np.float32(levels), np.float32("nan"))[..., 0]


def _summing(terms: int) -> float:
    """The error of an fp32 sum, relative to the sum of its terms' magnitudes."""
    return _EPSILON * (2 + math.sqrt(terms))
