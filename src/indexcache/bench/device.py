"""A short benchmark of one device's kernels, for `indexcache check --bench`, and the calls that `tune` times."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from indexcache import ops
from indexcache.bench import engines
from indexcache.bench.inputs import AttentionInputs, GroupedInputs, GroupedShape, IndexerInputs, paged
from indexcache.bench.timing import OURS, Case, Contenders, Result, Setting

_COPIES = 4  # sets of inputs to rotate
_MAX_ERROR = 0.2  # several times what FP8 pages and queries cost


class Workload(NamedTuple):
    result: Result  # named, and still to be filled
    inputs: Sequence[Any]
    contenders: Contenders
    error: Callable[[Any], float]  # of an answer to the first input, judged by its first row


def cases(setting: Setting, backend: str) -> dict[str, Case]:
    """V3.2's sizes, in prefill and in decode. The most telling come first, in case time runs out."""
    prefill = prefill_queries(setting)
    makers: dict[str, Callable[..., Workload]] = {
        "attention_prefill": partial(attention, queries=prefill, heads=128),
        "scores_prefill": partial(scores, queries=prefill, heads=64),
        "topk_decode": partial(topk, rows=1),
        "attention_decode": partial(attention, queries=1, heads=128),
        "scores_decode": partial(scores, queries=1, heads=64),
        "topk_prefill": partial(topk, rows=max(1, prefill // 4)),
        "attention_of_eight_heads": partial(attention, queries=prefill, heads=8),
        "grouped_scores": partial(grouped_scores, queries=prefill),
    }
    return {name: partial(_measure, setting, backend, make) for name, make in makers.items()}


def prefill_queries(setting: Setting) -> int:
    return 2 if setting.quick else 1024 if setting.device.type == "cuda" else 32


def scores(setting: Setting, backend: str, queries: int, heads: int) -> Workload:
    keys = 128 if setting.quick else 131072 if queries == 1 else 32768
    inputs = [IndexerInputs.random(setting, queries, heads, keys) for _ in range(_COPIES)]
    score = partial(ops.index_scores, backend=backend)
    contenders: Contenders = {
        OURS: lambda x: score(x.q, x.k, x.weights),
        f"{OURS}, FP8 pages": lambda x: score(x.q, x.fp8, x.weights),
        f"{OURS}, int8 pages": lambda x: score(x.q, x.int8, x.weights),
        **engines.score_peers(setting),
    }
    if setting.device.type == "cuda":
        contenders[f"{OURS}, FP8 pages and queries"] = lambda x: score(x.q_e4m3, x.fp8, x.weights)
    first = inputs[0]
    exact = ops.index_scores(first.q[:1], first.k, first.weights[:1], backend="reference")
    result = Result("index_scores", f"{queries} x {heads} heads x 128, {keys} keys", flops=2 * first.q.numel() * keys)
    return Workload(result, inputs, contenders, partial(_relative_error, exact))


def grouped_scores(setting: Setting, backend: str, queries: int) -> Workload:
    shape = GroupedShape(heads=16, groups=8, head_dim=128, keys=128 if setting.quick else 32768, top_k=16)  # Qwen3's
    inputs = [GroupedInputs.random(setting, queries, shape) for _ in range(2)]

    def score(x: GroupedInputs, rows: slice = slice(None), backend: str = backend) -> Tensor:
        return ops.index_scores(x.q[rows], x.k, x.weights[rows], bias=x.bias[rows], backend=backend)

    described = f"{queries} x {shape.heads} heads in {shape.groups} groups x {shape.head_dim}, {shape.keys} keys"
    result = Result("index_scores", described, flops=2 * inputs[0].q.numel() * shape.keys)
    return Workload(result, inputs, {OURS: score}, partial(_relative_error, score(inputs[0], slice(1), "reference")))


def topk(setting: Setting, backend: str, rows: int) -> Workload:
    keys, top_k = (128, 16) if setting.quick else (131072, 2048)
    inputs = [{"random": torch.randn(rows, keys, device=setting.device)} for _ in range(_COPIES)]
    contenders: Contenders = {
        OURS: lambda x: ops.topk(x["random"], top_k, backend=backend),
        "torch.topk": lambda x: x["random"].topk(top_k, sorted=False).indices,
        **engines.topk_peers(setting, top_k),
    }
    exact = ops.topk(inputs[0]["random"][:1], top_k, backend="reference")[0]

    def missed(answer: Tensor) -> float:
        return float((~torch.isin(exact, answer[0].int())).float().mean())

    return Workload(Result("topk", f"{rows} x {keys}, k={top_k}"), inputs, contenders, missed)


def attention(setting: Setting, backend: str, queries: int, heads: int) -> Workload:
    (keys, top_k), scale = (128, 16) if setting.quick else (32768, 2048), 576**-0.5
    kv = setting.randn(keys, 576)
    fp8, inputs = paged(kv, "fp8_ds_mla"), []
    for _ in range(_COPIES):
        indices = torch.rand(queries, keys, device=setting.device).topk(top_k).indices.sort().values.int()
        inputs.append(AttentionInputs(setting.randn(queries, heads, 576), kv, fp8, indices))
    attend = partial(ops.sparse_attention, scale=scale, v_dim=512, backend=backend)
    contenders: Contenders = {
        OURS: lambda x: attend(x.q, x.kv, x.indices)[0],
        f"{OURS}, FP8 pages": lambda x: attend(x.q, x.fp8, x.indices)[0],
        **engines.attention_peers(setting, 576, scale),
    }
    exact = attend(inputs[0].q[:1].float(), kv, inputs[0].indices[:1], backend="reference")[0]
    result = Result("sparse_attention", f"{queries} x {heads} heads x 576, k={top_k}")
    result.flops = 2 * queries * heads * (576 + 512) * top_k
    return Workload(result, inputs, contenders, partial(_relative_error, exact))


def _measure(setting: Setting, backend: str, make: Callable[[Setting, str], Workload]) -> list[Result]:
    """Raises if one of our answers is wrong."""
    result, inputs, contenders, error = make(setting, backend)
    has_graphs = setting.device.type == "cuda" and backend == "triton"
    for name, run in contenders.items():
        if not name.startswith(OURS):
            continue
        answer = run(inputs[0])
        if not (found := error(answer)) <= _MAX_ERROR:
            raise AssertionError(f"{name} has an error of {found:.2g}")
        if has_graphs and not _replayed(partial(run, inputs[0])).equal(answer):
            raise AssertionError(f"{name} gives other bits in a CUDA graph")
    return setting.contest(result, contenders, inputs, error)


def _replayed(run: Callable[[], Tensor]) -> Tensor:
    """The answer that a CUDA graph of the call gives, the second time that it runs."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        answer = run()
    for _ in range(2):
        answer.zero_()
        graph.replay()
    return answer


def _relative_error(exact: Tensor, answer: Tensor) -> float:
    return float((answer[:1] - exact).norm() / exact.norm())
