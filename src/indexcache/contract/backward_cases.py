"""Cases for the gradients of the ops. Where a back end has backward kernels of its own, they must be what runs."""

import contextlib
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from indexcache.backends import gradients
from indexcache.backends.gates import Work
from indexcache.contract import gradient_formulas
from indexcache.contract.random_tensors import FLOATS, random_bounds, scrambled, spoil_unlisted
from indexcache.contract.target import Target, case, expect, expect_dtype, expect_same, expect_within, threads
from indexcache.ops import index_scores, sparse_attention
from indexcache.ops.backward import kernels_for

Leaves = dict[str, Tensor]


@case
def attention_at_production_shapes(run: Target) -> None:
    shapes = [(64, (), 576, 512, 300), (24, (2,), 256, 256, 200), (9, (3,), 64, 64, 500), (128, (), 512, 512, 100)]
    for number, (heads, groups, head_dim, v_dim, k) in enumerate(shapes[: 1 if run.emulated else None]):
        dtype = FLOATS[1 - number % 2]
        leaves = {"q": torch.randn(1, 2, heads, head_dim), "kv": torch.randn(1, 150, *groups, head_dim)}
        if groups:
            leaves["v"] = torch.randn(1, 150, *groups, v_dim)
        indices = torch.randint(-1, 150, (1, 2, 70 if run.emulated else k))
        _check_attention(run, {name: x.to(dtype) for name, x in leaves.items()}, indices, head_dim**-0.5, v_dim)


@case
def attention_of_random_inputs(run: Target) -> None:
    for rng in run.trials(32):
        batch, queries = rng.choice([1, 2]), rng.choice([1, 2, 2 if run.emulated else 5])
        keys = rng.choice([1, 30, 100])
        groups, head_dim = rng.choice([(), (), (1,), (2,), (3,)]), rng.choice([1, 2, 7, 16, 33, 80])
        heads = math.prod(groups) * rng.choice([1, 2, 3, 4, 9, 13, 16, 33])
        shapes = {"q": (batch, queries, heads, head_dim), "kv": (batch, keys, *groups, head_dim)}
        if rng.random() < 0.5:
            shapes["v"] = (batch, keys, *groups, rng.choice([1, 5, 16, 70]))
        if rng.random() < 0.5:
            shapes["sink"] = (heads,)
        leaves = _in_random_dtypes({name: torch.randn(shape) for name, shape in shapes.items()}, rng)
        lists = (batch, queries, *rng.choice([(), groups]), rng.choice([1, 2, 9, 97, 90 if run.emulated else 400]))
        indices = torch.randint(-1 - keys // 8, keys + 2, lists, dtype=rng.choice([torch.int32, torch.int64]))
        v_dim = rng.choice([None, rng.randint(1, shapes.get("v", shapes["kv"])[-1])])
        _check_attention(run, leaves, scrambled(indices, rng), rng.choice([1, -1, 2]) * head_dim**-0.5, v_dim, rng)


@case
def a_query_without_keys_passes_no_gradient(run: Target) -> None:
    """Nor does a key whose logit overflows to -inf, or a sink that takes everything."""
    kv, indices = torch.tensor([[2.0, 0], [4, 0], [6, -(2.0**100)]]), torch.tensor([[-1, 3], [2, 2], [0, 2]])
    q, sink = torch.tensor([0, 2.0**100]).repeat(3, 2, 1), torch.tensor([-math.inf, 1e4])
    upstream = torch.ones(3, 2, 1), torch.zeros(3, 2)
    leaves = {"q": q, "kv": kv, "sink": sink}
    found = _differentiate(run, sparse_attention, leaves, upstream, indices=indices, scale=1.0, v_dim=1)
    expect(found["q"].abs(), torch.zeros(3, 2, 2))
    expect(found["kv"].abs(), [[1.0, 0], [0, 0], [0, 0]])
    expect(found["sink"].abs(), [0.0, 0])


@case
def scores_at_production_shapes(run: Target) -> None:
    sizes = [(64, (), 400, torch.bfloat16), (32, (), 210, torch.float32), (9, (3,), 90, torch.float16)]
    for heads, groups, keys, dtype in sizes:
        shapes = {"q": (1, 3, heads, 128), "k": (1, 70 if run.emulated else keys, *groups, 128)}
        leaves = {name: _coarse(shape).to(dtype) for name, shape in shapes.items()}
        _check_scores(run, {**leaves, "weights": torch.randn(1, 3, heads)})


@case
def scores_of_random_inputs(run: Target) -> None:
    for rng in run.trials(32):
        batch, queries = rng.choice([1, 2]), rng.choice([1, 2, 2 if run.emulated else 7])
        keys, head_dim = rng.choice([1, 30, 201, 150 if run.emulated else 2300]), rng.choice([1, 2, 7, 16, 33, 80])
        groups = rng.choice([(), (), (1,), (2,), (3,)])
        heads = math.prod(groups) * rng.choice([1, 3, 17] if keys > 1000 else [1, 3, 9, 13, 16, 33, 70])
        leaves = {"q": _coarse((batch, queries, heads, head_dim)), "k": _coarse((batch, keys, *groups, head_dim))}
        leaves["weights"] = torch.randn(batch, queries, heads)
        if rng.random() < 0.5:
            leaves["bias"] = _coarse((batch, queries, heads))
        options = random_bounds(rng, batch, queries, keys)
        if rng.random() < 0.5:
            options["candidates"] = scrambled(_candidates(batch, queries, keys, rng.randint(1, keys)), rng)
        _check_scores(run, _in_random_dtypes(leaves, rng), rng, **options)


@case
def a_score_of_minus_infinity_passes_no_gradient(run: Target) -> None:
    """Whether its key is unseen or an input is not finite, and whatever gradient it is given."""
    nan, inf = math.nan, math.inf
    q, k = torch.tensor([[[2.0]], [[nan]], [[1]]]), torch.tensor([[3.0], [inf], [5], [nan]])
    leaves = {"q": q, "k": k, "weights": torch.tensor([[10.0], [1], [inf]]), "bias": torch.ones(3, 1)}
    upstream = torch.tensor([[1.0, nan, inf, 1], [1, 1, nan, 1], [1, 1, 1, 1]])
    for options in ({}, {"candidates": torch.tensor([[0, 1, 2, -1]] * 3)}):
        found = _differentiate(run, index_scores, leaves, [upstream], ends=torch.tensor([2, 4, 4]), **options)
        expected = {"q": [30.0, 0, 0], "k": [20.0, 0, 0, 0], "weights": [7.0, 0, 0], "bias": [10.0, 0, 0]}
        for name, values in expected.items():
            expect(found[name].flatten(), values)


@case
def attention_keeps_its_bits(run: Target) -> None:
    for leaves, per_head in _two_samples(run, "kv"):
        batch, queries, heads = per_head.shape
        indices = torch.randint(-1, 90, (batch, queries, 20 if run.emulated else 300))
        upstream, leaves["sink"] = [torch.randn_like(leaves["q"]), per_head], torch.randn(heads)
        _check_bits(run, sparse_attention, leaves, upstream, indices=indices, scale=0.2)


@case
def scores_keep_their_bits(run: Target) -> None:
    for leaves, per_head in _two_samples(run, "k"):
        leaves |= {"weights": per_head, "bias": -per_head}
        batch, queries, _ = per_head.shape
        upstream = torch.randn(batch, queries, 90)
        _check_bits(run, index_scores, leaves, [upstream])
        _check_bits(run, index_scores, leaves, [upstream[..., :60]], candidates=_candidates(batch, queries, 90, 60))


def _two_samples(run: Target, keys_name: str) -> Iterator[tuple[Leaves, Tensor]]:
    """Queries and 90 keys, and a number for each head. There are none for the PyTorch backward, whose bits may vary."""
    if not _has_kernels(run) and type(run) is Target:  # a subclass brings kernels of its own
        return
    queries, shapes = 2 if run.emulated else 23, [(6, (2,), FLOATS[0]), (16, (), FLOATS[1]), (32, (), FLOATS[0])]
    for heads, groups, dtype in shapes[: 1 if run.emulated else None]:
        q, keys = torch.randn(2, queries, heads, 24), torch.randn(2, 90, *groups, 24)
        yield {"q": q.to(dtype), keys_name: keys.to(dtype)}, torch.randn(2, queries, heads)


def _check_bits(run: Target, op: Callable[..., Any], leaves: Leaves, upstream: list[Tensor], **options: Any) -> None:
    """The same on every run and any number of threads, and whatever a batch's other samples are."""
    whole = _differentiate(run, op, leaves, upstream, **options)
    for count in [1] if run.emulated else [1, 3, 16]:
        with threads(count):
            for name, again in _differentiate(run, op, leaves, upstream, **options).items():
                expect_same(again, whole[name], f"the gradient of {name} on {count} threads")

    def second_sample(value: Any) -> Any:
        return value[1:] if isinstance(value, Tensor) and value.dim() > 1 else value

    leaves, options = ({name: second_sample(x) for name, x in named.items()} for named in (leaves, options))
    for name, alone in _differentiate(run, op, leaves, [x[1:] for x in upstream], **options).items():
        if name != "sink":  # which is a sum over the batch
            expect_same(alone, whole[name][1:], f"the gradient of {name} for a sample alone")


def _differentiate(
    run: Target, op: Callable[..., Any], inputs: Leaves, upstream: Sequence[Tensor], **options: Any
) -> Leaves:
    """The gradient of each input."""
    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    outputs = run(op, **leaves, **options)

    def backward(*grads: Tensor, backend: str) -> tuple[Tensor, ...]:
        return torch.autograd.grad(outputs, list(leaves.values()), [grad.cpu() for grad in grads])

    fell_back = AssertionError("the PyTorch backward ran, in place of the back end's own")
    forbidden = mock.patch.object(gradients, op.__name__, side_effect=fell_back)
    with forbidden if _has_kernels(run) else contextlib.nullcontext():
        return dict(zip(leaves, run(backward, *upstream), strict=True))


def _has_kernels(run: Target) -> bool:
    return kernels_for(run.backend, run.device, Work(("backward",))) is not gradients


def _check_attention(
    run: Target, leaves: Leaves, indices: Tensor, scale: float, v_dim: int | None, rng: random.Random | None = None
) -> None:
    q, values = leaves["q"], leaves.get("v", leaves["kv"])
    upstream = [torch.randn(*q.shape[:3], v_dim or values.shape[-1]).to(q.dtype), torch.randn(q.shape[:3])]
    expected = gradient_formulas.attention(upstream[0], upstream[1], leaves, indices, scale, v_dim)
    spoil_unlisted(leaves["kv"], indices)
    spoil_unlisted(values, indices)
    if v_dim and "v" in leaves:  # nor may any other column of the values be read
        values[..., v_dim:] = math.nan
    upstream = [scrambled(x, rng) for x in upstream] if rng else upstream
    found = _differentiate(run, sparse_attention, leaves, upstream, indices=indices, scale=scale, v_dim=v_dim)
    _compare(found, expected, leaves)


def _check_scores(run: Target, leaves: Leaves, rng: random.Random | None = None, **options: Tensor) -> None:
    columns = options["candidates"].shape[-1] if "candidates" in options else leaves["k"].shape[1]
    upstream = torch.randn(*leaves["q"].shape[:2], columns)
    upstream[..., 3::7] = 0
    expected = gradient_formulas.scores(upstream, leaves, **options)
    found = _differentiate(run, index_scores, leaves, [scrambled(upstream, rng) if rng else upstream], **options)
    _compare(found, expected, leaves)


def _compare(found: Leaves, expected: dict[str, gradient_formulas.Expected], leaves: Leaves) -> None:
    for name, gradient in found.items():
        try:
            expect_dtype(gradient, leaves[name].dtype)
            expect_within(gradient, *expected[name])
        except AssertionError as error:
            raise AssertionError(f"the gradient of {name}: {error}") from error


def _coarse(shape: tuple[int, ...]) -> Tensor:
    """Quarters, whose dot products are exact in any order, and often 0."""
    return (4 * torch.randn(shape)).round() / 4


def _candidates(batch: int, queries: int, keys: int, count: int) -> Tensor:
    chosen = torch.rand(batch, queries, keys).argsort()[..., :count].sort().values
    return chosen.where(torch.arange(count) < torch.randint(count // 2, 2 * count, (batch, queries, 1)), -1)


def _in_random_dtypes(leaves: Leaves, rng: random.Random) -> Leaves:
    """Mostly one dtype, and with random strides."""
    usual = rng.choice([*FLOATS, torch.bfloat16])
    return {
        name: scrambled(x.to(usual if rng.random() < 0.9 else rng.choice(FLOATS)), rng) for name, x in leaves.items()
    }
