"""Indexer keys as the int8 mode caches them: uint8 [B,S,D+4], each row a page of one token in the "int8" format.

A cache that crops, reorders or grows along the first two axes therefore keeps them whole, as it does floats.
"""

import torch
from torch import Tensor

from indexcache import ops


def encode(keys: Tensor) -> Tensor:
    """From floats [B,S,D]."""
    batch, length, head_dim = keys.shape
    pages = keys.new_empty((batch * length, 1, head_dim + 4), dtype=torch.uint8)
    slots = torch.arange(batch * length, device=keys.device)
    ops.write_cache(pages, slots, keys.detach().flatten(0, 1), format="int8")
    return pages.view(batch, length, head_dim + 4)


def for_ops(keys: Tensor) -> Tensor | ops.PagedCache:
    """Floats as they are, and encoded keys as pages that are read where they lie."""
    if keys.dtype != torch.uint8:
        return keys
    batch, length, width = keys.shape
    if not keys.is_contiguous() and keys.stride()[1:] == (width, 1) and keys.stride(0) % width == 0:
        capacity = keys.stride(0) // width  # each row of the batch has room to grow
        pages = keys.as_strided(((batch - 1) * capacity + length, 1, width), (width, width, 1))
    else:
        capacity, pages = length, keys.reshape(batch * length, 1, width)
    first_pages = torch.arange(batch, dtype=torch.int32, device=keys.device)[:, None] * capacity
    return ops.PagedCache(pages, first_pages + torch.arange(length, dtype=torch.int32, device=keys.device), "int8")
