"""The plan that `search` prints before it starts. It is made from the config, and reads no weights."""

import argparse
import dataclasses
import math
import os
import shutil
import sys
import tempfile
from typing import Any

from indexcache.cli import calibration, options, text
from indexcache.cli import model_options as models
from indexcache.search_result import SearchResult, is_search_file


def make(arguments: argparse.Namespace) -> dict[str, Any]:
    from indexcache.calibrate.calibration_model import CalibrationModel
    from indexcache.calibrate.search import estimate, greedy
    from indexcache.checkpoint.pretrained import empty_model
    from indexcache.checkpoint.sizes import estimate_sizes

    described, device = models.describe(arguments), options.chosen_device(arguments)
    dtype, ranks = options.chosen_dtype(arguments, device.type), int(os.environ.get("WORLD_SIZE", 1))
    empty = empty_model(described.config, dtype)
    model = CalibrationModel(empty, described.top_k)
    sizes = estimate_sizes(empty, dtype, math.inf if arguments.max_memory is None else arguments.max_memory)

    start = model.layout.fullest_pattern()
    pinned = greedy.pinned_places(model, start, arguments.stages)
    keep = greedy.full_count(arguments.keep, len(start), len(pinned))
    result = SearchResult(keep, {"start": str(start), "pinned": pinned, "exact": arguments.exact})
    if is_search_file(arguments.out):
        saved = SearchResult.load(arguments.out)
        if result.identity.items() <= saved.identity.items():
            result = dataclasses.replace(saved, keep=keep)

    tokens = calibration.sample_length(arguments, described)
    samples, held_out = (math.ceil(count / ranks) for count in (arguments.samples, arguments.held_out))
    work = estimate.Workload(samples, held_out, tokens, dtype, device, arguments.memory)
    return {
        "model": arguments.model,
        "scheme": sizes.scheme,
        "full": str(start).count("F"),
        "keep": keep,
        "samples": arguments.samples,
        "tokens": tokens,
        "ranks": ranks,
        "disk_rate": estimate.DISK_RATE,
        **dataclasses.asdict(estimate.estimate(model, sizes, result, work)),
    }


def require_disk(plan: dict[str, Any]) -> None:
    if plan["disk_bytes"] and plan["disk_bytes"] > (free := shutil.disk_usage(tempfile.gettempdir()).free):
        raise OSError(
            f"activations will take {text.size(plan['disk_bytes'])}, but {tempfile.gettempdir()} has "
            f"{text.size(free)} free; set TMPDIR to a larger disk, or raise --memory"
        )


def announce(plan: dict[str, Any]) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(render(plan), end="\n\n", file=sys.stderr)


def render(plan: dict[str, Any]) -> str:
    each = " on each rank" if plan["ranks"] > 1 else ""
    rates = f"{plan['matmul_rate'] / 1e9:,.0f} GFLOP/s as measured, and a disk of {plan['disk_rate'] / 1e9:.0f} GB/s"
    rows = [
        ["search", f"from {plan['full']} Full layers to {plan['keep']}, in {plan['sweeps']} sweeps"],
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
    return "\n".join(lines)
