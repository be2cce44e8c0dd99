"""A backward pass through streamed experts that holds only a few of them at a time.

Autograd would keep every expert that a layer has read, which is most of a big model's layer.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from indexcache.checkpoint.budget import EXPERTS_AHEAD
from indexcache.checkpoint.stand_ins import Routed, StoredExperts
from indexcache.hf.partial import with_stand_ins


def with_experts_in_turn(layer: nn.Module) -> Any:
    streamed = [module for module in layer.modules() if isinstance(module, StoredExperts) and module.is_streamed]
    return with_stand_ins(layer, {experts: functools.partial(_forward, experts) for experts in streamed})


def _forward(experts: StoredExperts, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    return _ReadAgain.apply(experts, hidden_states, top_k_index, top_k_weights)


class _ReadAgain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, experts: StoredExperts, *routed: Tensor) -> Tensor:
        ctx.experts = experts
        ctx.save_for_backward(*routed)
        return experts.run([Routed(*routed)])[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, chosen, shares = ctx.saved_tensors
        grad_hidden, grad_shares = (torch.zeros_like(x, dtype=torch.float32) for x in (hidden, shares))
        for group in chosen[chosen < ctx.experts.num_experts].unique().split(EXPERTS_AHEAD + 1):
            is_own = torch.isin(chosen, group)
            tokens = is_own.any(1).nonzero()[:, 0]
            own_hidden, own_shares = hidden[tokens].requires_grad_(), shares[tokens].requires_grad_()
            only_own = chosen.where(is_own, ctx.experts.num_experts)[tokens]  # that number stands for no expert
            with torch.enable_grad():
                out = ctx.experts.run([Routed(own_hidden, only_own, own_shares)])[0]
            by_hidden, by_shares = torch.autograd.grad(out, (own_hidden, own_shares), grad[tokens])
            grad_hidden[tokens] += by_hidden
            grad_shares[tokens] += by_shares
        return None, grad_hidden.to(hidden.dtype), None, grad_shares.to(shares.dtype)
