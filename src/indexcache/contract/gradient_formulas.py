"""The gradients of formulas.py's float64 ops, by autograd, with the error that rounding allows.

A margin is a few roundings of the sum of the magnitudes of a gradient's terms.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from indexcache.contract import formulas

_EPSILON = torch.finfo(torch.float32).eps


class Expected(NamedTuple):
    exact: Tensor
    margin: Tensor


def scores(
    grad: Tensor, leaves: dict[str, Tensor], candidates: Tensor | None = None, **bounds: Tensor
) -> dict[str, Expected]:
    """Of `q`, `k`, `weights` and perhaps `bias`, whose dot products must be exact in fp32, so that ReLU is too."""
    wide = _widened(leaves)
    q, k, weights = wide["q"], wide["k"], wide["weights"]
    full = formulas.scores(**wide, **bounds)[0]
    if candidates is not None:
        spread = torch.zeros(full.shape, dtype=grad.dtype)
        grad = spread.scatter_add_(-1, candidates.clamp_min(0).long(), grad.where(candidates >= 0, 0))
    grad = grad.double().where(full.isfinite(), 0)
    exact = torch.autograd.grad(full, list(wide.values()), grad)

    with torch.no_grad():
        keys = _for_each_head(k, q)
        biased = torch.einsum("bthd,bshd->bths", q, keys) + wide.get("bias", 0 * weights)[..., None]
        passed = grad.abs()[:, :, None] * (biased > 0)
        terms = passed * weights.abs()[..., None]
        magnitudes = {
            "q": torch.einsum("bths,bshd->bthd", terms, keys.abs()),
            "k": _for_each_group(torch.einsum("bths,bthd->bshd", terms, q.abs()), k),
            "weights": (passed * biased).sum(-1),
            "bias": terms.sum(-1),
        }
        summing = _summing(k.shape[1] + q.shape[1] * q.shape[2])
        # A weight is rounded where it is multiplied in the inputs' own dtype.
        operand = torch.finfo(leaves["q"].dtype).eps if leaves["q"].dtype == leaves["k"].dtype else 0
        errors = {name: x * (summing + (operand if name in ("q", "k") else 0)) for name, x in magnitudes.items()}
    return _expected(leaves, exact, errors)


def attention(
    grad_out: Tensor, grad_lse: Tensor, leaves: dict[str, Tensor], indices: Tensor, scale: float, v_dim: int | None
) -> dict[str, Expected]:
    """Of `q`, `kv`, and perhaps `v` and `sink`."""
    wide = _widened(leaves)
    q, kv, v = wide["q"], wide["kv"], wide.get("v", wide["kv"])
    out, lse, _, lse_margin = formulas.attention(indices=indices, scale=scale, v_dim=v_dim, **wide)
    exact = torch.autograd.grad((out, lse), list(wide.values()), (grad_out.double(), grad_lse.double()))

    with torch.no_grad():
        keys, values = _for_each_head(kv, q), _for_each_head(v, q)[..., :v_dim]
        softmax = formulas.times_listed(indices, kv.shape[1], q.shape[2]) * _softmax_terms(q, keys, scale, lse)
        share = (lse - wide["sink"]).sigmoid().nan_to_num(0) if "sink" in wide else torch.ones_like(lse)
        # The saved output has been rounded to the dtype of q, and so may the weights that meet the operands.
        summing = _summing(grad_out.shape[-1] + indices.shape[-1] * (1 + q.shape[1] * q.shape[2] / keys.shape[1]))
        relative = 4 * lse_margin + summing + 2 * torch.finfo(leaves["q"].dtype).eps
        weights, upstream = softmax * share[..., None], grad_out.double().abs()
        grad_weights = torch.einsum("bthd,bshd->bths", upstream, values.abs())
        mean = (weights * grad_weights).sum(-1)
        grad_logits = weights * (grad_weights + mean[..., None]) + softmax * grad_lse.abs()[..., None]
        grad_logits *= abs(scale) * relative[..., None]
        as_value = _for_each_group(torch.einsum("bths,bthd->bshd", weights * relative[..., None], upstream), v)
        as_value = torch.nn.functional.pad(as_value, (0, v.shape[-1] - as_value.shape[-1]))
        as_key = _for_each_group(torch.einsum("bths,bthd->bshd", grad_logits, q.abs()), kv)
        errors = {
            "q": torch.einsum("bths,bshd->bthd", grad_logits, keys.abs()),
            "kv": as_key if "v" in wide else as_key + as_value,
            "v": as_value,
            "sink": (mean * relative).sum((0, 1)),
        }
    return _expected(leaves, exact, errors)


def attention_weights(q: Tensor, kv: Tensor, indices: Tensor, scale: float, sink: Tensor | None) -> Expected:
    """The teacher's weights, in the shape of `indices`."""
    _, lse, _, lse_margin = formulas.attention(q, kv, indices, scale)
    total = lse if sink is None else lse.logaddexp(sink.double())
    terms = _softmax_terms(q.double(), _for_each_head(kv.double(), q), scale, total)
    lists = indices if indices.dim() == 4 else indices[:, :, None]
    valid = (lists >= 0) & (lists < kv.shape[1])

    def listed(by_head: Tensor) -> Tensor:
        mean = by_head.unflatten(2, (lists.shape[2], -1)).mean(3)
        return mean.gather(-1, lists.where(valid, 0).long()).where(valid, 0).view(indices.shape)

    return Expected(listed(terms), listed(terms * (2 * lse_margin[..., None] + _summing(q.shape[2]))))


def _widened(leaves: dict[str, Tensor]) -> dict[str, Any]:
    return {name: x.detach().double().requires_grad_() for name, x in leaves.items()}


def _expected(leaves: dict[str, Tensor], exact: tuple[Tensor, ...], errors: dict[str, Tensor]) -> dict[str, Expected]:
    """Adds the rounding of each gradient to the dtype of its input."""
    expected = {}
    for (name, leaf), gradient in zip(leaves.items(), exact, strict=True):
        own = torch.finfo(leaf.dtype)
        expected[name] = Expected(gradient, errors[name] + (gradient.abs() + own.smallest_normal) * own.eps)
    return expected


def _softmax_terms(q: Tensor, keys: Tensor, scale: float, log_total: Tensor) -> Tensor:
    """[B,T,H,S], whether or not a key is listed."""
    logits = torch.einsum("bthd,bshd->bths", q, keys) * scale
    return (logits - log_total[..., None]).exp().where(log_total.isfinite()[..., None], 0)


def _for_each_head(rows: Tensor, q: Tensor) -> Tensor:
    """[B,S,H,D] from [B,S,D] or [B,S,G,D]."""
    if rows.dim() == 3:
        return rows[:, :, None].expand(-1, -1, q.shape[2], -1)
    return rows.repeat_interleave(q.shape[2] // rows.shape[2], 2)


def _for_each_group(by_head: Tensor, like: Tensor) -> Tensor:
    return by_head.sum(2) if like.dim() == 3 else by_head.unflatten(2, (like.shape[2], -1)).sum(3)


def _summing(terms: float) -> float:
    return _EPSILON * (4 + math.sqrt(terms))
