"""The rows that later draft steps of multi-token prediction reuse."""

from collections.abc import Sequence

import torch
from torch import Tensor

from indexcache.ops import arguments


def mtp_indices(
    indices: Tensor, accepted: Tensor | Sequence[int] | None = None, *, lengths: Tensor | Sequence[int] | None = None
) -> Tensor:
    """Each request's row for its last accepted token, as [B,k]: what `index_share_for_mtp_iteration` reuses.

    `indices` is what the MTP layer's own indexer chose in the first draft step: [B,T,k], or [N,k] with the
    requests one after another and `lengths` [B] rows each. `accepted` [B] counts each request's accepted rows,
    from 1; the default is all of them.

    >>> import torch, indexcache
    >>> indices = torch.tensor([[[0, 1], [0, 2], [1, 3]]])
    >>> indexcache.mtp_indices(indices, accepted=[2])
    tensor([[0, 2]])
    """
    arguments.tensors(indices=indices)
    if indices.dim() != (3 if lengths is None else 2):
        raise ValueError(f"indices must be [B,T,k], or [N,k] with lengths, not {list(indices.shape)}")
    rows = _counts("lengths", [indices.shape[1]] * len(indices) if lengths is None else lengths, indices)
    flat = indices.flatten(0, -2)
    if (rows < 1).any() or rows.sum() != len(flat):
        raise ValueError(f"lengths must be at least 1 each and add up to the {len(flat)} rows of indices")
    taken = rows if accepted is None else _counts("accepted", accepted, indices)
    if taken.shape != rows.shape or ((taken < 1) | (taken > rows)).any():
        raise ValueError(f"accepted must give each of the {len(rows)} requests a count from 1 to its number of rows")
    return flat[rows.cumsum(0) - rows + taken - 1]


def _counts(name: str, values: Tensor | Sequence[int], like: Tensor) -> Tensor:
    counts = torch.as_tensor(values, device=like.device)
    if counts.dim() != 1 or (counts.numel() and counts.dtype not in (torch.int32, torch.int64)):
        raise ValueError(f"{name} must hold one integer for each request")
    return counts.long()
