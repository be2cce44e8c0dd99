"""What a search will take, from the model's config alone."""

import copy
import math
import random
import time
from dataclasses import dataclass

import torch

from indexcache.calibrate.calibration_model import CalibrationModel
from indexcache.calibrate.search import held_out, profile, schedule
from indexcache.calibrate.sweep.run import group_size, lane_counts
from indexcache.checkpoint.budget import Kind
from indexcache.checkpoint.sizes import Sizes
from indexcache.search_result import SearchResult

DISK_RATE = 2e9  # bytes a second, as from one NVMe drive
_OTHER_REPORT_PASSES = (6, 1, 1, 1)  # in its other sweeps: retrieval, the overlap and two timings
_EFFICIENCY = 0.6  # of a whole layer, against one large product
_SECONDS_PER_CALL = 1e-3  # of a layer, in Python


@dataclass(frozen=True)
class Workload:
    """One rank's."""

    samples: int
    held_out: int
    tokens: int  # in each
    dtype: torch.dtype
    device: torch.device
    memory: int  # for activations


@dataclass(frozen=True)
class Estimate:
    sweeps: int
    layer_passes: int  # for each sample
    weight_bytes: int
    resident_bytes: int
    read_bytes: int
    disk_bytes: int  # the most that activations take there at a time
    expert_layer_bytes: int  # with room for these, no sweep would read an expert twice; 0 if none does
    matmul_rate: float  # FLOP/s, as measured
    seconds: float


def estimate(model: CalibrationModel, sizes: Sizes, result: SearchResult, work: Workload) -> Estimate:
    """Of the sweeps that `result` still lacks, and of the report."""
    hidden_bytes = work.tokens * model.family.residual_width(model.config) * work.dtype.itemsize
    lane_bytes = hidden_bytes + work.tokens * 4 * model.top_k
    together = group_size(hidden_bytes, work.memory)
    streamed = [part for part in sizes.parts if not part.is_resident and part.kind != Kind.EMBEDDING]
    # For each sweep, the passes through each layer: of one sample, and then of all. `waiting` lanes are held at once.
    if result.method == "profile":
        sweeps = [] if result.finished else [[1] * model.depth] * profile.PASSES
        work_done, waiting = sweeps * work.samples, model.depth
    else:
        sweeps = [lane_counts(patterns, model.indexed_layers, model.depth) for patterns in _rehearse(result)]
        work_done = [[lanes * work.samples for lanes in sweep] for sweep in sweeps]
        waiting = max((sweep[-1] for sweep in sweeps), default=0)
    reported = 2 * held_out.POINTS[result.method] + 1  # patterns whose held-out loss is measured
    work_done += [[passes] * model.depth for passes in (reported * work.held_out, *_OTHER_REPORT_PASSES)]

    read, flops, is_reread = sum(part.stored_bytes for part in streamed), 0.0, False  # the fingerprint reads them once
    for passes in work_done:
        for part in sizes.parts:
            own = passes[-1 if part.layer is None else part.layer]
            flops += 2 * part.weights_per_token * own
            if not part.is_resident and part.kind != Kind.EMBEDDING:
                reads = math.ceil(own / together) if part.kind == Kind.EXPERTS and not sizes.holds_experts else 1
                read, is_reread = read + reads * part.stored_bytes, is_reread or reads > 1
        flops += sum(passes) * _attention_flops(model, work.tokens)

    rate, calls = _matmul_rate(work), sum(map(sum, work_done))
    compute = flops * work.tokens / (rate * _EFFICIENCY) + calls * _SECONDS_PER_CALL
    # A resident model takes its samples one at a time.
    lanes = [waiting, reported, *(passes[-1] for passes in work_done if streamed)]
    resident = sum(part.stored_bytes for part in sizes.parts if part.is_resident)
    return Estimate(
        sweeps=len(sweeps),
        layer_passes=sum(map(sum, sweeps)),
        weight_bytes=sum(part.stored_bytes for part in sizes.parts),
        resident_bytes=resident,
        read_bytes=read + resident,
        disk_bytes=max(0, max(lanes) * lane_bytes - work.memory // 2),
        expert_layer_bytes=max(x.stored_bytes for x in streamed if x.kind == Kind.EXPERTS) if is_reread else 0,
        matmul_rate=rate,
        seconds=max(compute, read / DISK_RATE),
    )


def _rehearse(result: SearchResult) -> list[list[str]]:
    """Each sweep's patterns, if layers had random costs."""
    result, seeded, sweeps = copy.deepcopy(result), random.Random(0), []
    costs = [seeded.random() for _ in result.identity["start"]]
    while not result.finished:
        sweep = schedule.next_sweep(result)
        losses = {x: sum(cost for cost, letter in zip(costs, x, strict=True) if letter == "S") for x in sweep.patterns}
        schedule.record(result, sweep, losses)
        sweeps.append(sweep.patterns)
    return list(filter(None, sweeps))


def _attention_flops(model: CalibrationModel, tokens: int) -> float:
    """For each token of a layer, about half of which run an indexer."""
    config, sizes = model.config, model.config.to_dict()  # a size that varies by layer is no attribute
    heads = sizes.get("num_attention_heads") or config.num_attention_heads
    width = sizes.get("kv_lora_rank") or sizes.get("head_dim") or config.hidden_size // heads
    index_width = getattr(config, "index_n_heads", heads) * getattr(config, "index_head_dim", width)
    keys = tokens * model.top_k / model.family.top_k_tokens(config, model.top_k) / 2  # that a query sees, on average
    return 4 * heads * width * min(model.top_k, keys) + index_width * keys


def _matmul_rate(work: Workload) -> float:
    size = 512 if work.device.type == "cpu" else 4096
    matrix, times = torch.ones(size, size, dtype=work.dtype, device=work.device), []
    for _ in range(5):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()  # waits for the device
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)
