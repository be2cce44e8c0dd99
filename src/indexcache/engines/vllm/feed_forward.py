"""The MLP and the mixture of experts of vLLM's DeepSeek layer, on weights that stay as the checkpoint has them."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from vllm.distributed import tensor_model_parallel_all_reduce

from indexcache.engines.vllm.stored import Stored
from indexcache.engines.vllm.weight_loading import Weights
from indexcache.ops.linear import linear


class FeedForward(nn.Module):
    def __init__(self, weights: Weights, config: Any, prefix: str, *, is_mixture: bool) -> None:
        super().__init__()
        if config.hidden_act != "silu":
            raise ValueError(f"hidden_act must be silu, not {config.hidden_act}")
        self._partial = (
            _Mixture(weights, config, prefix)
            if is_mixture
            else _Mlp(weights, prefix, config.hidden_size, config.intermediate_size)
        )
        # Against overflow, vLLM's layer keeps an fp16 residual stream divided by this.
        is_fp16 = weights.context.dtype == torch.float16
        self._divisor = getattr(config, "routed_scaling_factor", 1.0) if is_fp16 else 1.0

    def forward(self, hidden_states: Tensor) -> Tensor:
        partial = self._partial(hidden_states)
        if self._divisor != 1:
            partial = partial / self._divisor
        return tensor_model_parallel_all_reduce(partial.to(hidden_states.dtype))


class _Mlp:
    """A rank's share of the output."""

    def __init__(self, weights: Weights, prefix: str, hidden_size: int, inner_size: int) -> None:
        self._gate = weights.linear(f"{prefix}.gate_proj", (inner_size, hidden_size), axis=0)
        self._up = weights.linear(f"{prefix}.up_proj", (inner_size, hidden_size), axis=0)
        self._down = weights.linear(f"{prefix}.down_proj", (hidden_size, inner_size), axis=1)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(functional.silu(self._gate(x), inplace=True).mul_(self._up(x)))


class _Mixture:
    """Each rank has a part of every expert, and gives its share of the output in fp32."""

    def __init__(self, weights: Weights, config: Any, prefix: str) -> None:
        count, hidden_size, inner_size = config.n_routed_experts, config.hidden_size, config.moe_intermediate_size
        shapes = {"weight": (count, hidden_size), "e_score_correction_bias": (count,)}
        self._router = weights.add(Stored(f"{prefix}.gate", weights.context, **shapes))
        self._experts = [_Mlp(weights, f"{prefix}.experts.{n}", hidden_size, inner_size) for n in range(count)]
        shared_size = inner_size * (config.n_shared_experts or 0)
        self._shared = _Mlp(weights, f"{prefix}.shared_experts", hidden_size, shared_size) if shared_size else None
        self._per_token, self._normalises = config.num_experts_per_tok, config.norm_topk_prob
        self._groups, self._kept_groups = getattr(config, "n_group", 1), getattr(config, "topk_group", 1)
        self._scale = getattr(config, "routed_scaling_factor", 1.0)

    def __call__(self, x: Tensor) -> Tensor:
        chosen, shares = self._route(x)
        total = torch.zeros_like(x, dtype=torch.float32) if self._shared is None else self._shared(x).float()
        numbers, places = chosen.flatten().sort(stable=True)
        used, counts = (part.tolist() for part in numbers.unique_consecutive(return_counts=True))
        all_tokens, all_shares = (places // self._per_token).split(counts), shares.take(places)[:, None].split(counts)
        for number, tokens, own_shares in zip(used, all_tokens, all_shares, strict=True):
            total.index_add_(0, tokens, self._experts[number](x.index_select(0, tokens)) * own_shares)
        return total

    def _route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts [T,k], and their shares. The bias sways the choice, but not the shares."""
        scores = linear(x.float(), self._router.tensors["weight"]).sigmoid()
        biased = scores + self._router.tensors["e_score_correction_bias"]
        if self._kept_groups < self._groups:
            by_group = biased.unflatten(1, (self._groups, -1))
            kept = by_group.topk(2).values.sum(-1).topk(self._kept_groups).indices
            is_dropped = by_group.new_ones(by_group.shape[:2], dtype=torch.bool).scatter_(1, kept, False)
            biased = by_group.masked_fill(is_dropped[..., None], -torch.inf).flatten(1)
        chosen = biased.topk(self._per_token, sorted=False).indices
        shares = scores.gather(1, chosen)
        if self._normalises:
            shares /= shares.sum(1, keepdim=True) + 1e-20
        return chosen, shares * self._scale
