"""Comparing two selections whose scores were rounded differently."""

import itertools
import math

import torch
from torch import Tensor

from indexcache.backends.interface import Indexer
from indexcache.cache.keys import Keys
from indexcache.contract import formulas
from indexcache.ops import arguments, shapes


def assert_same_selection(
    actual: Tensor,
    expected: Tensor,
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    *,
    bias: Tensor | None = None,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    atol: float = 0.0,
) -> int:
    """Raises an `AssertionError` unless two results of `select` for these inputs differ only in near-ties.

    A row holds columns of `k` in any order, and -1 anywhere. Where two rows differ, their keys are scored in float64.
    Neither row may leave out a key of the other's that beats one of its own by more than the rounding of fp32 sums
    explains, plus `atol`. Returns how many of the keys in `actual` are not in `expected`.
    """
    optional = {name: x for name, x in {"bias": bias, "starts": starts, "ends": ends}.items() if x is not None}
    arguments.tensors(actual=actual, expected=expected, q=q, k=k, weights=weights, **optional)
    starts, ends = arguments.bounds(starts, ends, q)
    length = shapes.check_indexer(Indexer(q, Keys(k), weights, starts, ends, int8=False, bias=bias))
    if not 0 <= arguments.real("atol", atol) < math.inf:
        raise ValueError(f"atol must be finite and at least 0, not {atol}")
    rows = q.shape[:-2]
    first = torch.zeros(rows, dtype=torch.int64) if starts is None else starts.cpu().clamp_min(0).expand(rows)
    stop = torch.full(rows, length) if ends is None else ends.cpu().clamp_max(length).expand(rows)
    ours, theirs = (_sorted(name, x, first, stop) for name, x in (("actual", actual), ("expected", expected)))

    swapped = 0
    for row in itertools.product(*map(range, rows)):
        mine, other = ours[row][ours[row] >= 0], theirs[row][theirs[row] >= 0]
        if len(mine) != len(other):
            raise AssertionError(f"row {list(row)} holds {len(mine)} keys in actual, but {len(other)} in expected")
        if torch.equal(mine, other):
            continue
        columns = torch.cat([mine, other]).unique()
        own_q, own_weights = (x[row].detach().cpu()[None, None] for x in (q, weights))
        own_bias = None if bias is None else bias[row].detach().cpu()[None, None]
        keys = k[row[:-1]][columns.to(k.device)].detach().cpu()[None]
        scores, margins = (x[0, 0] for x in formulas.scores(own_q, keys, own_weights, own_bias))
        for name, chosen in (("actual", mine), ("expected", other)):
            is_chosen = torch.isin(columns, chosen)
            _check_boundary(f"row {list(row)} of {name}", columns, is_chosen, scores, margins + atol / 2)
        swapped += len(columns) - len(mine)
    return swapped


def _sorted(name: str, selection: Tensor, first: Tensor, stop: Tensor) -> Tensor:
    """On the CPU, and checked on its own. Each row sees the columns from `first` to before `stop`."""
    if selection.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must have dtype int32 or int64, not {selection.dtype}")
    if selection.shape[:-1] != first.shape:
        raise ValueError(f"{name} must have a row for each query, {list(first.shape)}, not {list(selection.shape)}")
    columns = selection.cpu().long().sort().values
    faults = {
        ", which it cannot see": (columns != -1) & ((columns < first[..., None]) | (columns >= stop[..., None])),
        " twice": (columns[..., :-1] == columns[..., 1:]) & (columns[..., 1:] >= 0),
    }
    for fault, where in faults.items():
        if where.any():
            *row, place = where.nonzero()[0].tolist()
            raise AssertionError(f"row {row} of {name} holds key {int(columns[(*row, place)])}{fault}")
    return columns


def _check_boundary(row: str, columns: Tensor, is_chosen: Tensor, scores: Tensor, margins: Tensor) -> None:
    """The worst of the chosen keys, at its best, must reach the best of the others at its worst."""
    if not scores.isfinite().all():
        raise AssertionError(f"{row} or its counterpart holds key {int(columns[~scores.isfinite()][0])}, with no score")
    highest, lowest = (scores + margins).where(is_chosen, math.inf), (scores - margins).where(~is_chosen, -math.inf)
    worst, best = highest.argmin(), lowest.argmax()
    if highest[worst] < lowest[best]:
        kept, left = (f"key {int(columns[i])}, which scores {scores[i]:.9g}" for i in (worst, best))
        explained = margins[worst] + margins[best]
        raise AssertionError(f"{row} holds {kept}, but not {left}; rounding explains a gap of {explained:.2g}")
