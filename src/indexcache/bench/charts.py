"""The charts of `indexcache bench --plot`, drawn from results as the JSON has them."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from indexcache.bench.harness import OURS, STOCK
from indexcache.files import replaced_file
from indexcache.sample import DEMO_TOP_K

CONTEXT_WORK, SMOLLM2_WORK = "decode step", "SmolLM2-135M"
OVERTAKES = "sparse overtakes dense at"


def plot(part: str, results: list[dict[str, Any]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    draw, size = (_draw_smollm2, (9, 3.8)) if part == "smollm2" else (_draw_context, (7, 4.2))
    figure = Figure(figsize=size, layout="constrained")
    figure.suptitle(f"{draw(figure, results)}\n{title}", fontsize=9, parse_math=False)
    for axes in figure.axes:
        axes.grid(alpha=0.3)
        axes.legend(fontsize=9)
    with replaced_file(path) as scratch:
        figure.savefig(scratch, format=path.suffix[1:].lower(), dpi=110)


def crossover(lengths: Sequence[float], gains: Sequence[float]) -> float | None:
    """The length at which a speed-up last rises through 1, interpolated on logarithmic scales."""
    crossing = None
    for (short, before), (long, after) in itertools.pairwise(zip(lengths, map(math.log, gains), strict=True)):
        if before <= 0 < after:
            crossing = short * (long / short) ** (before / (before - after))
    return crossing


def _draw_context(figure: Any, results: list[dict[str, Any]]) -> str:
    steps = [result for result in results if result["work"] == CONTEXT_WORK]
    lengths, axes = [step["figures"]["keys"] for step in steps], figure.subplots()
    for name in steps[0]["seconds"]:
        style = "o-" if name.startswith(OURS) else "s--"
        axes.loglog(lengths, [1e3 * step["seconds"][name] for step in steps], style, label=name, markersize=4)
    if crossing := steps[-1]["figures"].get(OVERTAKES):
        axes.axvline(crossing, color="grey", linestyle=":", label=f"sparse overtakes dense: {crossing:,.0f} keys")
    axes.set_xticks(lengths, [f"{n / 2**20:g}M" if n >= 2**20 else f"{n / 1024:g}K" for n in lengths])
    axes.set_xticks([], minor=True)
    axes.set(xlabel="keys in the context", ylabel="milliseconds for one query")
    return "Indexer and attention of one GLM-5 layer"


def _draw_smollm2(figure: Any, results: list[dict[str, Any]]) -> str:
    panels = ("prefill", "seconds to the first token", 1), ("decode", "milliseconds for each later token", 1e3)
    for axes, (phase, label, scale) in zip(figure.subplots(1, 2), panels, strict=True):
        points = [result for result in results if result["work"] == f"{SMOLLM2_WORK} {phase}"]
        lengths = [point["figures"]["keys"] for point in points]
        for name, style in ((STOCK, "s--C1"), (OURS, "o-C0")):
            axes.plot(lengths, [scale * _fastest(point, name) for point in points], style, label=name, markersize=4)
        gains = [_fastest(point, STOCK) / _fastest(point, OURS) for point in points]
        if crossing := crossover(lengths, gains):
            legend = f"crossover, about {round(crossing, -2):,.0f} tokens"
            axes.axvline(crossing, color="grey", linestyle=":", label=legend)
        axes.set(xlabel="tokens in the context", ylabel=label, ylim=0, xlim=0)
        axes.set_title(f"{phase}: {min(gains):.1f}x to {max(gains):.1f}x stock's speed", fontsize=10)
    return f"{SMOLLM2_WORK}, 8 of 30 layers Full, k={DEMO_TOP_K}"


def _fastest(result: dict[str, Any], contender: str) -> float:
    """Its seconds in whichever dtype suits it."""
    return min(seconds for name, seconds in result["seconds"].items() if name.startswith(contender))
