"""The decode step of a layer of Llama's shape, as kernels that are checked and packed once for a run of tokens.

It updates the cache and calls the attention function as the stock layer does. Its modules are not called, so it serves
only while they are stock's and nothing watches them.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from indexcache.attention.rope import Rope, with_rope
from indexcache.backends.row_steps import RowSteps
from indexcache.families.grouped_family import split_heads
from indexcache.hf import changes
from indexcache.hf.fast_cpu.replacements import norm_steps
from indexcache.hf.overrides import Overrides
from indexcache.ops import linear, prepared
from indexcache.ops.library import can_skip_dispatcher

# The packages of transformers whose layers differ from Llama's only by biases, norms of the heads, or having no RoPE.
_PACKAGES = tuple(f"transformers.models.{x}." for x in ("llama", "mistral", "ministral", "qwen2", "qwen3", "smollm3"))


class _Idle(dict[str, "_PreparedLayer"]):
    """Holds a layer's step while no thread runs it. A step holds addresses, so a copy of the model starts with none."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Idle, ()


def replace_layers(root: nn.Module, backend: str | None, overrides: Overrides) -> None:
    for layer in root.modules():
        if _is_known(layer, "DecoderLayer") and "forward" not in vars(layer):
            overrides.attribute(layer, "forward", changes.Replacement(_forward, layer, backend, _Idle()))


def _forward(layer: Any, backend: str | None, idle: _Idle, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return type(layer).forward(layer, *args, **kwargs)
    step = idle.pop("step", None)
    if _is_decoding(backend, args, kwargs):
        hidden, rope = args[0], Rope(*kwargs["position_embeddings"])
        if step is None or not step.serves(hidden, rope):
            step = _prepare(layer, hidden, rope)
        if step is not None:
            output = step.run(hidden, **kwargs)
            idle["step"] = step
            return output
    return type(layer).forward(layer, *args, **kwargs)


def _is_decoding(backend: str | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Into a stock cache, since another may keep the tensors that it is given, and the step writes over them."""
    if len(args) != 1 or args[0].shape[1] != 1 or len(args[0]) > linear.MAX_TOKENS or "attention_mask" not in kwargs:
        return False
    if type(kwargs.get("cache")).__module__ != "transformers.cache_utils" or not kwargs.get("position_embeddings"):
        return False
    return prepared.may_run(backend, args[0], *kwargs["position_embeddings"])


def _is_known(module: nn.Module, kind: str) -> bool:
    return type(module).__module__.startswith(_PACKAGES) and type(module).__name__.endswith(kind)


def _prepare(layer: Any, hidden: Tensor, rope: Rope) -> "_PreparedLayer | None":
    attention, mlp = layer.self_attn, layer.mlp
    if not (_is_known(layer, "DecoderLayer") and _is_known(attention, "Attention") and _is_known(mlp, "MLP")):
        return None
    projections = attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj
    if any(type(module) is not nn.Linear for module in (*projections, mlp.gate_proj, mlp.up_proj, mlp.down_proj)):
        return None
    if not all(map(changes.has_stock_forward, layer.modules())) or any(map(changes.has_hooks, layer.children())):
        return None
    stock_code = sys.modules[type(attention).__module__]
    if not all(map(changes.is_stock_function, (stock_code.apply_rotary_pos_emb, stock_code.rotate_half))):
        return None
    if attention.config._attn_implementation == "eager" or not can_skip_dispatcher(*layer.parameters()):
        return None
    try:
        return _PreparedLayer(layer, hidden, rope if getattr(attention, "use_rope", True) else None)
    except ValueError:  # some norm or tensor is not of a kind that the kernels take
        return None


class _PreparedLayer:
    """Its kernels read and write tensors of its own, so it serves one thread at a time."""

    def __init__(self, layer: Any, hidden: Tensor, rope: Rope | None) -> None:
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        self._attention, self._snapshot = layer.self_attn, changes.Snapshot(layer)
        self._implementation = self._attention.config._attn_implementation
        self._attention_function = ALL_ATTENTION_FUNCTIONS[self._implementation]
        self._hidden = torch.empty_like(hidden)
        self._rope = rope and Rope(torch.empty_like(rope.cos), torch.empty_like(rope.sin))
        self._prepare_attention(layer)
        self._prepare_mlp(layer)

    def serves(self, hidden: Tensor, rope: Rope) -> bool:
        if self._attention.config._attn_implementation != self._implementation:
            return False
        has_like_angles = self._rope is None or all(map(_is_like, rope, self._rope))
        return has_like_angles and _is_like(hidden, self._hidden) and self._snapshot.is_current()

    def run(
        self, hidden: Tensor, position_embeddings: tuple[Tensor, Tensor], attention_mask: Any, cache: Any, **kwargs: Any
    ) -> Tensor:
        attention = self._attention
        self._hidden.copy_(hidden)
        for own, given in zip(self._rope or (), position_embeddings, strict=False):
            own.copy_(given)
        self._project.run()
        keys, values = cache.update(self._k, self._v, attention.layer_idx, kwargs=kwargs)
        dropout = attention.attention_dropout if attention.training else 0.0
        heads, _ = self._attention_function(
            attention, self._q, keys, values, attention_mask, dropout=dropout, scaling=attention.scaling, **kwargs
        )
        self._heads.copy_(heads)
        self._merge_heads.run()
        self._hidden.add_(self._attended)
        self._expand.run()
        self._up.mul_(self._activation(self._gate))
        self._contract.run()
        return self._hidden + self._down

    def _prepare_attention(self, layer: Any) -> None:
        attention = layer.self_attn
        project, merge = self._project, self._merge_heads = prepared.Prepared(), prepared.Prepared()
        normed = project.norm_rope(self._hidden, _norm(layer.input_layernorm, self._hidden))
        modules = attention.q_proj, attention.k_proj, attention.v_proj
        q, k, v = (split_heads(attention, _linear(project, module, normed)) for module in modules)
        q = project.norm_rope(q, self._head_steps(getattr(attention, "q_norm", None), q))
        k = project.norm_rope(k, self._head_steps(getattr(attention, "k_norm", None), k))
        self._q, self._k, self._v = (x.transpose(1, 2) for x in (q, k, v))
        self._heads = torch.empty_like(q)
        self._attended = _linear(merge, attention.o_proj, self._heads.flatten(2))

    def _prepare_mlp(self, layer: Any) -> None:
        mlp, self._activation = layer.mlp, layer.mlp.act_fn.forward
        expand, contract = self._expand, self._contract = prepared.Prepared(), prepared.Prepared()
        normed = expand.norm_rope(self._hidden, _norm(layer.post_attention_layernorm, self._hidden))
        self._gate, self._up = _linear(expand, mlp.gate_proj, normed), _linear(expand, mlp.up_proj, normed)
        self._down = _linear(contract, mlp.down_proj, self._up)

    def _head_steps(self, norm: nn.Module | None, heads: Tensor) -> RowSteps:
        steps = RowSteps() if norm is None else _norm(norm, heads)
        width = 0 if self._rope is None else self._rope.cos.shape[-1]
        return with_rope(steps, self._rope, 0, width, interleaved=False)


def _linear(sequence: prepared.Prepared, module: nn.Linear, x: Tensor) -> Tensor:
    return sequence.linear(x, module.weight, module.bias)


def _norm(module: nn.Module, x: Tensor) -> RowSteps:
    steps = norm_steps(module)
    if steps is None or steps.weight is None or steps.weight.shape != x.shape[-1:]:
        raise ValueError("not a known norm")
    return steps


def _is_like(a: Tensor, b: Tensor) -> bool:
    """A tensor from inference mode cannot be written outside it."""
    return a.shape == b.shape and a.dtype == b.dtype and b.is_inference() == torch.is_inference_mode_enabled()
