"""The matrix of `kv_b_proj`: found once, and never stale.

A plain linear layer's matrix is its weight, which is read where it lies. An adapter, a quantiser, offloading or a hook
makes the module compute something else, and applying it to the identity then reveals the matrix. That is far too slow
to do for each token, so the result is kept until the module changes. Two checks notice a change:

- on every call, a snapshot of the module and a checksum of its tensors;
- its own output for the new tokens' latents. A decode step skips this, unless the module holds a hook or a function.
"""

import contextlib
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from indexcache.attention.chunks import token_spans
from indexcache.hf import dropout
from indexcache.hf.changes import Snapshot, checksums, has_hooks, has_stock_forward, is_unwatched
from indexcache.hf.overrides import current_forward

_MAX_ERROR = 0.06  # admits layers that round their input to FP8
_CHECKED_TOKENS = 16
_DIRECTIONS = 16  # along which outputs are compared; a change in the matrix shows in all but a few


@dataclass
class _Found:
    """A matrix, and the means to tell cheaply whether an output came from it."""

    matrix: Tensor  # [out,in]
    snapshot: Snapshot | None = None  # of the module, when it was last seen to apply this
    call: object = None  # how it was called then
    checksums: list[bytes] | None = None  # of its tensors; None if the matrix is the weight itself
    tolerance: float = _MAX_ERROR

    def __post_init__(self) -> None:
        seeded = torch.Generator().manual_seed(0)
        self._directions = torch.randn(len(self.matrix), _DIRECTIONS, generator=seeded).to(self.matrix.device)
        self._projected = self.matrix.detach().float().mT @ self._directions

    def error(self, latents: Tensor, outputs: Tensor) -> float:
        """Relative. Inputs that are zero or not finite show nothing, and give 0."""
        with torch.autocast(latents.device.type, enabled=False):
            observed = outputs.detach().float() @ self._directions
            error = float((latents.float() @ self._projected - observed).norm() / observed.norm())
        return 0.0 if math.isnan(error) else error


class ProjectionMatrix:
    """Belongs to one layer."""

    def __init__(self, layer: int) -> None:
        self._layer = layer
        self._found: _Found | None = None

    def get(self, module: Any, latents: Tensor, new_latents: Tensor, *, has_cache: bool) -> tuple[Tensor, Tensor]:
        """The matrix [out,in] that `module` applies at this moment, and the latents [B,1,S,in] that it is for.

        Those are `latents`, with more columns under dropout. `new_latents` are the new tokens' among them.
        """
        if _is_plain(module) and is_unwatched(module):
            return module.get_parameter("weight"), latents
        if _knows_its_matrix(module) and is_unwatched(module):
            return module.matrix(), latents
        if dropout.has_active_dropout(module):
            return self._get_under_dropout(module, latents)
        return self._get_indirectly(module, new_latents.detach(), has_cache), latents

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _get_under_dropout(self, module: nn.Module, latents: Tensor) -> tuple[Tensor, Tensor]:
        linear, widened = dropout.without_dropout(module, latents, self._layer)
        sample = widened[:, :, -_CHECKED_TOKENS:].detach()
        found = _Found(self._probe(linear, sample))
        if found.error(sample, linear(sample)) > _MAX_ERROR:
            raise self._not_linear()
        return found.matrix, widened

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _get_indirectly(self, module: nn.Module, latents: Tensor, has_cache: bool) -> Tensor:
        found = self._found if self._is_current(module, latents) else None
        is_decoding = has_cache and latents.shape[2] == 1
        is_trained = torch.is_grad_enabled() and any(weight.requires_grad for weight in module.parameters())
        if found is not None and is_decoding and not is_trained and not _has_hidden_state(module):
            return found.matrix

        sample, outputs = _apply(module, latents)
        if outputs.requires_grad:  # the matrix must belong to this pass's graph
            return self._find(module, sample, outputs).matrix
        if found is None or found.error(sample, outputs) > found.tolerance:
            found = self._find(module, sample, outputs)
            if found.matrix is not getattr(module, "weight", None):
                found.checksums = checksums(module)
        found.snapshot = Snapshot(module, thorough=True)  # only now, since a call may change a counter
        found.call = _call(module, latents)
        # Weights are offloaded for want of memory, so their matrix is held only for the tokens to come.
        is_kept = has_cache or not any(weight.is_meta for weight in module.parameters())
        self._found = found if is_kept else None
        return found.matrix

    def _is_current(self, module: nn.Module, latents: Tensor) -> bool:
        found = self._found
        if found is None or found.snapshot is None or found.call != _call(module, latents):
            return False
        return found.snapshot.is_current() and (found.checksums is None or found.checksums == checksums(module))

    def _find(self, module: nn.Module, sample: Tensor, outputs: Tensor) -> _Found:
        """Hooks are shown the identity only if they change the result, so one that observes sees only real tokens."""
        unhooked = _if_hooks_only_observe(module, sample, outputs)
        if unhooked is not None and _is_plain(module) and has_stock_forward(module):
            found = _Found(module.get_parameter("weight"))
        else:
            found = _Found(self._probe(module if unhooked is None else unhooked, sample))
        error = found.error(sample, outputs)
        if error > _MAX_ERROR:
            raise self._not_linear()
        rounding = max(torch.finfo(outputs.dtype).eps, 1e-5)
        found.tolerance = min(_MAX_ERROR, max(rounding, 3 * error))
        return found

    def _probe(self, module: nn.Module, like: Tensor) -> Tensor:
        width = like.shape[-1]
        identity_and_zero = torch.eye(width + 1, width, dtype=like.dtype, device=like.device)
        columns, at_zero = module(identity_and_zero[None, None])[0, 0].split([width, 1])
        if at_zero.any():
            raise self._not_linear()
        return columns.mT.contiguous()

    def _not_linear(self) -> ValueError:
        return ValueError(f"layer {self._layer}'s kv_b_proj is not a linear map, so latent attention cannot absorb it")


def _is_plain(module: nn.Module) -> bool:
    return type(module) is nn.Linear and type(module._parameters.get("weight")) is nn.Parameter and module.bias is None


def _knows_its_matrix(module: nn.Module) -> bool:
    """As a quantised or streamed layer from `load` does. A wrapper might mean something else by the name."""
    has_method = isinstance(module, nn.Linear) and callable(getattr(type(module), "matrix", None))
    return has_method and module.bias is None


def _call(module: nn.Module, latents: Tensor) -> object:
    """What a module's output depends on, besides its own state and the values of its input."""
    device = latents.device.type
    has_autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    autocast_dtype = torch.get_autocast_dtype(device) if has_autocast else None
    return module, latents.dtype, latents.device, torch.is_inference_mode_enabled(), autocast_dtype


def _has_hidden_state(module: nn.Module) -> bool:
    """Whether it holds a function, such as a hook or a replaced forward, which may depend on anything."""
    for part in module.modules():
        if getattr(current_forward(part), "__func__", None) is not type(part).forward:
            return True
        others = (value for name, value in vars(part).items() if name not in ("forward", "_old_forward"))
        if any(callable(value) and not isinstance(value, type) for value in others):
            return True
    return has_hooks(module)


def _apply(module: nn.Module, latents: Tensor) -> tuple[Tensor, Tensor]:
    """Some of the last latents, and the module's output for them. Hooks are shown all of the latents, as in stock."""
    batch, _, length, width = latents.shape
    if has_hooks(module):
        *earlier, last = token_spans(batch, length, 64 * width)  # GLM-5's output is 56 times as wide
        for span in earlier:
            module(latents[:, :, span])
    else:
        last = slice(-_CHECKED_TOKENS, None)
    return latents[:, :, last], module(latents[:, :, last])


def _if_hooks_only_observe(module: nn.Module, sample: Tensor, outputs: Tensor) -> nn.Module | None:
    """The module without its hooks, if it gives the same outputs so."""
    if not has_hooks(module):
        return module
    if _trains_outside_weights(module, outputs):  # even if, like a new adapter, they add only zeros
        return None
    unhooked = _without_hooks(module)
    with contextlib.suppress(RuntimeError), torch.no_grad():  # a sharded module cannot run without its hooks
        if torch.equal(unhooked(sample), outputs):
            return unhooked
    return None


def _without_hooks(module: nn.Module) -> nn.Module:
    """A copy that shares the module's tensors. The module itself stays as it is, for other threads."""
    twin = object.__new__(type(module))
    parts = {name: None if x is None else _without_hooks(x) for name, x in vars(module)["_modules"].items()}
    vars(twin).update(vars(module), _modules=parts)
    vars(twin)["_compiled_call_impl"] = twin.forward  # a call goes straight to this, past the global hooks too
    return twin


def _trains_outside_weights(module: nn.Module, output: Tensor) -> bool:
    """Whether the gradient of `output` would reach a tensor that is not one of the module's parameters."""
    own = {id(weight) for weight in module.parameters()}
    pending, seen = [output.grad_fn], set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable") and id(node.variable) not in own:
            return True
        pending += [earlier for earlier, _ in node.next_functions]
    return False
