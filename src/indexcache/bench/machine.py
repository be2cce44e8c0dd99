"""The host's ceilings, and running a contender on less than all of the CPU."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch

from indexcache.backends import cpu, cpu_layer, native
from indexcache.bench.timing import MM, Case, Result, Setting
from indexcache.contract.target import threads


def cases(setting: Setting) -> list[Case]:
    peaks = [partial(_instruction_peaks, setting)] if instruction_sets(setting) else []
    return [partial(_matmul, setting), partial(_bandwidth, setting), *peaks]


def instruction_sets(setting: Setting) -> list[str]:
    return [] if cpu.refusal(setting.device) else list(native.library().instruction_sets)


def on_instruction_set(name: str, run: Callable[[Any], Any], inputs: Any) -> Any:
    with mock.patch.dict(os.environ, {native.ISA_VARIABLE: name}):
        return run(inputs)


def on_one_thread(run: Callable[[Any], Any], inputs: Any) -> Any:
    with threads(1):
        return run(inputs)


def _matmul(setting: Setting) -> list[Result]:
    size = 128 if setting.quick else 2048
    a, b = setting.randn(size, size), setting.randn(size, size)
    return [Result("matmul", f"{size}^3", setting.race({MM: lambda _: a @ b}, [None]), 2 * size**3)]


def _bandwidth(setting: Setting) -> list[Result]:
    matrix = torch.ones(64 if setting.quick else 65536, 4096, device=setting.device)
    contenders: dict[str, Callable[[Any], Any]] = {"torch.sum": lambda _: matrix.sum()}
    if instruction_sets(setting):
        out = matrix.new_empty(len(matrix))
        contenders["matrix times vector"] = lambda _: cpu_layer.pack_linear(matrix[0], matrix, None, out)()
    seconds = setting.race(contenders, [None])
    return [Result("reading memory", f"{matrix.nbytes >> 20} MiB", seconds, moved_bytes=matrix.nbytes)]


def _instruction_peaks(setting: Setting) -> list[Result]:
    rounds, best = 1000 if setting.quick else 2_000_000, native.instruction_set()
    kinds = [(best, "fp32", 4), (best, "bf16", 2), (best, "int8", 1)]
    kinds += [("avx2", "fp32", 4)] * ("avx2" in instruction_sets(setting) and best != "avx2")
    results = []
    for name, kind, size in kinds:
        run = partial(on_instruction_set, name, partial(cpu.peak_flops, size))
        if flops := run(rounds):
            seconds = setting.race({"bare multiply-adds": run}, [rounds])
            results.append(Result("instruction peak", f"{name}, {kind}", seconds, flops))
    return results
