"""Compiles what the launcher would run at production shapes, for an architecture that need not be present.

python compile_triton.py ARCHITECTURE [WORD]    prints a line of JSON for each kernel of the cases that hold WORD
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from indexcache.backends.interface import Attention, Indexer
from indexcache.backends.triton import launch
from indexcache.cache.keys import Keys

KEYS = 131_072
TOKEN_BYTES = {"fp8": 132, "int8": 132, "mxfp4": 68, "fp8_ds_mla": 656, "fp8_v4": 584}


def empty(*shape, dtype=torch.int32):
    """A meta tensor has no values, so a launcher that read one on the host would fail."""
    return torch.empty(shape, dtype=dtype, device="meta")


def keys(head_dim, format, dtype, queries):
    if format is None:
        return Keys(empty(1, KEYS, head_dim, dtype=dtype))
    pages = empty(40_000, 64, TOKEN_BYTES[format], dtype=torch.uint8)
    return Keys(pages, empty(8, KEYS // 64), empty(1, queries), format)


def score(architecture, heads, format=None, dtype=torch.bfloat16, int8=False):
    q, weights = empty(1, 64, heads, 128, dtype=dtype), empty(1, 64, heads, dtype=torch.float32)
    indexer = Indexer(q, keys(128, format, dtype, 64), weights, empty(1, 64), empty(1, 64), int8 or format == "int8")
    launch.index_scores(architecture, indexer, empty(1, 64, KEYS, dtype=torch.float32))


def topk(architecture, rows, k, best_first=False):
    scores = empty(1, rows, 4 * KEYS, dtype=torch.float32)
    launch.topk(architecture, scores, None, empty(1, rows), best_first, 0, empty(1, rows, k), rows)


def attend(architecture, heads, head_dim, k, format=None, dtype=torch.bfloat16):
    q, sink = empty(1, 64, heads, head_dim, dtype=dtype), empty(heads, dtype=torch.float32) if head_dim == 512 else None
    out, lse = empty(1, 64, heads, 512, dtype=dtype), empty(1, 64, heads, dtype=torch.float32)
    call = Attention(q, keys(head_dim, format, dtype, 64), empty(1, 64, k), 0.1, sink)
    launch.sparse_attention(architecture, call, out, lse)


def cache(groups, head_dim, dtype):
    """As transformers keeps it."""
    return empty(1, groups, KEYS, head_dim, dtype=dtype).transpose(1, 2).squeeze(2)


def score_groups(architecture, heads, groups, head_dim, dtype=torch.bfloat16, int8=False, candidates=0):
    q, per_head = empty(1, 64, heads, head_dim, dtype=dtype), empty(1, 64, heads, dtype=torch.float32)
    k, listed = Keys(cache(groups, head_dim, dtype)), empty(1, 64, candidates) if candidates else None
    indexer = Indexer(q, k, per_head, None, empty(1, 64), int8, bias=per_head, candidates=listed)
    launch.index_scores(architecture, indexer, empty(1, 64, indexer.columns, dtype=torch.float32))


def attend_groups(architecture, heads, groups, head_dim, k, dtype=torch.bfloat16):
    q, rows = empty(1, 64, heads, head_dim, dtype=dtype), cache(groups, head_dim, dtype)
    call = Attention(q, Keys(rows), empty(1, 64, k), 0.1, None, v=rows)
    launch.sparse_attention(architecture, call, torch.empty_like(q), empty(1, 64, heads, dtype=torch.float32))


CASES = {
    "scores, 64 heads": partial(score, heads=64),
    "scores, 32 heads": partial(score, heads=32),
    "scores, fp16": partial(score, heads=64, dtype=torch.float16),
    "scores, fp32": partial(score, heads=32, dtype=torch.float32),
    "scores, int8 from floats": partial(score, heads=64, int8=True),
    **{f"scores, {name} pages": partial(score, heads=64, format=name) for name in ("fp8", "mxfp4", "int8")},
    "topk, V3.2 prefill": partial(topk, rows=512, k=2048),
    "topk, V4-Pro with one speculative token": partial(topk, rows=2, k=1024),
    "topk, V4-Flash best first": partial(topk, rows=512, k=512, best_first=True),
    "attention, V3.2": partial(attend, heads=128, head_dim=576, k=2048),
    "attention, GLM-5 over eight devices": partial(attend, heads=8, head_dim=576, k=2048),
    "attention, V4": partial(attend, heads=64, head_dim=512, k=640),
    "attention, fp32": partial(attend, heads=64, head_dim=576, k=512, dtype=torch.float32),
    "attention, V3.2 pages": partial(attend, heads=128, head_dim=576, k=2048, format="fp8_ds_mla"),
    "attention, V4 pages": partial(attend, heads=64, head_dim=512, k=640, format="fp8_v4"),
    "grouped scores, Qwen3": partial(score_groups, heads=16, groups=8, head_dim=128),
    "grouped attention, Qwen3": partial(attend_groups, heads=16, groups=8, head_dim=128, k=512),
}
# A kernel takes about two seconds to compile. So without a WORD, these are left to the NVIDIA GPU with the least shared
# memory and to one with asynchronous products.
THOROUGH = ("sm_86", "sm_90")
MORE_CASES = {
    "grouped scores, SmolLM2": partial(score_groups, heads=9, groups=3, head_dim=64),
    "grouped scores, Qwen3 in int8": partial(score_groups, heads=16, groups=8, head_dim=128, int8=True),
    "grouped scores, 24 heads of 256": partial(score_groups, heads=24, groups=2, head_dim=256),
    "grouped scores, candidates": partial(score_groups, heads=12, groups=1, head_dim=128, candidates=16_384),
    "grouped attention, SmolLM2": partial(attend_groups, heads=9, groups=3, head_dim=64, k=256),
    "grouped attention, 24 heads of 256": partial(attend_groups, heads=24, groups=2, head_dim=256, k=2048),
}


def report(case, target, kernel, programs, like, *arguments, **options):
    """Specialises the arguments as a real launch does, since alignment changes the shared memory."""
    backend = make_backend(target)
    bound, kinds, rest = create_function_from_signature(kernel.signature, kernel.params, backend)(*arguments, **options)
    parsed, signature, constants, attributes = kernel._pack_args(backend, options, bound, kinds, rest)[:4]
    built = triton.compile(ASTSource(kernel, signature, constants, attributes), target=target, options=vars(parsed))
    if target.backend == "hip":
        code = built.asm["amdgcn"]
        spilled, registers = (int(re.search(rf"\.{x}: +(\d+)", code)[1]) for x in ("vgpr_spill_count", "vgpr_count"))
    else:
        code = built.asm["ptx"]
        with tempfile.NamedTemporaryFile() as file:
            file.write(built.asm["cubin"])
            file.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        spilled, registers = (int(re.search(rf"{x}:(\d+)", usage)[1]) for x in ("STACK", "REG"))
    matrix = sorted(set(re.findall(r"\b(wgmma\.mma_async|tcgen05\.mma|mma\.sync|v_mfma)", code)))
    sizes = {"shared": built.metadata.shared, "spilled": spilled, "registers": registers}
    print(json.dumps({"case": case, "kernel": kernel.__name__, **sizes, "matrix": matrix}), flush=True)


def main(architecture, word=""):
    is_amd = architecture.startswith("gfx")
    target = GPUTarget("hip", architecture, 64) if is_amd else GPUTarget("cuda", int(architecture[3:]), 32)
    cases = CASES | MORE_CASES if word or architecture in THOROUGH else CASES
    for case, run in cases.items():
        if word in case:
            launch._launch = partial(report, case, target)
            run(architecture)


if __name__ == "__main__":
    main(*sys.argv[1:])
