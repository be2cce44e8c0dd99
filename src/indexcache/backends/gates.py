"""Which kernel may serve which architecture and shape, as data; and the user's switch to turn one off."""

import os
import sys
from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

DISABLE_VARIABLE = "INDEXCACHE_DISABLE"

# For each back end and step, the kernels that can do it. One is enough.
KERNELS: dict[str, dict[str, tuple[str, ...]]] = {
    "cpu": {
        "scores": ("cpu.scores",),
        "topk": ("cpu.topk",),
        "attention": ("cpu.attention",),
        "linear": ("cpu.linear",),
        "write_cache": ("cpu.write_cache",),
        "hadamard": ("cpu.hadamard",),
        "layer": ("cpu.layer",),
        "backward": ("cpu.backward",),
    },
    "triton": {
        "scores": ("triton.scores",),
        "topk": ("triton.topk_row", "triton.topk_split"),
        "attention": ("triton.attention",),
        "backward": ("triton.backward",),
    },
    "metal": {"scores": ("metal.scores",), "topk": ("metal.topk",), "attention": ("metal.attention",)},
}
_ALL = [kernel for steps in KERNELS.values() for kernels in steps.values() for kernel in kernels]


class Work(NamedTuple):
    """What a gate may know of a call."""

    steps: tuple[str, ...]
    k: int = 0
    queries: int = 0  # T: a decode step with one speculative token has 2
    row_bytes: int = 0  # of an attention row, as it is multiplied


@dataclass(frozen=True)
class Gate:
    """Bars a kernel, or all of a back end's, where every condition that is given holds."""

    kernel: str
    why: str
    architecture: Container[str] | None = None
    k: Container[int] | None = None
    queries: Container[int] | None = None
    row_bytes: Container[int] | None = None

    def bars(self, kernel: str, architecture: str, work: Work | None) -> bool:
        """Without `work`, whether it bars some call on this architecture."""
        if self.kernel not in (kernel, kernel.partition(".")[0]):
            return False
        facts = {"architecture": architecture, **({} if work is None else work._asdict())}
        return all(getattr(self, name, None) is None or fact in getattr(self, name) for name, fact in facts.items())


GATES = [
    Gate("triton", "Triton needs Ampere or later", architecture={f"sm_{n}" for n in range(80)}),
    Gate("triton.attention", "rows over 2,304 bytes overflow shared memory", row_bytes=range(2305, sys.maxsize)),
    Gate("metal", "SIMD-group matrices need Apple silicon", architecture={"x86_64"}),
]


def concern(backend: str) -> bool:
    """Whether anything might bar one of its kernels. It spares a CPU's decode step the search."""
    for gate in GATES:
        if gate.kernel.startswith(backend):
            return True
    return DISABLE_VARIABLE in os.environ


def barred(kernel: str, architecture: str, work: Work | None) -> str | None:
    if os.environ.get(DISABLE_VARIABLE) and kernel in _disabled():
        return f"switched off by {DISABLE_VARIABLE}"
    return next((gate.why for gate in GATES if gate.bars(kernel, architecture, work)), None)


def refusal(backend: str, architecture: str, work: Work) -> str | None:
    """Why some step of the work has no kernel."""
    for step in work.steps:
        if step not in KERNELS[backend]:
            return f"it has no {step} kernel"
        reasons = {kernel: barred(kernel, architecture, work) for kernel in KERNELS[backend][step]}
        if all(reasons.values()):
            return "; ".join(f"{kernel}: {why}" for kernel, why in reasons.items())
    return None


def explain(backend: str, architecture: str) -> dict[str, str]:
    states = {}
    for step, kernels in KERNELS[backend].items():
        for kernel in kernels:
            always, sometimes = barred(kernel, architecture, Work((step,))), barred(kernel, architecture, None)
            states[kernel] = f"off: {always}" if always else f"on, but {sometimes}" if sometimes else "on"
    return states


def _disabled() -> list[str]:
    names = os.environ[DISABLE_VARIABLE].lower().replace(",", " ").split()
    if unknown := [name for name in names if name not in _ALL and name not in KERNELS]:
        raise ValueError(f"{DISABLE_VARIABLE} names {unknown[0]!r}, but the kernels are {', '.join(_ALL)}")
    return [kernel for kernel in _ALL if kernel in names or kernel.partition(".")[0] in names]
