"""The plan that `search` prints before it starts. It is made from the config, and reads no weights."""

import argparse
import dataclasses
import math
import os
import shutil
import sys
import tempfile
from typing import TYPE_CHECKING, Any

import psutil

from indexcache.cli import calibration, options, text
from indexcache.cli import model_options as models
from indexcache.search_result import SearchResult, is_search_file

if TYPE_CHECKING:
    import torch

_LONG_SECONDS = 600  # from which a greedy search's plan offers the profile


def make(arguments: argparse.Namespace) -> dict[str, Any]:
    from indexcache.calibrate.calibration_model import CalibrationModel
    from indexcache.calibrate.search import estimate, methods
    from indexcache.checkpoint.pretrained import empty_model
    from indexcache.checkpoint.sizes import estimate_sizes

    described, device = models.describe(arguments, config_only=arguments.dry_run), options.chosen_device(arguments)
    dtype, ranks = options.chosen_dtype(arguments, device.type), int(os.environ.get("WORLD_SIZE", 1))
    empty = empty_model(described.config, dtype)
    model = CalibrationModel(empty, described.top_k)
    sizes = estimate_sizes(empty, dtype, math.inf if arguments.max_memory is None else arguments.max_memory)

    start = model.layout.fullest_pattern()
    pinned = methods.pinned_places(model, start, arguments.stages)
    keep = methods.full_count(arguments.keep, len(start), len(pinned))
    outline = {"start": str(start), "pinned": pinned}
    result = SearchResult(keep, outline | methods.checked_method(arguments.method, arguments.exact))
    if is_search_file(arguments.out):
        saved = SearchResult.load(arguments.out)
        if outline.items() <= saved.identity.items() and saved.method in (result.method, "profile"):
            result = methods.continued(saved, result)
    profile = SearchResult(keep, outline | methods.checked_method("profile", exact=False))

    tokens = calibration.sample_length(arguments, described)
    samples, held_out = (math.ceil(count / ranks) for count in (arguments.samples, arguments.held_out))
    work = estimate.Workload(samples, held_out, tokens, dtype, device, arguments.memory)
    return {
        "model": arguments.model,
        "method": arguments.method,
        "scheme": sizes.scheme,
        "full": str(start).count("F"),
        "keep": keep,
        "samples": arguments.samples,
        "tokens": tokens,
        "ranks": ranks,
        "device_bytes": _memory_of(device),
        "profile_seconds": estimate.estimate(model, sizes, profile, work).seconds,
        "disk_rate": estimate.DISK_RATE,
        **dataclasses.asdict(estimate.estimate(model, sizes, result, work)),
    }


def obstacles(plan: dict[str, Any]) -> list[str]:
    """Why it cannot run on this machine as it stands."""
    found = []
    if plan["resident_bytes"] > plan["device_bytes"]:
        found.append(
            f"{text.size(plan['resident_bytes'])} of weights would be resident, but there is only "
            f"{text.size(plan['device_bytes'])} of memory; give a --max-memory below that, and the rest is streamed"
        )
    if plan["disk_bytes"] and plan["disk_bytes"] > (free := shutil.disk_usage(tempfile.gettempdir()).free):
        found.append(
            f"activations will take {text.size(plan['disk_bytes'])}, but {tempfile.gettempdir()} has "
            f"{text.size(free)} free; set TMPDIR to a larger disk, or raise --memory"
        )
    return found


def announce(plan: dict[str, Any]) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(render(plan), end="\n\n", file=sys.stderr)


def render(plan: dict[str, Any]) -> str:
    each = " on each rank" if plan["ranks"] > 1 else ""
    rates = f"{plan['matmul_rate'] / 1e9:,.0f} GFLOP/s as measured, and a disk of {plan['disk_rate'] / 1e9:.0f} GB/s"
    means = f"in {plan['sweeps']} sweeps" if plan["method"] == "greedy" else "by a profile"
    rows = [
        ["search", f"from {plan['full']} Full layers to {plan['keep']}, {means}"],
        ["work", f"{plan['layer_passes']:,} layer passes on each of {plan['samples']} x {plan['tokens']:,} tokens"],
        [
            "weights",
            f"{text.size(plan['weight_bytes'])} ({plan['scheme']}), {text.size(plan['resident_bytes'])} resident",
        ],
        ["reads", text.size(plan["read_bytes"]) + each],
        ["disk", f"{text.size(plan['disk_bytes'])} of activations in the temporary folder{each}"],
        ["time", f"about {text.duration(plan['seconds'])}, at {rates}"],
    ]
    lines = ["Plan, estimated from the config:", text.table(rows, left=2)]
    if plan["expert_layer_bytes"]:
        lines.append(
            f"A sweep would read each expert only once if --max-memory had room for a layer's "
            f"{text.size(plan['expert_layer_bytes'])} of them, or --memory for more activations."
        )
    if plan["method"] == "greedy" and plan["seconds"] > max(_LONG_SECONDS, plan["profile_seconds"]):
        lines.append(f"With --method profile it would take about {text.duration(plan['profile_seconds'])}.")
    return "\n".join(lines)


def _memory_of(device: "torch.device") -> int:
    import torch

    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total
