"""The ops at the shapes of the published models, with each contender's distance from the reference."""

import dataclasses
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from indexcache import ops
from indexcache.bench import engines, machine, peers
from indexcache.bench.inputs import AttentionInputs, GroupedInputs, GroupedShape, IndexerInputs, paged
from indexcache.bench.timing import OURS, Case, Contenders, Result, Setting

_COPIES = 4  # sets of inputs to rotate
_JUDGED = 2  # rows that are compared with the reference
_HARD_ROWS: dict[str, Callable[[Tensor], Tensor]] = {
    "ascending": lambda x: x.sort().values,
    "descending": lambda x: x.sort(descending=True).values,
    "constant": torch.ones_like,
    "clustered": lambda x: 1 + x * 2.0**-16,
}
_TINY = GroupedShape(heads=4, groups=2, head_dim=32, keys=1024, top_k=64)
_DENSE_MODELS = (
    GroupedShape(heads=9, groups=3, head_dim=64, keys=8192, top_k=256),  # SmolLM2-135M
    GroupedShape(heads=16, groups=8, head_dim=128, keys=32768, top_k=1024),  # Qwen3-0.6B
)
_FLASH_NEXT = GroupedShape(heads=24, groups=2, head_dim=256, keys=32768, top_k=2048)  # Qwen3.8-Flash-Next


def select_cases(setting: Setting) -> list[Case]:
    if setting.quick:
        return [partial(_select, setting, 8, 8, 1024, 64), partial(_grouped_select, setting, 8, _TINY)]
    rows = 1 if setting.device.type == "cpu" else 32
    sizes = (64 * rows, 32768), (32 * rows, 131072), (1, 32768), (1, 131072)
    latent = [partial(_select, setting, t, heads, s, 2048) for (t, s), heads in itertools.product(sizes, (64, 32))]
    return [*latent, *(partial(_grouped_select, setting, t, shape) for t in (256 * rows, 1) for shape in _DENSE_MODELS)]


def topk_cases(setting: Setting) -> list[Case]:
    sizes = (64, 32768), (16, 131072), (4, 1 << 20), (1, 32768), (1, 1 << 20)
    shapes = [((4, 2048), 64)] if setting.quick else itertools.product(sizes, (512, 1024, 2048))
    return [partial(_topk, setting, rows, keys, k) for (rows, keys), k in shapes]


def attention_cases(setting: Setting) -> list[Case]:
    if setting.quick:
        return [partial(_attention, setting, 8, 8, 512, 1024, 64), partial(_grouped_attention, setting, 8, _TINY)]
    sizes = [*itertools.product((128, 64), (576, 512)), (16, 576), (8, 576)]  # the last are tensor-parallel ranks
    shapes = [(queries, *size) for queries in (64 if setting.device.type == "cpu" else 2048, 1) for size in sizes]
    latent = [partial(_attention, setting, *shape, 32768, 2048) for shape in shapes]
    grouped = itertools.product((512, 1), (*_DENSE_MODELS, _FLASH_NEXT))
    return [*latent, *(partial(_grouped_attention, setting, queries, shape) for queries, shape in grouped)]


def _select(setting: Setting, queries: int, heads: int, keys: int, top_k: int) -> list[Result]:
    inputs = [IndexerInputs.random(setting, queries, heads, keys) for _ in range(_COPIES)]

    def ours(x: IndexerInputs, keys: str = "k") -> Tensor:
        return ops.select(x.q, getattr(x, keys), x.weights, top_k)

    contenders: Contenders = {
        OURS: ours,
        f"{OURS}, FP8 pages": partial(ours, keys="fp8"),
        f"{OURS}, int8 pages": partial(ours, keys="int8"),
        **_on_less(setting, ours, queries),
        "transformers formula": lambda x: peers.select_as_transformers(x.q, x.k, x.weights, top_k),
        "tiled PyTorch": lambda x: peers.select_in_tiles(x.q, x.k, x.weights, top_k),
        **engines.select_peers(setting, top_k),
    }
    if not setting.quick:
        torch.compiler.reset()
        compiled = torch.compile(peers.select_for_the_compiler, dynamic=False)
        contenders["torch.compile"] = lambda x: compiled(x.q, x.k, x.weights, top_k)
    first = inputs[0]
    exact = ops.select(first.q[:_JUDGED], first.k, first.weights[:_JUDGED], top_k, backend="reference")
    shape = f"{queries} x {heads} heads x 128, {keys} keys, k={top_k}"
    result = Result("select", shape, flops=2 * queries * heads * 128 * keys)
    result.moved_bytes = first.k.nbytes if queries == 1 else None
    return setting.contest(result, contenders, inputs, partial(_missed, exact))


def _topk(setting: Setting, rows: int, keys: int, top_k: int) -> list[Result]:
    inputs = [{"random": torch.randn(rows, keys, device=setting.device)} for _ in range(max(_COPIES, 16 // rows))]
    contenders: Contenders = {
        OURS: lambda x: ops.topk(x["random"], top_k),
        "torch.topk": lambda x: x["random"].topk(top_k).indices,
        "torch.topk, unsorted": lambda x: x["random"].topk(top_k, sorted=False).indices,
        **engines.topk_peers(setting, top_k),
    }
    if setting.device.type == "cpu":
        contenders["numpy.argpartition"] = lambda x: x["random"].numpy().argpartition(-top_k)[:, -top_k:]
    exact = ops.topk(inputs[0]["random"][:_JUDGED], top_k, backend="reference")
    result = Result("topk", f"{rows} x {keys}, k={top_k}")
    setting.contest(result, contenders, inputs, partial(_missed, exact))

    for x, (kind, make) in itertools.product(inputs, _HARD_ROWS.items()):
        x[kind] = make(x["random"])
    seconds = setting.race({kind: lambda x, kind=kind: ops.topk(x[kind], top_k) for kind in inputs[0]}, inputs)
    result.figures = {f"{kind} rows against random": seconds[kind] / seconds["random"] for kind in _HARD_ROWS}
    return [result]


def _attention(setting: Setting, queries: int, heads: int, head_dim: int, keys: int, top_k: int) -> list[Result]:
    kv, scale = setting.randn(keys, head_dim), head_dim**-0.5
    fp8 = paged(kv, "fp8_ds_mla" if head_dim == 576 else "fp8_v4")
    inputs = [
        AttentionInputs(setting.randn(queries, heads, head_dim), kv, fp8, ops.topk(setting.randn(queries, keys), top_k))
        for _ in range(max(_COPIES, 16 // queries))
    ]

    def ours(x: AttentionInputs, rows: str = "kv") -> Tensor:
        return ops.sparse_attention(x.q, getattr(x, rows), x.indices, scale=scale, v_dim=512)[0]

    def gather(tile: int, x: AttentionInputs) -> Tensor:
        return peers.attend_by_gathering(x.q, x.kv, x.indices, scale, 512, tile)

    contenders: Contenders = {
        OURS: ours,
        f"{OURS}, FP8 pages": partial(ours, rows="fp8"),
        **_on_less(setting, ours, queries),
        "gather + matmul": partial(gather, queries),
        **({"gather + matmul, tiled": partial(gather, 4)} if queries > 4 else {}),
        **engines.attention_peers(setting, head_dim, scale),
    }
    q, indices = inputs[0].q[:_JUDGED].float(), inputs[0].indices[:_JUDGED]
    exact = ops.sparse_attention(q, kv, indices, scale=scale, v_dim=512, backend="reference")[0]
    result = Result("sparse_attention", f"{queries} x {heads} heads x {head_dim}, k={top_k}")
    result.flops = 2 * queries * heads * (head_dim + 512) * top_k
    return setting.contest(result, contenders, inputs, partial(_relative_error, exact))


def _grouped_select(setting: Setting, queries: int, shape: GroupedShape) -> list[Result]:
    inputs = _grouped_inputs(setting, queries, shape)

    contenders: Contenders = {
        OURS: lambda x: ops.select(x.q, x.k, x.weights, shape.top_k, bias=x.bias),
        "tiled PyTorch": lambda x: peers.select_grouped_in_tiles(x.q, x.k, x.weights, x.bias, shape.top_k),
    }
    result = Result("select", shape.describe(queries), flops=2 * queries * shape.heads * shape.head_dim * shape.keys)
    first = inputs[0]
    q, weights, bias = (x[:_JUDGED] for x in (first.q, first.weights, first.bias))
    exact = ops.select(q, first.k, weights, shape.top_k, bias=bias, backend="reference")
    result.moved_bytes = first.k.nbytes if queries == 1 else None
    return setting.contest(result, contenders, inputs, partial(_missed, exact))


def _grouped_attention(setting: Setting, queries: int, shape: GroupedShape) -> list[Result]:
    inputs, scale = _grouped_inputs(setting, queries, shape), shape.head_dim**-0.5
    if queries == 1:  # one list for each cache would stay in L3
        lists = ops.topk(torch.rand(16, shape.keys, device=setting.device), shape.top_k).split(1)
        inputs = [dataclasses.replace(x, indices=indices) for indices in lists for x in inputs]
    contenders: Contenders = {
        OURS: lambda x: ops.sparse_attention(x.q, x.k, x.indices, v=x.v, scale=scale)[0],
        "gather + SDPA": lambda x: peers.attend_grouped_by_gathering(x.q, x.k, x.v, x.indices, scale),
    }
    first = inputs[0]
    q, indices = first.q[:_JUDGED].float(), first.indices[:_JUDGED]
    exact = ops.sparse_attention(q, first.k, indices, v=first.v, scale=scale, backend="reference")[0]
    result = Result("sparse_attention", shape.describe(queries))
    result.flops = 4 * queries * shape.heads * shape.head_dim * shape.top_k
    result.moved_bytes = 2 * first.k[: shape.top_k].nbytes if queries == 1 else None
    return setting.contest(result, contenders, inputs, partial(_relative_error, exact))


def _grouped_inputs(setting: Setting, queries: int, shape: GroupedShape) -> list[GroupedInputs]:
    """Enough copies for the keys to come from memory, as a model's layers do."""
    key_bytes = shape.keys * shape.groups * shape.head_dim * setting.dtype.itemsize
    copies = 2 if setting.quick else max(2, (128 << 20) // key_bytes)
    return [GroupedInputs.random(setting, queries, shape) for _ in range(copies)]


def _on_less(setting: Setting, ours: Callable[[Any], Tensor], queries: int) -> Contenders:
    """Our prefill on one thread, and on the instruction set that most x86 machines have."""
    sets, contenders = machine.instruction_sets(setting), {}
    if queries > 1 and sets and torch.get_num_threads() > 1:
        contenders[f"{OURS}, one thread"] = partial(machine.on_one_thread, ours)
    if queries > 1 and "avx2" in sets[:-1]:
        contenders[f"{OURS}, AVX2"] = partial(machine.on_instruction_set, "avx2", ours)
    return dict(contenders)


def _relative_error(exact: Tensor, answer: Tensor) -> float:
    return float((answer[: len(exact)] - exact).norm() / exact.norm())


def _missed(exact: Tensor, answer: Any) -> float:
    """The share of the reference's indices that an answer lacks."""
    found = torch.as_tensor(answer)[: len(exact)].int()
    return sum(int((~torch.isin(*rows)).sum()) for rows in zip(exact, found, strict=True)) / exact.numel()
