"""The arguments of a layer's sparse attention, which a hook may read or change."""

from typing import NamedTuple

from torch import Tensor, distributed

from indexcache import ops
from indexcache.attention.plan import LayerPlan
from indexcache.ops.teacher import attention_weights


class KeyValues(NamedTuple):
    """The rows that a layer's indices name, and how they are attended to."""

    keys: Tensor | ops.PagedCache  # [B,S,D], or [B,S,G,D] in groups
    scale: float
    values: Tensor | ops.PagedCache | None = None  # [B,S,G,V], where they are apart from the keys
    v_dim: int | None = None  # or else they are this many first columns of the keys
    sink: Tensor | None = None
    # Where a sliding window shares the softmax with compressed keys: the first columns of the indices, which no
    # indexer chose, and the first rows, which no indexer key stands for.
    window: int = 0
    window_rows: int = 0
    head_group: "distributed.ProcessGroup | None" = None  # the ranks among which the heads are divided, in training


class AttentionCall(NamedTuple):
    plan: LayerPlan
    span: slice  # which of the pass's tokens these queries are
    q: Tensor  # [B,T,H,D]
    kv: KeyValues
    indices: Tensor  # [B,T,K], or [B,T,G,K] with a list for each group

    def run(self) -> tuple[Tensor, Tensor]:
        """`out` and `lse`."""
        kv, keys, backend = self.kv, keys_for(self.kv.keys, self.span), self.plan.options.backend
        return ops.sparse_attention(
            self.q, keys, self.indices, scale=kv.scale, v=kv.values, v_dim=kv.v_dim, sink=kv.sink, backend=backend
        )

    def weights(self, lists: int) -> Tensor:
        """[B,T,lists,K]: the mean attention to each index, of the heads that each of an indexer's lists serves."""
        kv, indices, backend = self.kv, self.indices, self.plan.options.backend
        assert isinstance(kv.keys, Tensor)
        if indices.dim() == 3 and lists > 1:
            indices = indices[:, :, None].expand(-1, -1, lists, -1)
        weights = attention_weights(self.q, kv.keys, indices, kv.scale, sink=kv.sink, backend=backend)
        return weights.view(*weights.shape[:2], lists, -1)


def keys_for(keys: Tensor | ops.PagedCache, span: slice) -> Tensor | ops.PagedCache:
    """The keys as a run of the queries takes them."""
    if isinstance(keys, Tensor) or keys.requests is None or span.stop - span.start == keys.requests.shape[-1]:
        return keys
    return ops.PagedCache(keys.pages, keys.block_table, keys.format, keys.requests[..., span])
