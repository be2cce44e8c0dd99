"""A DSA model's RoPE, from its config. vLLM's own knows only some of the kinds that converted models have."""

import copy
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from indexcache.attention.rope import Rope


class RopeScaling(NamedTuple):
    frequencies: Tensor  # on the CPU, since vLLM's deep sleep discards what a model holds on a GPU
    factor: float = 1.0  # on cosine and sine
    softmax_factor: float = 1.0

    def at(self, positions: Tensor, dtype: torch.dtype) -> Rope:
        """[1,T,R/2], for `positions` [T]."""
        angles = (positions[:, None].float() * self.frequencies.to(positions.device, non_blocking=True))[None]
        return Rope((angles.cos() * self.factor).to(dtype), (angles.sin() * self.factor).to(dtype))


def rope_scaling(model: Any) -> RopeScaling:
    """As transformers has it."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope, width = model.rope_parameters, model.qk_rope_head_dim
    kind = rope.get("rope_type", "default")
    if kind == "default":
        return RopeScaling(1 / rope["rope_theta"] ** (torch.arange(0, width, 2, device="cpu").float() / width))
    if kind not in ("yarn", "linear", "llama3", "longrope") or rope.get("short_factor") != rope.get("long_factor"):
        raise ValueError(f"indexcache needs RoPE with fixed frequencies, and this model's is {kind}")
    sized = copy.copy(model)
    sized.head_dim = width
    frequencies, factor = ROPE_INIT_FUNCTIONS[kind](sized)
    mscale = 1 + 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(max(1, rope.get("factor") or 1))
    return RopeScaling(frequencies.cpu(), factor, mscale**2)
