"""Cutting work into tiles of bounded size, for the code that is written in PyTorch."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from indexcache.backends.interface import Attention, Indexer

TILE_ELEMENTS = 1 << 20  # in a tile's largest temporary, unless a single query needs more
KEY_TILE = 1024

_P = ParamSpec("_P")
_R = TypeVar("_R")


def spans(length: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def query_tiles(like: Tensor, elements_per_query: int) -> Iterator[tuple[int, slice]]:
    """A batch index and a run of queries, over all of `like` [B,T,...]."""
    for batch in range(like.shape[0]):
        for queries in spans(like.shape[1], max(1, TILE_ELEMENTS // max(1, elements_per_query))):
            yield batch, queries


def row_blocks(like: Tensor, max_rows: int) -> Iterator[tuple[slice, slice]]:
    """Batches and queries that cover `like` [B,T,...]. Each block of a contiguous tensor is contiguous."""
    batch, queries = like.shape[:2]
    return itertools.product(spans(batch, max(1, max_rows // queries)), spans(queries, max(1, max_rows)))


def scoring_elements(indexer: Indexer) -> int:
    """What each query adds to the temporaries of one group and KEY_TILE keys."""
    heads, head_dim = indexer.q.shape[2:]
    columns = min(indexer.columns, KEY_TILE)
    own_rows = 0 if indexer.candidates is None else columns * head_dim
    return heads * head_dim + heads // indexer.keys.groups * columns + own_rows


def attention_elements(attention: Attention) -> int:
    """What each query adds to the temporaries of an ungrouped call."""
    heads, head_dim = attention.q.shape[2:]
    width = head_dim + (0 if attention.v is None else attention.v.shape[-1])
    return (attention.indices.shape[-1] + heads) * (heads + width)


def own_precision(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Keeps the caller's autocast away from a function whose first argument is a tensor, or a tuple of them."""

    @functools.wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        first = pytree.tree_leaves(args[0])[0]
        if not torch.amp.is_autocast_available(first.device.type):
            return function(*args, **kwargs)
        with torch.autocast(first.device.type, enabled=False):
            return function(*args, **kwargs)

    return wrapper
