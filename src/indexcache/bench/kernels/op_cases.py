"""Each op's case at any shape: our variants, the kernels of other libraries, and the reference that judges them."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from indexcache import ops
from indexcache.bench.harness import OURS, Case, Contenders, Result, Setting, relative_error
from indexcache.bench.kernels import library_peers
from indexcache.bench.random_inputs import OpInputs, OpShape, random_lists

_COPIES = 4  # sets of inputs to rotate
_JUDGED = 2  # rows that are compared with the reference


def scores(setting: Setting, shape: OpShape) -> Case:
    case = _indexer(setting, shape, "index_scores", ops.index_scores, relative_error)
    if not shape.groups:
        case.contenders |= library_peers.score_peers(setting)
    if not shape.groups and setting.device.type == "cuda":
        score = partial(ops.index_scores, backend=setting.backend)
        case.contenders[f"{OURS}, FP8 pages and queries"] = lambda x: score(x.q_e4m3, x.fp8, x.weights)
    return case


def select(setting: Setting, shape: OpShape) -> Case:
    case = _indexer(setting, shape, "select", partial(ops.select, top_k=shape.top_k), missed)
    case.result.moved_bytes = case.inputs[0].k.nbytes if shape.queries == 1 else None
    if not shape.groups:
        case.contenders |= library_peers.select_peers(setting, shape.top_k)
    return case


def topk(setting: Setting, rows: int, keys: int, top_k: int) -> Case:
    inputs = [torch.randn(rows, keys, device=setting.device) for _ in range(max(_COPIES, 16 // rows))]
    contenders: Contenders = {
        OURS: lambda x: ops.topk(x, top_k, backend=setting.backend),
        "torch.topk": lambda x: x.topk(top_k, sorted=False).indices,
        **library_peers.topk_peers(setting, top_k),
    }
    exact = ops.topk(inputs[0][:_JUDGED], top_k, backend="reference")
    return Case(Result("topk", f"{rows} x {keys}, k={top_k}"), inputs, contenders, partial(missed, exact))


def attention(setting: Setting, shape: OpShape, lists: Sequence[Tensor] = ()) -> Case:
    """For grouped keys, `lists` [T,K] take the place of random ones."""
    scale, v_dim = shape.head_dim**-0.5, shape.head_dim if shape.groups else 512
    attend = partial(ops.sparse_attention, scale=scale, v_dim=v_dim, backend=setting.backend)
    contenders: Contenders = {OURS: lambda x: attend(x.q, x.k, x.indices, v=x.v)[0]}
    flops = 2 * shape.queries * shape.heads * (shape.head_dim + v_dim) * shape.top_k
    result = Result("sparse_attention", str(shape), flops=flops)
    if shape.groups:
        inputs = copies(setting, shape)
        if shape.queries == 1:  # one list for each cache would stay in L3
            lists = [random_lists(setting, shape) for _ in range(16)]
            result.moved_bytes = 2 * inputs[0].k[: shape.top_k].nbytes
        if lists:
            inputs = [dataclasses.replace(x, indices=indices) for indices in lists for x in inputs]
    else:
        inputs = [OpInputs.random(setting, shape)]
        for _ in range(max(_COPIES, 16 // shape.queries) - 1):  # other queries and lists, over the same cache
            x = dataclasses.replace(inputs[0], q=torch.randn_like(inputs[0].q), indices=random_lists(setting, shape))
            x.fp8 = inputs[0].fp8
            inputs.append(x)
        result.shape = result.shape.replace(f", {shape.keys} keys", "")
        contenders[f"{OURS}, FP8 pages"] = lambda x: attend(x.q, x.fp8, x.indices)[0]
        contenders |= library_peers.attention_peers(setting, shape.head_dim, scale)
    first = inputs[0]
    exact = attend(first.q[:_JUDGED].float(), first.k, first.indices[:_JUDGED], v=first.v, backend="reference")[0]
    return Case(result, inputs, contenders, partial(relative_error, exact))


def _indexer(setting: Setting, shape: OpShape, work: str, op: Callable[..., Tensor], error: Any) -> Case:
    def ours(x: OpInputs, keys: str = "k") -> Tensor:
        return op(x.q, getattr(x, keys), x.weights, bias=x.bias, backend=setting.backend)

    contenders: Contenders = {OURS: ours}
    if not shape.groups:
        contenders |= {f"{OURS}, {name} pages": partial(ours, keys=name.lower()) for name in ("FP8", "int8")}
    inputs = copies(setting, shape)
    first = inputs[0]
    bias = None if first.bias is None else first.bias[:_JUDGED]
    exact = op(first.q[:_JUDGED], first.k, first.weights[:_JUDGED], bias=bias, backend="reference")
    result = Result(work, str(shape), flops=2 * first.q.numel() * shape.keys)
    return Case(result, inputs, contenders, partial(error, exact))


def copies(setting: Setting, shape: OpShape) -> list[OpInputs]:
    """Grouped keys have enough of them to come from memory, as a model's layers do."""
    count = _COPIES
    if shape.groups:
        key_bytes = shape.keys * shape.groups * shape.head_dim * setting.dtype.itemsize
        count = 2 if setting.quick else max(2, (128 << 20) // key_bytes)
    return [OpInputs.random(setting, shape) for _ in range(count)]


def missed(exact: Tensor, answer: Any) -> float:
    """The share of the reference's indices that an answer lacks."""
    found = torch.as_tensor(answer)[: len(exact)].int()
    return sum(int((~torch.isin(*rows)).sum()) for rows in zip(exact, found, strict=True)) / exact.numel()
