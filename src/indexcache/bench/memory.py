"""The peak memory of a block of code."""

import contextlib
import ctypes
import gc
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch


@dataclass
class Peak:
    bytes: int = 0


def free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available


@contextlib.contextmanager
def peak_memory(device: torch.device | None = None) -> Iterator[Peak]:
    """Measures how far the process's resident memory, or a CUDA device's, rises above its level at the start."""
    gc.collect()
    if device is not None and device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        peak, before = Peak(), torch.cuda.memory_allocated(device)
        yield peak
        peak.bytes = torch.cuda.max_memory_allocated(device) - before
        return
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)  # memory that glibc kept would be reused without showing
    peak, before = Peak(), psutil.Process().memory_info().rss
    if _reset_high_water_mark():
        yield peak
        peak.bytes = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    else:
        yield from _sampled(peak)
    peak.bytes = max(0, peak.bytes - before)


def _reset_high_water_mark() -> bool:
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return "VmHWM" in Path("/proc/self/status").read_text()


def _sampled(peak: Peak) -> Iterator[Peak]:
    """Where the system keeps no mark that can be reset. It can miss a peak of a few milliseconds."""
    done, process = threading.Event(), psutil.Process()

    def watch() -> None:
        while not done.wait(0.005):
            peak.bytes = max(peak.bytes, process.memory_info().rss)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()
        peak.bytes = max(peak.bytes, process.memory_info().rss)
