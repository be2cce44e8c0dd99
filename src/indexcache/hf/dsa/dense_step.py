"""The decode step of a whole layer of Llama's shape, as kernels that are prepared once for each cache.

Its modules are not called, so it serves only while they are stock's and nothing watches them. Otherwise the layer runs
its own forward, which takes the same steps one at a time.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from indexcache.attention.hooks import Hook
from indexcache.attention.plan import LayerPlan
from indexcache.attention.rope import Rope, with_rope
from indexcache.backends.row_steps import RowSteps
from indexcache.families.grouped_family import GroupedFamily, split_heads
from indexcache.hf import key_sums, kv_cache, stock
from indexcache.hf.dsa.base_adapter import PASS, layer_indices
from indexcache.hf.dsa.dense_selection import OwnKeys, select
from indexcache.hf.fast_cpu.replacements import norm_steps
from indexcache.ops import linear, prepared
from indexcache.ops.library import can_skip_dispatcher

# Any other argument may mean something to the stock forward.
_ARGUMENTS = {"attention_mask", "position_embeddings", "position_ids", "cache", "use_cache", PASS}
_SETTINGS = ("variance_epsilon", "scaling", "head_dim", "use_rope", "is_causal", "training", "attention_dropout")


def forward_for(layer: Any, plan: LayerPlan, family: GroupedFamily) -> Callable[..., Any] | None:
    """The forward to give a decoder layer, or None if it has another shape."""
    if not stock.is_like_llama(layer, "DecoderLayer") or not stock.is_like_llama(layer.mlp, "MLP"):
        return None
    return stock.Replacement(_forward, layer, plan, family, layer.self_attn.forward)


def _forward(layer: Any, plan: LayerPlan, family: GroupedFamily, attend: object, /, *args: Any, **kwargs: Any) -> Any:
    """`attend` is the forward that the patch gave to the layer's attention."""
    stored = _decoding_into(plan, args, kwargs)
    if stored is not None:
        hidden, rope, room = args[0], Rope(*kwargs["position_embeddings"]), kv_cache.spare_room(stored, 1)
        if room is not None:  # the first step of a cache makes it
            step = room.decode_step
            if not (isinstance(step, _Step) and step.serves(plan, hidden, rope)):
                step = room.decode_step = _prepare(layer, plan, family, attend, hidden, rope, room)
            if step is not None:
                return step.run(hidden, rope, room, kwargs)
    return type(layer).forward(layer, *args, **kwargs)


def _decoding_into(plan: LayerPlan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The cache's layer, if this is a plain decode step of the whole decoder."""
    if torch.compiler.is_compiling() or len(args) != 1 or kwargs.keys() != _ARGUMENTS or kwargs["cache"] is None:
        return None
    if args[0].shape[1] != 1 or len(args[0]) > linear.MAX_TOKENS or type(kwargs[PASS].hook) is not Hook:
        return None
    if not prepared.may_run(plan.options.backend, args[0], *kwargs["position_embeddings"]):
        return None
    return kv_cache.growable_layer(kwargs["cache"], plan.layer)


def _prepare(
    layer: Any, plan: LayerPlan, family: GroupedFamily, attend: object, hidden: Tensor, rope: Rope, room: kv_cache.Room
) -> "_Step | None":
    attention, mlp = layer.self_attn, layer.mlp
    if (
        vars(attention).get("forward") is not attend
        or stock.has_hooks(attention)
        or not stock.is_like_llama(mlp, "MLP")
    ):
        return None
    if not attention.is_causal or (attention.training and attention.attention_dropout):
        return None  # for the layer's own forward to refuse
    projections = attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj
    if any(type(module) is not nn.Linear for module in (*projections, mlp.gate_proj, mlp.up_proj, mlp.down_proj)):
        return None
    inner = (part for part in layer.modules() if part is not layer and part is not attention)
    if not all(map(stock.is_unwatched, inner)) or not can_skip_dispatcher(*layer.parameters()):
        return None
    try:
        return _Step(layer, plan, hidden, rope if family.uses_rope(attention) else None, room)
    except ValueError:  # some norm or tensor is not of a kind that the kernels take
        return None


class _Step:
    """Its kernels read and write tensors of its own, so it serves one thread, as its cache does."""

    def __init__(self, layer: Any, plan: LayerPlan, hidden: Tensor, rope: Rope | None, room: kv_cache.Room) -> None:
        assert plan.options.top_k is not None
        self._plan, self._scale = plan, layer.self_attn.scaling
        self._unchanged = stock.Unchanged(layer, _SETTINGS)
        self._hidden = torch.empty_like(hidden)
        self._rope = rope and Rope(torch.empty_like(rope.cos), torch.empty_like(rope.sin))
        self._slots = hidden.new_empty(len(hidden), dtype=torch.int64)
        self._indices = hidden.new_empty(len(hidden), 1, plan.options.top_k, dtype=torch.int32)
        self._prepare_attention(layer, room)
        self._prepare_mlp(layer)

    def serves(self, plan: LayerPlan, hidden: Tensor, rope: Rope) -> bool:
        if plan is not self._plan or not _is_like(hidden, self._hidden):
            return False
        return (self._rope is None or all(map(_is_like, rope, self._rope))) and bool(self._unchanged)

    def run(self, hidden: Tensor, rope: Rope, room: kv_cache.Room, kwargs: dict[str, Any]) -> Tensor:
        plan, cache, current = self._plan, kwargs["cache"], kwargs[PASS]
        stored = cache.layers[plan.layer]
        past, known_sum = stored.keys.shape[2], key_sums.take(cache, plan.layer) if plan.is_full else None
        self._hidden.copy_(hidden)
        self._slots.fill_(past)
        if self._rope is not None:
            self._rope.cos.copy_(rope.cos)
            self._rope.sin.copy_(rope.sin)
        self._project.run()
        keys, _ = room.publish(stored, past + 1)

        def run_indexer() -> Tensor:
            own = OwnKeys(
                self._q, keys.narrow(2, past, 1).transpose(1, 2), keys, known_sum, self._scale, is_cached=True
            )
            return select(plan, current, kwargs["attention_mask"], own)

        self._indices.copy_(layer_indices(plan, current, hidden, cache, kwargs, run_indexer))
        self._attend.run()
        self._hidden.add_(self._attended)
        self._expand.run()
        self._up.mul_(self._activation(self._gate))
        self._contract.run()
        return self._hidden + self._down

    def _prepare_attention(self, layer: Any, room: kv_cache.Room) -> None:
        attention = layer.self_attn
        project, attend = self._project, self._attend = prepared.Prepared(), prepared.Prepared()
        normed = project.norm_rope(self._hidden, _norm(layer.input_layernorm, self._hidden))
        modules = attention.q_proj, attention.k_proj, attention.v_proj
        q, k, v = (split_heads(attention, _linear(project, module, normed)) for module in modules)
        self._q = project.norm_rope(q, self._head_steps(getattr(attention, "q_norm", None), q))
        project.append_rows(room.keys, k, self._head_steps(getattr(attention, "k_norm", None), k), self._slots)
        project.append_rows(room.values, v, RowSteps(), self._slots)

        keys, values = room.keys.transpose(1, 2), room.values.transpose(1, 2)
        heads = attend.sparse_attention(self._q, keys, values, self._indices, self._scale)
        self._attended = _linear(attend, attention.o_proj, heads.flatten(2))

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
    return a.shape == b.shape and a.dtype == b.dtype
