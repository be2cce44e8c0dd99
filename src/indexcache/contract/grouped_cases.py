"""Cases for grouped keys, separate values, a bias and candidates."""

import math
import random
from typing import Any

import torch
from torch import Tensor

from indexcache import backends
from indexcache.backends.interface import Indexer
from indexcache.cache.keys import Keys
from indexcache.contract import formulas
from indexcache.contract.random_tensors import FLOATS, random_bounds, scrambled, spoil_unlisted
from indexcache.contract.target import Target, case, expect, expect_dtype, expect_same, expect_within, threads
from indexcache.ops import PagedCache, index_scores, select, sparse_attention, write_cache

INF = math.inf


@case
def each_head_reads_its_group(run: Target) -> None:
    q, k = torch.ones(1, 4, 1), torch.tensor([[[1.0], [2]], [[3], [-4]]])
    weights, bias = torch.tensor([[1.0, 10, 100, 1000]]), torch.tensor([[0.0, -2, 0, 5]])
    expect(run(index_scores, q, k, weights), [[2211.0, 33]])
    expect(run(index_scores, q, k, weights, bias=bias), [[7201.0, 1013]])
    v = torch.tensor([[[10.0], [20]], [[30], [40]]])
    for indices, values in (([[0, 1]], [20.0, 20, 30, 30]), ([[[1, -1], [-1, 0]]], [30.0, 30, 20, 20])):
        expect(run(sparse_attention, 0 * q, k, torch.tensor(indices), v=v, scale=1.0)[0].flatten(), values)


@case
def a_bad_number_in_any_group_or_bias_hides_the_score(run: Target) -> None:
    for bad in (math.nan, INF, -INF):
        q, k, bias = torch.ones(2, 4, 3), torch.ones(3, 2, 3), torch.zeros(2, 4)
        k[1, 1, 2] = bias[1, 0] = bad
        for int8 in (False, True):
            found = run(index_scores, q, k, torch.ones(2, 4), bias=bias, int8=int8)
            expect(found.nan_to_num(0, 0, -1).sign(), [[1.0, -1, 1], [-1, -1, -1]])


@case
def candidates_are_columns_of_the_keys(run: Target) -> None:
    q, k, weights = torch.ones(2, 1, 1), torch.tensor([9.0, 5, math.nan, 5, 7, 9])[:, None], torch.ones(2, 1)
    options = {"candidates": torch.tensor([[1, 3, 4, -1], [0, 2, 3, 5]]), "ends": torch.tensor([6, 5])}
    expect(run(index_scores, q, k, weights, **options), [[5.0, 5, 7, -INF], [9, -INF, 5, -INF]])
    expect(run(select, q, k, weights, 2, **options), [[1, 4], [0, 3]])
    expect(run(select, q, k, weights, 3, order="score", offset=10, **options), [[14, 11, 13], [10, 13, -1]])


@case
def an_unchecked_candidate_is_no_address(run: Target) -> None:
    """Only the CPU checks their values, so this calls the kernels as an accelerator would."""
    q, k, weights = torch.ones(1, 1, 1, 1), torch.tensor([1.0, 2, 3]).view(1, 3, 1), torch.ones(1, 1, 1)
    candidates = torch.tensor([[[2, -1, 3, 2**32, -(2**32) + 1, 0, -7, 2**31 - 1, 2]]])
    q, k, weights, candidates = map(run.place, (q, k, weights, candidates))
    indexer = Indexer(q, Keys(k), weights, starts=None, ends=None, int8=False, candidates=candidates)
    kernels = backends.choose(run.backend, run.device)
    scores, chosen = q.new_zeros(1, 1, 9), q.new_zeros((1, 1, 4), dtype=torch.int32)
    kernels.index_scores(indexer, scores)
    kernels.select(indexer, False, 0, chosen)
    expect(scores.cpu().flatten(), [3.0, -INF, -INF, -INF, -INF, 1, -INF, -INF, 3])
    expect(chosen.cpu().flatten(), [2, 0, 2, -1])


@case
def random_scores(run: Target) -> None:
    for rng in run.trials(48):
        q, k, weights, options = _random_indexer(run, rng)
        found = run(index_scores, *(scrambled(x, rng) for x in (q, k, weights)), **options)
        expect_dtype(found, torch.float32)
        expect_within(found, *formulas.scores(q, k, weights, **options))
        _check_the_rest(run, rng, (q, k, weights), options, found)


@case
def random_int8_scores(run: Target) -> None:
    for rng in run.trials(32):
        q, k, weights, options = _random_indexer(run, rng)
        k[:, 0] = 0
        bias = options.pop("bias", None)
        if bias is not None:
            bias = bias.float() * rng.choice([1, 1, 30, 1e-42, 1e30])
        exact = formulas.int8_scores(q, k, weights, bias)
        exact = exact.where(formulas.visible(exact, **options), -INF)
        options |= {"bias": bias, "int8": True}
        expect_same(run(index_scores, q, scrambled(k, rng), weights, **options), exact)
        _check_the_rest(run, rng, (q, k, weights), options, exact)


@case
def int8_scores_follow_a_bias_of_any_size(run: Target) -> None:
    """Also for keys that are tiny beside it, and where every total is at its limit."""
    q, weights = torch.ones(4, 6, 16), torch.ones(4, 6)
    k = torch.tensor([1.0, -1, 0, 1e-6]).view(4, 1, 1).expand(4, 2, 16)
    bias = torch.tensor([8.0, -8, 1e4, -1e4])[:, None].expand(4, 6)
    exact = formulas.scores(q[None], k[None], weights[None], bias=bias[None])[0][0]
    torch.testing.assert_close(run(index_scores, q, k, weights, bias=bias, int8=True), exact.float(), rtol=1e-3, atol=0)


@case
def random_attention(run: Target) -> None:
    for rng in run.trials(48):
        batch, queries, keys = rng.choice([1, 2]), rng.choice([1, 2, 3 if run.emulated else 21]), rng.choice([1, 400])
        groups, head_dim, dtype = rng.choice([1, 2, 3]), rng.choice([1, 7, 33, 64, 128]), rng.choice(FLOATS)
        heads, v_width = groups * rng.choice([1, 2, 3, 5, 12, 16, 20]), rng.choice([1, 24, 70, head_dim, head_dim])
        q, k = torch.randn(batch, queries, heads, head_dim).to(dtype), _cache(batch, keys, groups, head_dim, dtype)
        v = _cache(batch, keys, groups, v_width, rng.choice([dtype, dtype, *FLOATS])) if rng.random() < 0.8 else None
        lists = (batch, queries, *rng.choice([(), (groups,)]), rng.choice([1, 9, 257, 600]))
        indices = torch.randint(-1 - keys // 8, keys + 2, lists, dtype=rng.choice([torch.int32, torch.int64]))
        indices = indices.sort().values if rng.random() < 0.5 else indices
        options: dict[str, Any] = {"scale": head_dim**-0.5, "sink": rng.choice([None, torch.randn(heads)])}
        options["v_dim"] = rng.choice([None, rng.randint(1, head_dim if v is None else v_width)])
        out, lse, out_margin, lse_margin = formulas.attention(q, k, indices, v=v, **options)

        stored = [k] if v is None else [k, v]
        for rows in stored:
            spoil_unlisted(rows, indices)
        inputs = (scrambled(x, rng) for x in (q, k, indices))
        found = run(sparse_attention, *inputs, v=None if v is None else scrambled(v, rng), **options)
        expect_dtype(found[0], dtype)
        expect_within(found[0], out, out_margin)
        expect_within(found[1], lse, lse_margin)

        k_pages, *v_pages = _paged(run, rng, *stored)
        past_the_keys = indices.where(indices < keys, -1)
        paged = run(sparse_attention, q, k_pages, past_the_keys, v=v_pages[0] if v_pages else None, **options)
        expect_same(paged[0], found[0])


@case
def a_row_keeps_its_bits(run: Target) -> None:
    """In prefill and in decode, whatever the keys around its own and the number of threads."""
    shapes = [(2, 2, 128, torch.float32), (3, 3, 64, torch.bfloat16), (2, 12, 40, torch.float32)]
    queries, keys, top_k = (3, 600, 530) if run.emulated else (70, 2500, 600)
    for groups, per_group, head_dim, dtype in shapes[1:2] if run.emulated else shapes:
        q = torch.randn(1, queries, groups * per_group, head_dim).to(dtype)
        k, v = (_cache(1, keys, groups, head_dim, dtype) for _ in range(2))
        weights, bias = torch.randn(2, *q.shape[:-1])
        scores, indices = run(index_scores, q, k, weights, bias=bias), run(select, q, k, weights, top_k, bias=bias)
        out, lse = run(sparse_attention, q, k, indices, v=v, scale=0.2)
        for count, rows in ((1, slice(0, 1)), (2, slice(2, 3)), (5, slice(1, 6))):
            with threads(count):
                q_part, options = q[:, rows], {"weights": weights[:, rows], "bias": bias[:, rows]}
                expect_same(run(index_scores, q_part, k[:, 13:377], **options), scores[:, rows, 13:377])
                expect_same(run(select, q_part, k, top_k=top_k, **options), indices[:, rows])
                found = run(sparse_attention, q_part, k, indices[:, rows], v=v, scale=0.2)
            expect_same(found[0], out[:, rows])
            expect_same(found[1], lse[:, rows])


@case
def empty_inputs(run: Target) -> None:
    for batch, queries, keys, listed in ((0, 3, 5, 2), (2, 0, 5, 2), (2, 3, 0, 2), (2, 3, 5, 0)):
        q, k, weights = torch.ones(batch, queries, 4, 3), torch.ones(batch, keys, 2, 3), torch.ones(batch, queries, 4)
        none = torch.full((batch, queries, listed), -1)
        expect(run(index_scores, q, k, weights, candidates=none), torch.full(none.shape, -INF))
        expect(run(select, q, k, weights, 4, candidates=none), torch.full((batch, queries, 4), -1, dtype=torch.int32))
        expect(run(sparse_attention, q, k, none, v=k[..., :2], scale=1.0)[0], torch.zeros(batch, queries, 4, 2))


def _cache(batch: int, keys: int, groups: int, head_dim: int, dtype: torch.dtype) -> Tensor:
    """[B,S,G,D] as transformers keeps it: the start of a longer buffer [B,G,*,D]."""
    return torch.randn(batch, groups, keys + 3, head_dim).to(dtype)[:, :, :keys].transpose(1, 2)


def _random_indexer(run: Target, rng: random.Random) -> tuple[Tensor, Tensor, Tensor, dict[str, Any]]:
    batch, queries, keys = rng.choice([1, 2]), rng.choice([1, 2, 3 if run.emulated else 40]), rng.choice([1, 49, 300])
    groups, head_dim, dtype = rng.choice([1, 2, 3]), rng.choice([1, 7, 33, 64, 128]), rng.choice(FLOATS)
    q = torch.randn(batch, queries, groups * rng.choice([1, 2, 3, 4, 7, 12]), head_dim).to(dtype)
    options = random_bounds(rng, batch, queries, keys)
    if rng.random() < 0.7:
        options["bias"] = scrambled(torch.randn(q.shape[:-1]).mul(head_dim**0.5).to(rng.choice(FLOATS)), rng)
    return q, _cache(batch, keys, groups, head_dim, dtype), torch.randn(q.shape[:-1]), options


def _check_the_rest(
    run: Target, rng: random.Random, inputs: tuple[Tensor, Tensor, Tensor], options: dict[str, Any], full: Tensor
) -> None:
    """Given the scores of a full scan: candidates and pages change no bit, and `select` is exactly the top-k."""
    q, k, weights = inputs
    batch, queries, keys = full.shape
    candidates = _random_candidates(rng, batch, queries, keys, count=rng.choice([1, 20, 200]))
    stored = _paged(run, rng, k)[0] if rng.random() < 0.5 else k
    listed = run(index_scores, q, stored, weights, candidates=scrambled(candidates, rng), **options)
    expect_same(listed, full.gather(-1, candidates.clamp_min(0).long()).where(candidates >= 0, -INF))

    top_k, order, offset = rng.choice([1, 8, 100]), rng.choice(["position", "score"]), rng.choice([0, 5])
    if rng.random() < 0.5:
        full = full.where((candidates[..., None] == torch.arange(keys)).any(-2), -INF)
        options = options | {"candidates": candidates}
    found = run(select, q, stored, weights, top_k, order=order, offset=offset, **options)
    expect(found, formulas.topk(full, top_k, order, offset))


def _random_candidates(rng: random.Random, batch: int, queries: int, keys: int, count: int) -> Tensor:
    """Rows of any length, scattered or in runs."""
    candidates = torch.full((batch, queries, count), -1, dtype=rng.choice([torch.int32, torch.int64]))
    for row in candidates.flatten(0, 1):
        priority = torch.rand(keys)[torch.arange(keys) // rng.choice([1, 8, 64])]
        columns = priority.argsort(stable=True)[: rng.choice([count, rng.randint(0, count)])]
        row[: len(columns)] = columns.sort().values
    return candidates


def _paged(run: Target, rng: random.Random, *tensors: Tensor) -> list[PagedCache]:
    """Each tensor [B,S,G,*] in shuffled pages, under one table. The unused slots hold NaN."""
    (batch, keys), tokens = tensors[0].shape[:2], rng.choice([1, 3, 16, 100])
    columns, positions = -(-keys // tokens), torch.arange(keys)
    table = torch.randperm(batch * columns + 1)[1:].view(batch, columns)
    slots = table[:, positions // tokens] * tokens + positions % tokens
    caches = []
    for rows in tensors:
        pages = torch.full((table.numel() + 1, tokens, *rows.shape[2:]), math.nan, dtype=rows.dtype)
        pages = run.place(scrambled(pages, rng))
        write_cache(pages, run.place(slots), run.place(rows))
        caches.append(PagedCache(pages, table))
    return caches
