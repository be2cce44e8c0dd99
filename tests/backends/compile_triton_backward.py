"""Compiles the backward kernels at production shapes, for NVIDIA architectures that need not be present.

python compile_triton_backward.py ARCHITECTURE    prints a line of JSON for each kernel
"""

import json
import re
import sys

import torch
from compile_triton import compile_launch, nvidia_figures
from triton.backends.compiler import GPUTarget

from indexcache.backends.gradients import Outputs
from indexcache.backends.interface import Attention, Indexer
from indexcache.backends.triton import backward_launch
from indexcache.backends.triton.runtime import Plan
from indexcache.cache.keys import Keys

KEYS, QUERIES = 32_768, 4


def empty(*shape, dtype=torch.bfloat16):
    """A meta tensor has no values, so a launcher that read one on the host would fail."""
    return torch.empty(shape, dtype=dtype, device="meta")


def attention(architecture, heads, groups, head_dim, v_dim, dtype=torch.bfloat16):
    rows = empty(1, groups, KEYS, head_dim, dtype=dtype).transpose(1, 2).squeeze(2)
    outputs = Outputs(empty(1, QUERIES, heads, v_dim, dtype=dtype), empty(1, QUERIES, heads, dtype=torch.float32))
    q, indices = empty(1, QUERIES, heads, head_dim, dtype=dtype), empty(1, QUERIES, 2048, dtype=torch.int32)
    call = Attention(q, Keys(rows), indices, 0.1, None, v=rows if groups > 1 else None)
    backward_launch.sparse_attention(architecture, outputs, outputs, call)


def scores(architecture, heads, candidates=None, dtype=torch.bfloat16):
    q, k = empty(1, QUERIES, heads, 128, dtype=dtype), Keys(empty(1, KEYS, 128, dtype=dtype))
    listed = empty(1, QUERIES, candidates, dtype=torch.int32) if candidates else None
    indexer = Indexer(q, k, empty(1, QUERIES, heads), None, None, int8=False, candidates=listed)
    saved = empty(1, QUERIES, indexer.columns, dtype=torch.float32)
    backward_launch.index_scores(architecture, saved, saved, indexer)


CALLS = {
    "attention, GLM-5": lambda architecture: attention(architecture, 64, 1, 576, 512),
    "attention, Qwen3": lambda architecture: attention(architecture, 16, 8, 128, 128),
    "scores, V3.2": lambda architecture: scores(architecture, 64),
    "scores, GLM-5's candidates in fp32": lambda architecture: scores(architecture, 32, 2048, torch.float32),
}


def main(architecture):
    target, seen = GPUTarget("cuda", int(architecture[3:]), 32), set()

    def report(plan, programs, like, *arguments):
        if plan in seen:
            return
        seen.add(plan)
        built = compile_launch(target, plan, arguments)
        atomics = len(re.findall(r"\b(atom|red)\.", built.asm["ptx"]))
        line = {"case": case, "kernel": plan.kernel.__name__, "shared": built.metadata.shared, "atomics": atomics}
        print(json.dumps(line | nvidia_figures(built, plan)), flush=True)

    Plan.launch = report
    for case in CALLS:
        CALLS[case](architecture)


if __name__ == "__main__":
    main(*sys.argv[1:])
