"""Show the versions in use, and which back end serves each device and why."""

import argparse
import importlib.metadata
import platform
from pathlib import Path
from typing import Any

import indexcache
from indexcache.cli import text


def configure(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace | None = None) -> dict[str, Any]:
    import torch

    from indexcache import backends
    from indexcache.backends import native
    from indexcache.hf.compat import OLDEST

    devices = [torch.device("cpu"), *filter(None, [torch.accelerator.current_accelerator(check_available=True)])]
    try:
        transformers = importlib.metadata.version("transformers")
    except importlib.metadata.PackageNotFoundError:
        transformers = None
    return {
        "indexcache": indexcache.__version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "transformers": transformers,
        "transformers_supported": f">={OLDEST}",
        "system": f"{platform.system()} {platform.machine()}",
        "processor": _processor(),
        "threads": torch.get_num_threads(),
        "instruction_set": None if isinstance(native.load(), str) else native.instruction_set(),
        "devices": {
            device.type: {
                "chosen": backends.automatic(device),
                "backends": backends.explain(device),
                "kernels": backends.explain_kernels(device),
            }
            for device in devices
        },
        "tuning": _tuning(),
    }


def render(report: dict[str, Any]) -> str:
    rows = [[name, str(report[name])] for name in ("indexcache", "python", "torch", "system", "processor")]
    installed = report["transformers"] or "not installed"
    rows.insert(3, ["transformers", f"{installed} (patch supports {report['transformers_supported']})"])
    parts = [text.table(rows, left=2)]
    for device, choice in report["devices"].items():
        rows = [["*" if name == choice["chosen"] else "", name, why] for name, why in choice["backends"].items()]
        parts.append(f"Back ends for {device} tensors (* is chosen, as the first available):\n{text.table(rows, 3)}")
        if choice["kernels"]:
            parts.append(text.table([["", *pair] for pair in choice["kernels"].items()], 3))
    if tuning := _render_tuning(report["tuning"]):
        parts.append(tuning)
    return "\n\n".join(parts)


def machine(report: dict[str, Any], device: str = "cpu") -> str:
    """One line on what a measurement ran on."""
    if device != "cpu":
        choice = report["devices"][device]
        return f"{choice['backends'][choice['chosen']]}, torch {report['torch']}"
    kernels = f"native {report['instruction_set']} kernels" if report["instruction_set"] else "the PyTorch reference"
    return f"{report['processor']}, {report['threads']} threads, {kernels}, torch {report['torch']}"


def _tuning() -> dict[str, Any]:
    from indexcache.backends.triton import tuning

    try:
        stored, error = tuning.read(), None
    except (ValueError, OSError) as failure:
        stored, error = {}, str(failure)
    architectures = {
        name: {
            **entry._asdict(),
            "tiles": {kind: tile._asdict() for kind, tile in entry.tiles.items()},
            "applies": entry.triton == tuning.triton_release(),
        }
        for name, entry in stored.items()
    }
    return {"file": str(tuning.path()), "error": error, "architectures": architectures}


def _render_tuning(tuning: dict[str, Any]) -> str:
    lines = [f"Tuned tiles are not used: {tuning['error']}"] if tuning["error"] else []
    for name, entry in tuning["architectures"].items():
        stale = "" if entry["applies"] else "; not used with this Triton, so run `indexcache tune` again"
        lines.append(
            f"Tiles for {name}, tuned on {entry['device']} with Triton {entry['triton']} ({tuning['file']}{stale}):"
        )
        rows = [
            ["", kind, ", ".join(f"{n} {what}" for what, n in tile.items())] for kind, tile in entry["tiles"].items()
        ]
        lines.append(text.table(rows, 3) if rows else "  the defaults were the fastest")
    return text.printable("\n".join(lines))


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())
