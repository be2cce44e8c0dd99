"""A mixture's experts, which transformers keeps as two stacks of matrices, through our linear layers."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from indexcache.ops import linear as op

# What transformers' `use_experts_implementation` says of experts that are `down_proj(gate(gate_up_proj(x)))`.
_PLAIN = {"has_gate": True, "has_bias": False, "is_transposed": False}


def are_stock(module: nn.Module) -> bool:
    if not type(module).__module__.startswith("transformers.models.") or not _is_plain(module):
        return False
    weights = vars(module)["_parameters"]
    return set(weights) == {"gate_up_proj", "down_proj"} and weights["down_proj"].shape[1:].numel() >= op.MIN_WEIGHTS


def forward(
    module: Any, backend: str | None, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """[T,width], from `hidden_states` [T,width] and each token's experts and their weights [T,k]."""
    if not _is_plain(module) or not op.is_served(hidden_states, module.gate_up_proj, backend):
        return type(module).forward(module, hidden_states, top_k_index, top_k_weights)
    gate_up, down, per_token = module.gate_up_proj, module.down_proj, top_k_index.shape[1]

    def apply(expert: int, x: Tensor) -> Tensor:
        gated = module._apply_gate(op.linear(x, gate_up[expert], backend=backend))
        return op.linear(gated, down[expert], backend=backend)

    chosen = top_k_index.flatten().tolist()
    if len(hidden_states) == 1 and max(chosen) < len(down):  # needs no gathering
        outputs = torch.cat([apply(expert, hidden_states) for expert in chosen])
        return (top_k_weights.float() @ outputs.float()).to(hidden_states.dtype)

    choices_of = defaultdict(list)
    for choice, expert in enumerate(chosen):
        choices_of[expert].append(choice)
    choices_of.pop(len(down), None)  # stands for no expert
    total, weights = torch.zeros_like(hidden_states, dtype=torch.float32), top_k_weights.float().reshape(-1, 1)
    for expert, listed in sorted(choices_of.items()):
        choices = top_k_index.new_tensor(listed)
        tokens = choices // per_token
        total.index_add_(0, tokens, apply(expert, hidden_states[tokens]) * weights[choices])
    return total.to(hidden_states.dtype)


def _is_plain(module: nn.Module) -> bool:
    settings = vars(module)
    if settings.get("has_post_expert_norm") or settings.get("_is_expert_parallel"):
        return False
    return all(settings.get(name) is value for name, value in _PLAIN.items())
