"""The sparse attention of one layer, from its queries to its output projection. Every family and engine ends here."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from indexcache.attention.call import AttentionCall, KeyValues
from indexcache.attention.chunks import Tokens, by_chunks
from indexcache.attention.hooks import Hook
from indexcache.attention.latent import Absorbed
from indexcache.attention.plan import LayerPlan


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
    absorbed: Absorbed | None = None,
) -> Tensor:
    """The layer's output [B,T,...], made a run of tokens at a time.

    `query` gives a run's query, `indices` its rows of `kv`, and `project` its output from that of the heads
    [B,T,H,V]. `query_width` is the numbers in all the heads of one token, and sets the length of a run. With
    `absorbed`, the rows are latent and the query is taken before RoPE; otherwise it is ready to attend.
    """

    def attend_chunk(span: slice) -> Tensor:
        chunk = tokens[span]
        heads, gate = query(chunk)
        q = heads if absorbed is None else absorbed.query(heads, chunk.rope)
        out = hook.attend(AttentionCall(plan, span, q, kv, indices(span)))
        if absorbed is not None:
            out = absorbed.values(out.to(heads.dtype))
        if gate is not None:
            out = (out * gate).to(out.dtype)
        return project(out, chunk)

    return by_chunks(tokens.hidden, query_width, attend_chunk)
