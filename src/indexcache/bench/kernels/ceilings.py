"""The host's ceilings: a matrix product, reading memory, and the bare multiply-adds of its instruction sets."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch

from indexcache.backends import cpu, cpu_layer, native
from indexcache.bench.harness import MM, Contenders, Result, Setting


def machine(setting: Setting) -> Iterator[Result]:
    product, flops = setting.matmul()
    yield Result("matmul", f"{len(product(None))}^3", setting.race({MM: product}), flops)

    sets, matrix = instruction_sets(setting), torch.ones(64 if setting.quick else 65536, 4096, device=setting.device)
    readers: Contenders = {"torch.sum": lambda _: matrix.sum()}
    if sets:
        out = matrix.new_empty(len(matrix))
        readers["matrix times vector"] = lambda _: cpu_layer.pack_linear(matrix[0], matrix, None, out)()
    yield Result("reading memory", f"{matrix.nbytes >> 20} MiB", setting.race(readers), moved_bytes=matrix.nbytes)
    if not sets:
        return

    rounds, best = 1000 if setting.quick else 2_000_000, native.instruction_set()
    kinds = [(best, "fp32", 4), (best, "bf16", 2), (best, "int8", 1)]
    if "avx2" in sets and best != "avx2":
        kinds.append(("avx2", "fp32", 4))
    for name, kind, size in kinds:
        run = on_instruction_set(name, partial(cpu.peak_flops, size))
        if flops := run(rounds):
            seconds = setting.race({"bare multiply-adds": run}, [rounds])
            yield Result("instruction peak", f"{name}, {kind}", seconds, flops)


def instruction_sets(setting: Setting) -> list[str]:
    return [] if cpu.refusal(setting.device) else list(native.library().instruction_sets)


def on_instruction_set(name: str, run: Callable[..., Any]) -> Callable[..., Any]:
    return mock.patch.dict(os.environ, {native.ISA_VARIABLE: name})(run)
