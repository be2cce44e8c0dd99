"""The specification of `ops.teacher.attention_weights`, and its fallback: plain PyTorch and fp32, on any device."""

from torch import Tensor

from indexcache.backends import reference
from indexcache.backends.interface import Attention
from indexcache.backends.tiles import attention_elements, gather_rows, own_precision, query_tiles


def attention_weights(attention: Attention, out: Tensor) -> None:
    groups, is_shared = attention.keys.groups, out.dim() == 3
    out.zero_()
    for group in range(groups):
        _add_heads(out if is_shared else out[:, :, group], attention.group(group))
    out /= attention.q.shape[2] // (1 if is_shared else groups)


@own_precision
def _add_heads(total: Tensor, attention: Attention) -> None:
    """Those of one group."""
    q, keys, indices, scale, sink, _ = attention
    for batch, queries in query_tiles(q, attention_elements(attention)):
        rows, valid = gather_rows(keys, batch, indices[batch, queries], total.dtype)
        weights, _ = reference.attention_weights(q[batch, queries].float(), rows, valid, scale, sink)
        total[batch, queries] += weights.sum(1).where(valid, 0)
