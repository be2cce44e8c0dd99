"""Which kernel may serve which architecture and shape, as data; and the user's switch to turn one off."""

import functools
import os
import sys
from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

DISABLE_VARIABLE = "INDEXCACHE_DISABLE"

_STEPS = {
    "cpu": ("scores", "topk", "attention", "linear", "write_cache", "hadamard", "layer", "backward"),
    "triton": ("scores", "topk", "attention", "write_cache", "hadamard", "backward"),
    "metal": ("scores", "topk", "attention"),
}
# For each back end and step, the kernels that can do it. One is enough. Most steps have one, such as "cpu.scores".
KERNELS: dict[str, dict[str, tuple[str, ...]]] = {
    backend: {step: (f"{backend}.{step}",) for step in steps} for backend, steps in _STEPS.items()
}
KERNELS["triton"]["topk"] = "triton.topk_row", "triton.topk_split"
_ALL = [kernel for steps in KERNELS.values() for kernels in steps.values() for kernel in kernels]


class Work(NamedTuple):
    """What a gate may know of a call."""

    steps: tuple[str, ...]
    k: int = 0
    queries: int = 0  # T: a decode step with one speculative token has 2
    row_bytes: int = 0  # of a row, in the type that the kernel computes in
    format: str | None = None  # of the cache


@dataclass(frozen=True, eq=False)
class Gate:
    """Bars a kernel, or all of a back end's, where every condition that is given holds."""

    kernel: str
    why: str
    architecture: Container[str] | None = None
    k: Container[int] | None = None
    queries: Container[int] | None = None
    row_bytes: Container[int] | None = None
    format: Container[str | None] | None = None

    def bars(self, kernel: str, architecture: str, work: Work | None) -> bool:
        """Without `work`, whether it bars some call on this architecture."""
        if self.kernel not in (kernel, kernel.partition(".")[0]):
            return False
        facts = {"architecture": architecture, **({} if work is None else work._asdict())}
        return all(getattr(self, name, None) is None or fact in getattr(self, name) for name, fact in facts.items())


_WIDE_ROWS = range(16385, sys.maxsize)
GATES = [
    Gate("cpu.write_cache", "V4.1's rows are written by PyTorch", format={"fp8_v41", "nvfp4_v41"}),
    Gate("triton", "Triton needs Ampere or later", architecture={f"sm_{n}" for n in range(80)}),
    Gate("triton.write_cache", "rows of over 4,096 elements overflow its registers", row_bytes=_WIDE_ROWS),
    Gate("triton.hadamard", "rows of over 4,096 elements overflow its registers", row_bytes=_WIDE_ROWS),
    Gate("metal", "SIMD-group matrices need Apple silicon", architecture={"x86_64"}),
]


def concern(backend: str, work: Work | None) -> bool:
    """Whether anything might bar one of its kernels. It spares a CPU's decode step the search."""
    for gate in GATES:
        if gate.kernel.startswith(backend) and (gate.format is None or (work and work.format in gate.format)):
            return True
    return DISABLE_VARIABLE in os.environ


def barred(kernel: str, architecture: str, work: Work | None) -> str | None:
    return _barred(kernel, architecture, work, os.environ.get(DISABLE_VARIABLE, ""), *GATES)


def barred_outright(backend: str, architecture: str) -> str | None:
    """Why none of its kernels may run on this architecture."""
    return next((gate.why for gate in GATES if gate.bars(backend, architecture, Work(()))), None)


def refusal(backend: str, architecture: str, work: Work) -> str | None:
    """Why some step of the work has no kernel."""
    return _refusal(backend, architecture, work, os.environ.get(DISABLE_VARIABLE, ""), *GATES)


def explain(backend: str, architecture: str) -> dict[str, str]:
    states = {}
    for step, kernels in KERNELS[backend].items():
        for kernel in kernels:
            always, sometimes = barred(kernel, architecture, Work((step,))), barred(kernel, architecture, None)
            states[kernel] = f"off: {always}" if always else f"on, but {sometimes}" if sometimes else "on"
    return states


# A decode step asks the same questions at every layer. These two take all that their answers depend on.
@functools.lru_cache(1024)
def _barred(kernel: str, architecture: str, work: Work | None, switches: str, *gates: Gate) -> str | None:
    if kernel in _disabled(switches):
        return f"switched off by {DISABLE_VARIABLE}"
    return next((gate.why for gate in gates if gate.bars(kernel, architecture, work)), None)


@functools.lru_cache(1024)
def _refusal(backend: str, architecture: str, work: Work, switches: str, *gates: Gate) -> str | None:
    for step in work.steps:
        if step not in KERNELS[backend]:
            return f"it has no {step} kernel"
        reasons = {kernel: _barred(kernel, architecture, work, switches, *gates) for kernel in KERNELS[backend][step]}
        if all(reasons.values()):
            return "; ".join(f"{kernel}: {why}" for kernel, why in reasons.items())
    return None


def _disabled(switches: str) -> list[str]:
    names = switches.lower().replace(",", " ").split()
    if unknown := [name for name in names if name not in _ALL and name not in KERNELS]:
        raise ValueError(f"{DISABLE_VARIABLE} names {unknown[0]!r}, but the kernels are {', '.join(_ALL)}")
    return [kernel for kernel in _ALL if kernel in names or kernel.partition(".")[0] in names]
