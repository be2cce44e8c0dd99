"""One decode step of GLM-5's attention against the length of its context, sparse beside dense."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from indexcache import ops
from indexcache.bench import peers
from indexcache.bench.timing import OURS, Case, Result, Setting, crossover
from indexcache.files import replaced_file

WORK = "decode step"
DENSE = "dense attention, our kernel"
_SHARED = f"{OURS}, Shared layer"


def cases(setting: Setting) -> list[Case]:
    return [partial(_sweep, setting)]


def plot(results: list[dict[str, Any]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    steps = [result for result in results if result["work"] == WORK]
    lengths = [step["figures"]["keys"] for step in steps]
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for name in steps[0]["seconds"]:
        style = "o-" if name.startswith(OURS) else "s--"
        axes.loglog(lengths, [1e3 * step["seconds"][name] for step in steps], style, label=name, markersize=4)
    if crossing := steps[-1]["figures"].get("sparse overtakes dense at"):
        axes.axvline(crossing, color="grey", linestyle=":", label=f"sparse overtakes dense: {crossing:,.0f} keys")
    axes.set_xticks(lengths, [f"{n / 2**20:g}M" if n >= 2**20 else f"{n / 1024:g}K" for n in lengths])
    axes.set_xticks([], minor=True)
    axes.set(xlabel="keys in the context", ylabel="milliseconds for one query")
    axes.set_title(f"Indexer and attention of one GLM-5 layer\n{title}", fontsize=9, parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend(fontsize=9)
    with replaced_file(path) as scratch:
        figure.savefig(scratch, format=path.suffix[1:].lower(), dpi=110)


def _sweep(setting: Setting) -> list[Result]:
    top_k, lengths = (64, [32, 2048]) if setting.quick else (2048, [1024 << n for n in range(11)])
    results = [_step(setting, keys, top_k) for keys in lengths]
    if crossing := crossover(lengths, [result.seconds[DENSE] / result.seconds[OURS] for result in results]):
        results[-1].figures["sparse overtakes dense at"] = crossing
    return results


def _step(setting: Setting, keys: int, top_k: int) -> Result:
    q, index_q, weights = setting.randn(1, 64, 576), setting.randn(1, 32, 128), setting.randn(1, 32).float()
    every = torch.arange(keys, dtype=torch.int32, device=setting.device)[None]
    attend = partial(ops.sparse_attention, q, scale=576**-0.5, v_dim=512)
    inputs = []
    for _ in range(1 if setting.quick else min(16, max(1, (1 << 18) // keys))):
        k, kv = setting.randn(keys, 128), setting.randn(min(keys, 4096), 576).repeat(max(1, keys // 4096), 1)
        inputs.append((k, kv, ops.select(index_q, k, weights, top_k)))

    def in_pytorch(x: tuple[Tensor, ...]) -> Tensor:
        indices = peers.select_in_tiles(index_q, x[0], weights, min(top_k, keys))
        return peers.attend_by_gathering(q, x[1], indices, 576**-0.5, 512, 1)

    contenders = {
        OURS: lambda x: attend(x[1], ops.select(index_q, x[0], weights, top_k)),
        _SHARED: lambda x: attend(x[1], x[2]),
        "sparse, tiled PyTorch": in_pytorch,
        DENSE: lambda x: attend(x[1], every),
    }
    return Result(WORK, f"{keys} keys, k={top_k}", setting.race(contenders, inputs), figures={"keys": keys})
