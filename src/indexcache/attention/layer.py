"""The sparse attention of one layer, from its queries to its output projection. Every family and engine ends here."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

from indexcache.attention.call import AttentionCall, KeyValues
from indexcache.attention.chunks import Tokens, by_chunks
from indexcache.attention.hooks import Hook
from indexcache.attention.latent import Absorbed
from indexcache.attention.plan import LayerPlan

# Each run makes a gradient of every weight, so training takes longer ones.
_TRAINING_RUNS = 8
# Beyond so many numbers in all of a layer's queries, about 7,000 tokens of GLM-5, the backward pass works out each
# run's heads again. They are half of what a layer would keep, and cost a tenth of its time.
MAX_KEPT_ELEMENTS = 1 << 28


class Query(NamedTuple):
    heads: Tensor  # [B,T,H,D]
    gate: Tensor | None = None  # multiplies the heads' output


def attend(
    plan: LayerPlan,
    hook: Hook,
    tokens: Tokens,
    kv: KeyValues,
    *,
    query: Callable[[Tokens], Query],
    indices: Callable[[slice], Tensor],
    project: Callable[[Tensor, Tokens], Tensor],
    query_width: int,
    training: bool,
    absorbed: Absorbed | None = None,
) -> Tensor:
    """The layer's output [B,T,...], made a run of tokens at a time.

    `query` gives a run's query, `indices` its rows of `kv`, and `project` its output from that of the heads
    [B,T,H,V]. `query_width` is the numbers in all the heads of one token, and sets the length of a run. With
    `absorbed`, the rows are latent and the query is taken before RoPE; otherwise it is ready to attend.
    `training` is the module's mode.
    """

    def attend_heads(span: slice, chunk: Tokens, kv: KeyValues, rows: Tensor, absorbed: Absorbed | None) -> Tensor:
        heads, gate = query(chunk)
        q = heads if absorbed is None else absorbed.query(heads, chunk.rope)
        out = hook.attend(AttentionCall(plan, span, q, kv, rows))
        if absorbed is not None:
            out = absorbed.values(out.to(heads.dtype))
        return out if gate is None else (out * gate).to(out.dtype)

    has_graph = torch.is_grad_enabled() and isinstance(kv.keys, Tensor) and kv.keys.requires_grad
    recomputes = has_graph and tokens.hidden.shape[:2].numel() * query_width > MAX_KEPT_ELEMENTS

    def attend_chunk(span: slice) -> Tensor:
        chunk = tokens[span]
        arguments = span, chunk, kv, indices(span), absorbed
        return project(_recomputed(attend_heads, *arguments) if recomputes else attend_heads(*arguments), chunk)

    # Reentrant checkpointing's first pass has no graph, yet needs the same runs, for dropout to draw the same masks.
    width = query_width // _TRAINING_RUNS if training or has_graph else query_width
    return by_chunks(tokens.hidden, width, attend_chunk)


def _recomputed(function: Callable[..., Tensor], *arguments: object) -> Tensor:
    """`function(*arguments)`, which keeps only its arguments and runs again in the backward pass.

    The tensors are handed to torch one by one, so that a checkpoint of the whole layer can discard those too.
    """
    leaves, outline = pytree.tree_flatten(arguments)
    return checkpoint(lambda *given: function(*pytree.tree_unflatten(given, outline)), *leaves, use_reentrant=False)
