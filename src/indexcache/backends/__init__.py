"""Choosing a back end, and saying why."""

from typing import cast

import torch

from indexcache.backends import cpu, fallback, gates, metal, reference, triton
from indexcache.backends.gates import Work
from indexcache.backends.interface import Backend, Indexer
from indexcache.cache.numbers import E4M3

_BACKENDS: dict[str, Backend] = {"cpu": cpu, "triton": triton, "metal": metal, "reference": reference}
NAMES = tuple(_BACKENDS)  # in order of preference
UNNAMED = {  # for a call that names no back end
    **_BACKENDS,
    "triton": cast(Backend, fallback.WithFallback("triton", triton, reference, "cuda")),
    "metal": cast(Backend, fallback.WithFallback("metal", metal, reference, "mps")),
}


def choose(name: str | None, device: torch.device, work: Work | None = None) -> Backend:
    """The named back end, or the fastest that can do `work` on `device`."""
    if name is not None:
        if reason := refusal(name, device, work):
            raise RuntimeError(f"backend {name!r} cannot serve this call: {reason}")
        return _BACKENDS[name]
    name = automatic(device, work)
    if name == "reference":
        fallback.warn_once(device.type, "; ".join(f"{x}: {refusal(x, device, work)}" for x in NAMES[:-1]))
    return UNNAMED[name]


def automatic(device: torch.device, work: Work | None = None) -> str:
    for name in NAMES:
        if refusal(name, device, work) is None and (name != "triton" or not triton.is_interpreting(device)):
            return name  # Triton's interpreter is far slower than the reference, so it serves only those who name it
    return "reference"


def with_readable_queries(backend: Backend, indexer: Indexer) -> Indexer:
    """Only Triton multiplies e4m3 queries as they are. In bf16 they have the same values."""
    if indexer.q.dtype != torch.float8_e4m3fn or backend in (triton, UNNAMED["triton"]):
        return indexer
    return indexer._replace(q=E4M3.decode(indexer.q.view(torch.uint8)).bfloat16())


def refusal(name: str, device: torch.device, work: Work | None = None) -> str | None:
    """Without `work`, a back end serves a device if any of its kernels does."""
    if name not in _BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(map(repr, NAMES))} or None, not {name!r}")
    backend = _BACKENDS[name]
    if (reason := backend.refusal(device)) or name == "reference":
        return reason
    if not gates.concern(name, work):
        return None
    if work is not None:
        return gates.refusal(name, backend.architecture(device), work)
    reasons = [gates.refusal(name, backend.architecture(device), Work((step,))) for step in gates.KERNELS[name]]
    return reasons[0] if all(reasons) else None


def explain(device: torch.device) -> dict[str, str]:
    """For each back end, what it would run on `device` or why it cannot."""
    return {
        name: f"unavailable: {reason}" if (reason := refusal(name, device)) else backend.summary(device)
        for name, backend in _BACKENDS.items()
    }


def explain_kernels(device: torch.device) -> dict[str, str]:
    """For each kernel that could run on `device`, whether it is on."""
    usable = [name for name in gates.KERNELS if not _BACKENDS[name].refusal(device)]
    return {
        k: state for name in usable for k, state in gates.explain(name, _BACKENDS[name].architecture(device)).items()
    }
