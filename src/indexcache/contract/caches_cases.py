"""Cases for paged and quantised caches, and for the int8 mode."""

import math
import random
import struct
from typing import Any

import torch
from torch import Tensor

from indexcache.cache.formats import FORMATS
from indexcache.contract import formulas
from indexcache.contract.random_tensors import FLOATS, random_bounds, scrambled
from indexcache.contract.target import Target, case, expect, expect_same, expect_within, threads
from indexcache.ops import PagedCache, index_scores, select, sparse_attention, write_cache

_FIRST_PAGE = torch.zeros(1, 1, dtype=torch.int32)
_ATTENTION_ROWS = ("fp8_ds_mla", 576), ("fp8_v4", 512), (None, 40), ("fp8_v41", 512), ("nvfp4_v41", 512)


@case
def fp8_page_layout(run: Target) -> None:
    cache = _one_page(b"\x38" * 256 + struct.pack("<2f", 0.5, 2), 2, "fp8")
    for dtype in FLOATS:
        expect(run(index_scores, torch.ones(1, 1, 128, dtype=dtype), cache, torch.ones(1, 1)), [[64.0, 256]])


@case
def fp8_scales_are_read_as_they_are(run: Target) -> None:
    cache = _one_page(b"\x40\x40\xc0\x40\x40" + struct.pack("<5f", 0.3, -0.5, -0.5, math.nan, math.inf), 5, "fp8")
    for dtype in FLOATS:
        found = run(index_scores, torch.ones(1, 1, 1, dtype=dtype), cache, torch.ones(1, 1))
        expect(found, [[0.6, 0, 1, -math.inf, -math.inf]])


@case
def every_e4m3_code(run: Target) -> None:
    values = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    expect(values[[0x38, 0x7E, 0x7F, 0xFF]], [1, 448, math.nan, math.nan])
    cache = _one_page(bytes(range(256)) + struct.pack("<f", 1) * 256, 256, "fp8")
    for dtype in FLOATS:
        found = run(index_scores, torch.tensor([[[1], [-1]]], dtype=dtype), cache, torch.tensor([[1.0, -1]]))
        expect(found[0], values.nan_to_num(-math.inf))


@case
def mxfp4_page_layout(run: Target) -> None:
    codes = bytes.fromhex("1032547698badcfe") * 4
    cache = _one_page(codes * 2 + bytes([128, 126, 127, 255]), 2, "mxfp4")
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    columns = torch.tensor([1, 14, 39, 56]) if run.emulated else torch.arange(64)
    expected = torch.cat([values, -values]).repeat(4) * torch.tensor([2, 0.5]).repeat_interleave(32)
    for dtype in FLOATS[:2]:
        q = torch.stack([torch.eye(64), -torch.eye(64)], 1).to(dtype)[columns]
        found = run(index_scores, q, cache, torch.tensor([1.0, -1]).expand(len(q), 2))
        expect(found, torch.stack([expected[columns], torch.full((len(q),), -math.inf)], 1))


@case
def attention_page_layouts(run: Target) -> None:
    """With one selected key, the output is that key's row."""
    rotary = b"\xa0\x40" * 64  # 5 in bf16
    mla = bytes(656) + b"\x40" * 512 + struct.pack("<4f", 1, 0.5, 3, -2) + rotary
    v4 = bytes(576) + b"\x40" * 448 + rotary + bytes(8) + bytes([127, 128, 126, 130, 127, 125, 129, 255])
    layouts = (mla, "fp8_ds_mla", 128, [2, 1, 6, -4]), (v4, "fp8_v4", 64, [2, 4, 1, 16, 2, 0.5, 8])
    for page, format, group, values in layouts:
        row = torch.cat([torch.tensor(values).repeat_interleave(group), torch.full((64,), 5.0)])
        for dtype in FLOATS:
            q = torch.zeros(1, 1, len(row), dtype=dtype)
            out, _ = run(sparse_attention, q, _one_page(page, 2, format), torch.tensor([[1]]), scale=1.0)
            expect(out[0, 0], row.to(dtype))


@case
def v41_page_layouts(run: Target) -> None:
    """Each token's scales follow its own codes. 2^-127 is a scale that a GPU might flush to zero."""
    exponents, grid = [0, *range(120, 135)], torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    powers = torch.exp2(torch.tensor(exponents).double() - 127)
    fp8 = b"\x78" * 512 + bytes(exponents), 256 * powers.repeat_interleave(32)
    scales = torch.arange(1, 126, 4, dtype=torch.uint8)
    values = torch.cat([grid, -grid]) * scales.view(torch.float8_e4m3fn).float()[:, None]
    fp4 = bytes.fromhex("1032547698badcfe") * 32 + bytes(scales.tolist()), values.flatten()
    for format, (token, row) in (("fp8_v41", fp8), ("nvfp4_v41", fp4)):
        cache = _one_page(b"\xff" * len(token) + token, 2, format)
        for dtype in FLOATS[:2]:
            out, _ = run(sparse_attention, torch.zeros(1, 1, 512, dtype=dtype), cache, torch.tensor([[1]]), scale=1.0)
            expect(out[0, 0], row.to(dtype))


@case
def fp8_queries(run: Target) -> None:
    """FP8 matrix instructions keep about 14 bits of a sum, so the margin is that much wider."""
    if run.device.type == "mps":
        return  # it has no such dtype
    for number, rng in enumerate(run.trials(6)):
        format, heads, head_dim = ("fp8", "fp8", None)[number % 3], rng.choice([5, 64]), rng.choice([40, 128])
        cache, rows, shape = _random_cache(run, rng, format, head_dim, 70, torch.bfloat16)
        q, weights = torch.randn(*shape, heads, head_dim).to(torch.float8_e4m3fn), torch.randn(*shape, heads)
        found = run(index_scores, q, cache, weights)[..., :70]
        exact, margin = formulas.scores(_singly(q), rows[:, :70], _singly(weights))
        expect_within(_singly(found), exact, 1024 * margin if format else margin)
        expect(run(select, q, cache, weights, 9, ends=torch.full(shape, 70)), formulas.topk(found, 9))

    cache = _one_page(b"\x40\x40\xc0\x7f" + struct.pack("<4f", 0.3, -0.5, -0.5, 1), 4, "fp8")
    q = torch.tensor([1, math.nan]).view(2, 1, 1).to(torch.float8_e4m3fn)
    expect(run(index_scores, q, cache, torch.ones(2, 1)), [[0.6, 0, 1, -math.inf], [-math.inf] * 4])


@case
def pages_and_requests_out_of_range_do_not_exist(run: Target) -> None:
    pages = torch.tensor([1.0, 2]).view(2, 1, 1)
    table, requests = torch.tensor([[1, -1, 2, 0, 2**32, -(2**32)]]), torch.tensor([0, -1, 1, 2**32])
    cache, q = PagedCache(pages, table, requests=requests), torch.ones(4, 1, 1)
    for int8 in (False, True):
        expect(run(select, q, cache, torch.ones(4, 1), 3, order="score", int8=int8), [[0, 3, -1]] + [[-1] * 3] * 3)
    expect(run(sparse_attention, 0 * q, cache, torch.arange(7).expand(4, -1), scale=1.0)[0].flatten(), [1.5, 0, 0, 0])


@case
def the_last_row_for_a_slot_is_written_whole(run: Target) -> None:
    for format, width in ((None, 128), ("fp8", 132)):
        for slots in (torch.tensor([1, 1, -1]), torch.randint(-1, 64, (512,))):
            values = torch.randn(len(slots), 128) * torch.randn(len(slots), 1).mul(3).exp()
            last = {slot: row for row, slot in enumerate(slots.tolist()) if slot >= 0}
            found, expected = run.place(torch.zeros(2, 4, 16, width, dtype=torch.uint8 if format else torch.float32))
            with threads(3):
                write_cache(found, run.place(slots), run.place(values), format=format)
            distinct, rows = torch.tensor(list(last)), values[list(last.values())]
            write_cache(expected, run.place(distinct), run.place(rows), format=format)
            expect_same(found, expected)
    pages = PagedCache(found, torch.arange(4)[None], "fp8")
    expect(run(index_scores, torch.ones(1, 1, 128), pages, torch.ones(1, 1)).isfinite().all(), True)


@case
def random_indexer_caches(run: Target) -> None:
    for number, rng in enumerate(run.trials(48)):
        format = ("fp8", "mxfp4", None)[number % 3]
        heads, head_dim = rng.choice([1, 9, 32]), rng.choice([32, 96, 128] if format == "mxfp4" else [3, 40, 128])
        dtype, keys = rng.choice([torch.bfloat16, *FLOATS]), rng.choice([5, 130, 700])
        cache, rows, shape = _random_cache(run, rng, format, head_dim, keys, dtype)
        q, weights = torch.randn(*shape, heads, head_dim).to(dtype), torch.randn(*shape, heads)
        bounds = random_bounds(rng, *shape, keys)
        found = run(index_scores, q, cache, weights, **bounds)
        exact, margin = (x.view(found.shape) for x in formulas.scores(_singly(q), rows, _singly(weights)))
        expect_within(found, exact.where(formulas.visible(exact, **bounds) & exact.isfinite(), -math.inf), margin)
        expect(run(select, q, cache, weights, 20, **bounds), formulas.topk(found, 20))
        if format is None:  # where a key lies does not change its bits
            plain = run(index_scores, _singly(q), rows.to(dtype), _singly(weights)).view(found.shape)
            expect_same(found, plain.where(found.isfinite(), -math.inf))


@case
def a_bias_and_candidates_go_with_every_format(run: Target) -> None:
    for number, rng in enumerate(run.trials(12)):
        format, dtype = ("fp8", "mxfp4", "int8")[number % 3], rng.choice(FLOATS[:2])
        cache, rows, shape = _random_cache(run, rng, format, 32, 70, dtype)
        q, weights, bias = torch.randn(*shape, 3, 32).to(dtype), torch.randn(*shape, 3), 3 * torch.randn(*shape, 3)
        found = run(index_scores, q, cache, weights, bias=bias)[..., :70]
        exact, margin = formulas.scores(_singly(q), rows[:, :70], _singly(weights), _singly(bias))
        rounding = 0.5 * _singly(weights).abs().sum(-1, keepdim=True) if format == "int8" else 0  # of q's codes
        expect_within(_singly(found), exact, margin + rounding)
        listed = run(index_scores, q, cache, weights, bias=bias, candidates=torch.arange(1, 70, 3).expand(*shape, -1))
        expect_same(listed, found[..., 1::3])


@case
def random_attention_caches(run: Target) -> None:
    for number, rng in enumerate(run.trials(24)):
        format, head_dim = _ATTENTION_ROWS[number % len(_ATTENTION_ROWS)]
        dtype, keys = rng.choice([torch.bfloat16, *FLOATS]), rng.choice([5, 300])
        cache, rows, shape = _random_cache(run, rng, format, head_dim, keys, dtype)
        q = torch.randn(*shape, rng.choice([1, 20]), head_dim).to(dtype)
        indices = torch.randint(-2, keys, (*shape, rng.choice([3, 270])))
        options: dict[str, Any] = {"scale": head_dim**-0.5, "v_dim": rng.choice([None, head_dim - 24])}
        out, lse = run(sparse_attention, q, cache, indices, **options)
        exact = formulas.attention(_singly(q), rows.nan_to_num(0), _singly(indices), **options)
        expect_within(_singly(out), exact[0], exact[2])
        expect_within(_singly(lse), exact[1], exact[3])
        if format is None:
            plain = run(sparse_attention, _singly(q), rows.to(dtype), _singly(indices), **options)
            expect_same(_singly(out), plain[0])


@case
def int8_scores_have_the_same_bits_everywhere(run: Target) -> None:
    for rng in run.trials(40):
        heads, head_dim, keys = rng.choice([1, 7, 64, 130]), rng.choice([1, 5, 40, 128, 208]), rng.choice([3, 200])
        magnitudes = [1, 1, 1, 1e-3] if (dtype := rng.choice(FLOATS)) == torch.float16 else [1, 1e-12, 1e-42, 1e15]
        q = torch.randn(2, 3, heads, head_dim).mul(rng.choice(magnitudes)).to(dtype)
        k = torch.randn(2, keys, head_dim).mul(rng.choice(magnitudes)).to(dtype)
        weights = torch.randn(2, 3, heads) * rng.choice(magnitudes)
        q[0, 1, 0, -1], k[1, 2, 0], weights[1, 0, -1] = rng.choices([math.nan, math.inf, -math.inf, 0], k=3)
        k[0, 1] = q[0, 0, 0] = 0
        expected = formulas.int8_scores(q, k, weights)
        inputs = [scrambled(x, rng) for x in (q, k, weights)]
        expect_same(run(index_scores, *inputs, int8=True), expected)
        pages = run.place(torch.zeros(2, keys, head_dim + 4, dtype=torch.uint8))
        write_cache(pages, run.place(torch.arange(2 * keys).view(2, -1)), run.place(k), format="int8")
        cache = PagedCache(pages, torch.tensor([[0], [1]]), "int8")
        expect(run(select, q, cache, weights, 9, order="score"), formulas.topk(expected, 9, "score"))


@case
def int8_totals_do_not_overflow(run: Target) -> None:
    for heads, head_dim in ((1, 1024), (2, 128), (64, 128), (512, 129)):
        q, k = torch.ones(2, heads, head_dim), torch.tensor([[1.0], [-1]]).expand(2, head_dim)
        weights = torch.tensor([[1.0], [-1]]).expand(2, heads)
        found = run(index_scores, q, k, weights, int8=True)
        expect_same(found, formulas.int8_scores(q[None], k[None], weights[None])[0])
        torch.testing.assert_close(found, torch.tensor([[1.0, 0], [-1, 0]]) * heads * head_dim, rtol=1e-4, atol=0)


def _one_page(content: bytes, tokens: int, format: str) -> PagedCache:
    return PagedCache(torch.tensor(list(content), dtype=torch.uint8).view(1, tokens, -1), _FIRST_PAGE, format)


def _singly(x: Tensor) -> Tensor:
    """Each query as a batch row of its own."""
    return x.flatten(0, 1)[:, None]


def _random_cache(
    run: Target, rng: random.Random, format: str | None, head_dim: int, keys: int, dtype: torch.dtype
) -> tuple[PagedCache, Tensor, tuple[int, int]]:
    """A cache whose unused bytes read as NaN, the rows [B*T,S,D] that each query finds in it, and (B, T)."""
    tokens = rng.choice([1, 3, 16, 64, 100])
    columns = -(-keys // tokens)
    table = torch.randperm(3 * columns + 2, dtype=rng.choice([torch.int32, torch.int64]))[2:].view(3, columns)
    width = head_dim if format is None else next(n for n in range(1000) if FORMATS[format].head_dim(n) == head_dim)
    room = torch.full((table.numel() + 2, tokens * width + rng.choice([0, 1, 64])), 255 if format else math.nan)
    pages = run.place(room.to(torch.uint8 if format else dtype))[:, : tokens * width].unflatten(1, (tokens, width))

    positions = torch.arange(columns * tokens)
    slots = table[:, positions // tokens] * tokens + positions % tokens
    values = torch.randn(3, keys, head_dim) * (0.25 + torch.rand(3, keys, 1))
    write_cache(pages, run.place(slots[:, :keys]), run.place(values), format=format, ue8m0=rng.random() < 0.5)
    rows = pages.cpu() if format is None else FORMATS[format].decode(*FORMATS[format].split(pages.cpu()))
    rows = rows.flatten(0, 1)[slots]
    rounding = values.abs().amax(-1, keepdim=True) / (3 if "fp4" in str(format) else 15)
    expect_within(rows[:, :keys], values.double(), rounding)

    if rng.random() < 0.4:
        return PagedCache(pages, table, format), rows.repeat_interleave(2, 0), (3, 2)
    # A prefill, a decode step, speculative rows, and more of the first request.
    requests = torch.tensor([2] * (3 if run.emulated else 21) + [0] + [1] * 3 + [2])
    return PagedCache(pages, scrambled(table, rng), format, requests), rows[requests], (1, len(requests))
