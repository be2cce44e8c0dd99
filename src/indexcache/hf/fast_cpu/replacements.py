"""The rest of a model's layers, on the CPU: linear layers, experts and norms go to kernels where those are faster."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from indexcache.backends.row_steps import RowSteps
from indexcache.hf import changes
from indexcache.hf.fast_cpu import experts
from indexcache.hf.overrides import Overrides
from indexcache.ops import linear as op
from indexcache.ops import rows


def replace_modules(root: nn.Module, backend: str | None, overrides: Overrides) -> None:
    """Replaces the forward of each stock module under `root` that a kernel can serve, and that is nobody else's."""
    for module in root.modules():
        if "forward" not in vars(module) and changes.has_stock_forward(module) and (fast := _forward_for(module)):
            overrides.attribute(module, "forward", changes.Replacement(fast, module, backend))


def norm_steps(module: Any) -> RowSteps | None:
    """What a norm does, if that is known and a kernel may do it without calling the module."""
    if type(module) is nn.LayerNorm and module.bias is not None:
        steps = RowSteps(module.weight, module.bias, module.eps)
    elif _is_like_llama(module):
        steps = RowSteps(module.weight, eps=module.variance_epsilon)
    else:
        return None
    return steps if changes.is_unwatched(module) else None


def in_dtype_of(module: nn.Module, x: Tensor) -> Tensor:
    """`x` as an input of the module. Some are kept in fp32 inside a 16-bit model, and a quantised one takes any."""
    dtype = getattr(getattr(module, "weight", None), "dtype", None)
    return x.to(dtype) if dtype in (torch.float32, torch.bfloat16, torch.float16) else x


def _forward_for(module: nn.Module) -> Callable[..., Tensor] | None:
    if type(module) is nn.Linear:
        return _linear if module.in_features * module.out_features >= op.MIN_WEIGHTS else None
    if _is_like_llama(module):
        return _rms_norm
    return experts.forward if experts.are_stock(module) else None


def _is_like_llama(module: nn.Module) -> bool:
    """Whether its forward has the very code of Llama's RMSNorm, which most families copy."""
    return _have_same_code(type(module).forward, _llama_norm().forward)


@functools.cache
def _llama_norm() -> type[nn.Module]:
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    return LlamaRMSNorm


@functools.cache
def _have_same_code(first: Any, second: Any) -> bool:
    if not changes.is_stock_function(first) or not changes.is_stock_function(second):
        return False
    parts = operator.attrgetter("co_code", "co_names", "co_consts")
    return parts(first.__code__) == parts(second.__code__)


def _linear(module: nn.Linear, backend: str | None, input: Tensor) -> Tensor:
    return op.linear(input, module.weight, module.bias, backend=backend)


def _rms_norm(module: Any, backend: str | None, hidden_states: Tensor) -> Tensor:
    weight = module.weight
    if weight.shape != hidden_states.shape[-1:]:
        return type(module).forward(module, hidden_states)  # which says what is wrong
    return rows.norm_rope(hidden_states, RowSteps(weight, eps=module.variance_epsilon), backend=backend)
