"""A short benchmark of one device's kernels at V3.2's sizes, for `indexcache check --bench` and `indexcache tune`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from indexcache.bench.harness import Case, Result, Setting
from indexcache.bench.kernels import op_cases
from indexcache.bench.random_inputs import OpShape

_MAX_ERROR = 0.2  # several times what FP8 pages and queries cost
# The most telling come first, in case time runs out.
CHECKED = (
    "attention_prefill",
    "scores_prefill",
    "topk_decode",
    "attention_decode",
    "scores_decode",
    "topk_prefill",
    "attention_of_eight_heads",
    "grouped_scores",
)


def cases(setting: Setting) -> dict[str, Callable[[], Case]]:
    prefill = 2 if setting.quick else 1024 if setting.device.type == "cuda" else 32
    keys, many_keys, top_k = (128, 128, 16) if setting.quick else (32768, 131072, 2048)
    attention, scores, topk = (partial(op, setting) for op in (op_cases.attention, op_cases.scores, op_cases.topk))
    return {
        "attention_prefill": lambda: attention(OpShape(prefill, 128, 576, keys, top_k)),
        "attention_decode": lambda: attention(OpShape(1, 128, 576, keys, top_k)),
        "attention_of_eight_heads": lambda: attention(OpShape(prefill, 8, 576, keys, top_k)),
        "glm5_attention_prefill": lambda: attention(OpShape(prefill, 64, 576, keys, top_k)),
        "glm5_attention_decode": lambda: attention(OpShape(1, 64, 576, keys, top_k)),
        "scores_prefill": lambda: scores(OpShape(prefill, 64, 128, keys)),
        "scores_decode": lambda: scores(OpShape(1, 64, 128, many_keys)),
        "grouped_scores": lambda: scores(OpShape(prefill, 16, 128, keys, groups=8)),  # Qwen3's
        "grouped_scores_decode": lambda: scores(OpShape(1, 16, 128, keys, groups=8)),
        "topk_prefill": lambda: topk(max(1, prefill // 4), many_keys, top_k),
        "topk_decode": lambda: topk(1, many_keys, top_k),
    }


def checked(setting: Setting, case: Case) -> Result:
    """Measures the case, and raises if one of our answers is wrong."""
    has_graphs = setting.device.type == "cuda" and setting.backend == "triton"
    for name, run in case.ours().items():
        answer = run(case.inputs[0])
        if not (found := case.error(answer)) <= _MAX_ERROR:
            raise AssertionError(f"{name} has an error of {found:.2g}")
        if has_graphs and not _replayed(partial(run, case.inputs[0])).equal(answer):
            raise AssertionError(f"{name} gives other bits in a CUDA graph")
    return setting.measure(case)


def _replayed(run: Callable[[], Tensor]) -> Tensor:
    """The answer that a CUDA graph of the call gives, the second time that it runs."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        answer = run()
    for _ in range(2):
        answer.zero_()
        graph.replay()
    return answer
