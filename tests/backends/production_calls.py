"""Triton's launchers at the published models' shapes. Each call takes an architecture's name."""

from functools import partial
from unittest import mock

import torch

from indexcache.backends.gradients import Outputs
from indexcache.backends.interface import Attention, Indexer, Pooling
from indexcache.backends.triton import backward_launch, launch
from indexcache.cache.keys import Keys

KEYS = 131_072
TOKEN_BYTES = {"fp8": 132, "int8": 132, "mxfp4": 68, "fp8_ds_mla": 656, "fp8_v4": 584, "fp8_v41": 528, "nvfp4_v41": 288}
BF16, FP32, E4M3 = torch.bfloat16, torch.float32, torch.float8_e4m3fn


def empty(*shape, dtype=torch.int32):
    """A meta tensor has no values, so a launcher that read one on the host would fail."""
    return torch.empty(shape, dtype=dtype, device="meta")


def keys(head_dim, format, dtype, queries):
    if format is None:
        return Keys(empty(1, KEYS, head_dim, dtype=dtype))
    pages = empty(40_000, 64, TOKEN_BYTES[format], dtype=torch.uint8)
    return Keys(pages, empty(1, KEYS // 64), empty(1, queries), format)


def score(architecture, heads, format=None, dtype=BF16, int8=False):
    q, weights = empty(1, 64, heads, 128, dtype=dtype), empty(1, 64, heads, dtype=FP32)
    indexer = Indexer(q, keys(128, format, dtype, 64), weights, empty(1, 64), empty(1, 64), int8 or format == "int8")
    launch.score_launch.score(architecture, indexer, empty(1, 64, KEYS, dtype=FP32), arrivals=empty(64))


def topk(architecture):
    launch.topk(architecture, empty(1, 2, KEYS, dtype=FP32), None, empty(1, 2), True, 0, empty(1, 2, 2048))


def attend(architecture, heads, head_dim, k, format=None, dtype=BF16, queries=64):
    q, sink = empty(1, queries, heads, head_dim, dtype=dtype), empty(heads, dtype=FP32) if head_dim == 512 else None
    out, lse = empty(1, queries, heads, 512, dtype=dtype), empty(1, queries, heads, dtype=FP32)
    call = Attention(q, keys(head_dim, format, dtype, queries), empty(1, queries, k), 0.1, sink)
    launch.sparse_attention(architecture, call, out, lse)


def cache(groups, head_dim):
    """As transformers keeps it."""
    return empty(1, groups, KEYS, head_dim, dtype=BF16).transpose(1, 2).squeeze(2)


def score_groups(architecture, heads, groups, head_dim, int8=False, candidates=0):
    q, per_head = empty(1, 64, heads, head_dim, dtype=BF16), empty(1, 64, heads, dtype=FP32)
    k, listed = Keys(cache(groups, head_dim)), empty(1, 64, candidates) if candidates else None
    indexer = Indexer(q, k, per_head, None, empty(1, 64), int8, bias=per_head, candidates=listed)
    launch.index_scores(architecture, indexer, empty(1, 64, indexer.columns, dtype=FP32))


def pool(architecture, heads, groups, head_dim, dtype=BF16, paged=False):
    q, k = empty(1, 64, heads, head_dim, dtype=dtype), Keys(cache(groups, head_dim))
    if paged:
        k = Keys(empty(40_000, 16, groups, head_dim, dtype=BF16), empty(1, KEYS // 16), empty(1, 64))
    launch.pooled_scores(architecture, Pooling(q, k, 0.1, empty(1, 64), empty(1, 64)), empty(1, 64, KEYS, dtype=FP32))


def attend_groups(architecture, heads, groups, head_dim, k):
    q, rows = empty(1, 64, heads, head_dim, dtype=BF16), cache(groups, head_dim)
    call = Attention(q, Keys(rows), empty(1, 64, k), 0.1, None, v=rows)
    launch.sparse_attention(architecture, call, torch.empty_like(q), empty(1, 64, heads, dtype=FP32))


def write(architecture, format, head_dim):
    pages = keys(head_dim, format, BF16, 1).pages
    launch.write_cache(architecture, pages, empty(64, dtype=torch.int64), empty(64, head_dim, dtype=BF16), format, True)


def hadamard(architecture):
    launch.hadamard(architecture, empty(64, 128, dtype=BF16), empty(64, 128, dtype=BF16))


def attention_backward(architecture, heads, groups, head_dim, v_dim):
    q, rows = empty(1, 4, heads, head_dim, dtype=BF16), cache(groups, head_dim)
    outputs = Outputs(empty(1, 4, heads, v_dim, dtype=BF16), empty(1, 4, heads, dtype=FP32))
    call = Attention(q, Keys(rows), empty(1, 4, 2048), 0.1, None, v=rows if groups > 1 else None)
    with mock.patch.object(backward_launch, "architecture", return_value=architecture):
        backward_launch.sparse_attention(outputs, outputs, call)


def scores_backward(architecture, heads, candidates=0, dtype=BF16):
    q, weights = empty(1, 4, heads, 128, dtype=dtype), empty(1, 4, heads, dtype=BF16)
    listed = empty(1, 4, candidates) if candidates else None
    indexer = Indexer(q, Keys(empty(1, 32_768, 128, dtype=dtype)), weights, None, None, False, candidates=listed)
    saved = empty(1, 4, indexer.columns, dtype=FP32)
    with mock.patch.object(backward_launch, "architecture", return_value=architecture):
        backward_launch.index_scores(saved, saved, indexer)


CALLS = {
    "scores, bf16, 64 heads": partial(score, heads=64),
    "scores, bf16, 32 heads": partial(score, heads=32),
    "scores, fp16": partial(score, heads=64, dtype=torch.float16),
    "scores, fp32": partial(score, heads=32, dtype=FP32),
    "scores, int8 from floats": partial(score, heads=64, int8=True),
    "scores, FP8 queries": partial(score, heads=64, format="fp8", dtype=E4M3),
    **{f"scores, {name} pages": partial(score, heads=64, format=name) for name in ("fp8", "mxfp4", "int8")},
    "topk": topk,
    "attention, V3.2, bf16": partial(attend, heads=128, head_dim=576, k=2048),
    "attention, V3.2, FP8 decode": partial(attend, heads=128, head_dim=576, k=2048, format="fp8_ds_mla", queries=1),
    "attention, GLM-5, FP8 prefill": partial(attend, heads=64, head_dim=576, k=2048, format="fp8_ds_mla", queries=1024),
    "attention, GLM-5 over eight devices": partial(attend, heads=8, head_dim=576, k=2048),
    "attention, V4, FP8": partial(attend, heads=64, head_dim=512, k=640, format="fp8_v4"),
    "attention, V4.1, FP8": partial(attend, heads=64, head_dim=512, k=512, format="fp8_v41"),
    "attention, V4.1, FP4": partial(attend, heads=64, head_dim=512, k=512, format="nvfp4_v41"),
    "attention, fp32": partial(attend, heads=64, head_dim=576, k=512, dtype=FP32),
    "groups' scores, Qwen3": partial(score_groups, heads=16, groups=8, head_dim=128),
    "groups' scores, SmolLM2": partial(score_groups, heads=9, groups=3, head_dim=64),
    "groups' scores, int8": partial(score_groups, heads=16, groups=8, head_dim=128, int8=True),
    "groups' scores, 24 heads of 256": partial(score_groups, heads=24, groups=2, head_dim=256),
    "candidates": partial(score_groups, heads=12, groups=1, head_dim=128, candidates=16_384),
    "groups' attention, Qwen3": partial(attend_groups, heads=16, groups=8, head_dim=128, k=512),
    "groups' attention, 24 heads of 256": partial(attend_groups, heads=24, groups=2, head_dim=256, k=2048),
    "write, floats": partial(write, format=None, head_dim=576),
    "write, fp8": partial(write, format="fp8", head_dim=128),
    "write, V3.2": partial(write, format="fp8_ds_mla", head_dim=576),
    "hadamard": hadamard,
    "backward of attention, GLM-5": partial(attention_backward, heads=64, groups=1, head_dim=576, v_dim=512),
    "backward of attention, Qwen3": partial(attention_backward, heads=16, groups=8, head_dim=128, v_dim=128),
    "backward of V3.2's scores": partial(scores_backward, heads=64),
    "backward of listed scores in fp32": partial(scores_backward, heads=32, candidates=2048, dtype=FP32),
    "pooled scores, Llama in pages": partial(pool, heads=32, groups=8, head_dim=128, paged=True),
    "pooled scores, SmolLM2": partial(pool, heads=9, groups=3, head_dim=64),
    "pooled scores, one group of 512": partial(pool, heads=8, groups=1, head_dim=512),
    "pooled scores, fp32": partial(pool, heads=16, groups=8, head_dim=128, dtype=FP32),
}
