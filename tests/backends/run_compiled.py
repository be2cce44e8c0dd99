"""Runs contract cases on the compiler's IR, with an architecture's own tiles, after scripts/setup-triton.

python run_compiled.py ARCHITECTURE [WORD ...]    prints a line of JSON for each case that holds a WORD

ttsem executes each launch on the CPU, and stops at an access outside a tensor or at a race between programs.
"""

import argparse
import functools
import itertools
import json
import time

import numpy as np
import torch
from ttsem import harness, memory, mlir, ops, pidraces, sanitize

from indexcache.backends import triton
from indexcache.backends.triton import tile_sizes, topk_kernels
from indexcache.backends.triton.candidates import CANDIDATES
from indexcache.bench.tuner import CHECKS
from indexcache.contract import CASES, Target
from indexcache.ops import paged

# Faults to plant in top-k's source, which the checks must catch.
FAULTS = {
    "a word that every piece stores": ("tl.store(own + LIST,", "tl.store(lists + LIST, piece); tl.store(own + LIST,"),
    "an arrival that orders nothing": ('sem="acq_rel"', 'sem="relaxed"'),
    "a store one place too far": ("listed, k, names, offset, out + row", "listed, k, names, offset, out + 1 + row"),
}
_ACQUIRE_RELEASE = "sem = 4"
_MODULES = {}  # each kernel's IR, by its source and specialisation


def find_race(log, find=pidraces.find_race):
    """ttsem knows no synchronisation. Here, the last program to arrive at a counter follows all that came before."""
    log = _near_writes(log or [])
    arrivals = {
        program: (step, int(addresses[0]))
        for step, (program, kind, op, addresses, *_) in enumerate(log)
        if kind == "a" and _ACQUIRE_RELEASE in op
    }
    last = {counter: program for program, (_, counter) in arrivals.items()}
    apart, joined = [], []
    for step, (program, *access) in enumerate(log):
        arrival, counter = arrivals.get(program, (-1, None))
        is_finishing = counter is not None and last[counter] == program and step > arrival
        if not is_finishing:
            apart.append((program, *access))
        joined.append((("the programs of counter", counter) if is_finishing or step <= arrival else program, *access))
    return find(apart) or (find(joined) if arrivals else None)


def _near_writes(log):
    """Without the loads of inputs, which are most of the log and cannot race."""
    spans = [(int(addresses.min()), int(addresses.max()) + size) for _, _, _, addresses, size, _ in log]
    written = []
    for low, high in sorted(span for span, entry in zip(spans, log, strict=True) if entry[1] != "r"):
        if written and low <= written[-1][1] + 4096:
            written[-1][1] = max(written[-1][1], high)
        else:
            written.append([low, high])
    return [x for x, (low, high) in zip(log, spans, strict=True) if any(low < b and a < high for a, b in written)]


def ir_for_launch(record, stage, target):
    """ttsem would also assemble each kernel, which is most of the time, and which compile_triton.py does."""
    key = record.fn.src, repr(harness._specialize(record.fn, record.args, record.kwargs, target)[1:])
    if key not in _MODULES:
        _MODULES[key] = mlir.to_generic(harness._stage_text(record, stage, target), None)
    return _MODULES[key]


def fma(interpreter, op, operands):
    """ttsem's goes an element at a time. In float64, a product of fp32 numbers is exact."""
    a, b, c = (np.asarray(x, np.float64) for x in operands)
    with np.errstate(all="ignore"):
        return [(a * b + c).astype(np.float32)]


def take_over(architecture):
    mlir.enable_generic_printing()
    mlir.parse = functools.cache(mlir.parse)
    ops.register("math.fma")(fma)
    memory.ACCESS_BUDGET = 60_000_000
    harness.ir_for_launch, pidraces.find_race = ir_for_launch, find_race
    triton.refusal, triton.architecture = lambda device: None, lambda device: architecture


def run(name, session, **facts):
    """Only the cases about writing take its kernels from Triton, since the others fill large caches."""
    chooser, launches, started = paged.cache_kernels, session.launches, time.process_time()
    if name.startswith("writing."):
        paged.cache_kernels = lambda *arguments: triton
    try:
        CASES[name](Target("triton", torch.device("cpu"), emulated=True, brief=True))
        failure = None
    except Exception as error:
        failure = f"{type(error).__name__}: {error}"
        failure += "".join(f" ({x.fault.kind})" for x in [error.__cause__] if isinstance(x, sanitize.KernelFault))
    paged.cache_kernels = chooser
    counts = {"launches": session.launches - launches, "unchecked": session.races_unchecked}
    seconds = round(time.process_time() - started, 1)
    print(json.dumps({"case": name, **facts, **counts, "seconds": seconds, "failure": failure}), flush=True)


def candidate_sets(architecture):
    """One candidate of each kind at a time. Warps and stages are not in this IR, so only the sizes need differ."""
    columns = []
    for kind, candidates in CANDIDATES.items():
        by_sizes = {tile[:3]: tile for tile in candidates}
        del by_sizes[getattr(tile_sizes.default_tiles(architecture), kind)[:3]]
        columns.append([(kind, tile) for tile in by_sizes.values()])
    return [dict(filter(None, row)) for row in itertools.zip_longest(*columns)]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("architecture")
    parser.add_argument("words", nargs="*")
    parser.add_argument("--faults", action="store_true", help="plant each fault, and run the cases with it")
    parser.add_argument("--candidates", action="store_true", help="run the checks of `tune` with every candidate tile")
    arguments = parser.parse_args()
    architecture, source = arguments.architecture, topk_kernels.select.src
    names = [name for name in CASES if any(word in name for word in arguments.words or [""])]
    take_over(architecture)

    with sanitize.session(cc=int(architecture[3:]), cuda_is_cpu=False) as session:
        if arguments.faults:
            for fault, (right, wrong) in FAULTS.items():
                assert source.count(right) == 1
                topk_kernels.select._unsafe_update_src(source.replace(right, wrong))
                for name in names:
                    run(name, session, fault=fault)
        elif arguments.candidates:
            for chosen in candidate_sets(architecture):
                tile_sizes.IN_USE[architecture] = tile_sizes.default_tiles(architecture)._replace(**chosen)
                for name in sorted({name for kind in chosen for name in CHECKS[kind]} & set(names)):
                    run(name, session, tiles=chosen)
        else:
            for name in names:
                run(name, session)


if __name__ == "__main__":
    main()
