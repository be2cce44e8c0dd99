"""Time the ops and model layers at production shapes, beside their peers."""

import argparse
import dataclasses
import importlib.util
import pkgutil
import warnings
from typing import Any

from indexcache.cli import info, options, text
from indexcache.files import require_library, require_writable_file, user_path
from indexcache.progress import bar

_VERSION = 1  # of the JSON
_OPS = ("machine", "select", "topk", "attention", "context")
_MODELS = ("glm-5", "v4-flash", "sharing")
_IN_VLLM = ("vllm", "vllm-smollm2")
# The function in indexcache.bench that yields each part's results. Parts that are not named above run only on request,
# since they download a model, take many minutes or need another engine.
_PARTS = {
    "machine": "kernels.ceilings:machine",
    "select": "kernels.forward_passes:select",
    "certified": "kernels.quantized_selection:certified",
    "topk": "kernels.forward_passes:topk",
    "attention": "kernels.forward_passes:attention",
    "few-heads": "kernels.few_heads:few_heads",
    "context": "kernels.forward_passes:context",
    "glm-5": "models.against_stock:glm5",
    "v4-flash": "models.against_stock:v4_flash",
    "sharing": "models.long_cache:sharing",
    "decode": "models.long_cache:decode",
    "smollm2": "models.dense_prompts:smollm2",
    "smollm2-360m": "models.dense_prompts:smollm2_360m",
    "granite": "models.dense_prompts:granite",
    "qwen3": "models.dense_prompts:qwen3",
    "qwen-next": "models.against_stock:qwen_next",
    "recall": "kernels.quantized_selection:recall",
    "streaming": "models.streamed_eval:streaming",
    "backward": "kernels.backward_passes:backward",
    "training": "models.against_stock:training",
    "llama-cpp": "models.in_llama_cpp:glm5",
    "llama-cpp-smollm2": "models.dense_in_llama_cpp:smollm2",
    "llama-cpp-granite": "models.dense_in_llama_cpp:granite",
    "vllm": "models.in_vllm:glm5",
    "vllm-smollm2": "models.in_vllm:smollm2",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", choices=_PARTS, type=str.lower, action="append", help="a part; repeatable")
    parser.add_argument(
        "--tokens", metavar="N", type=options.at_least(16), help="the length at which layers meet stock (default: 4096)"
    )
    parser.add_argument(
        "--plot", metavar="FILE", type=user_path, help="draw time against context, as .png, .svg or .pdf"
    )
    parser.add_argument("--quick", action="store_true", help="toy shapes, to see in seconds that everything runs")
    options.add_dtype(parser)
    options.add_device(parser)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    if arguments.plot and arguments.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot must name a .png, .svg or .pdf file, not {arguments.plot}")
    if arguments.plot:
        require_library("matplotlib", "--plot")
        require_writable_file(arguments.plot)

    for part in arguments.only or ():
        if part in _IN_VLLM and not importlib.util.find_spec("vllm"):
            raise RuntimeError(f"--only {part} needs vLLM in this environment")
        if part.startswith("llama-cpp"):
            require_library("llama_cpp", f"--only {part}", "'indexcache[llama-cpp]'")

    import torch

    from indexcache.backends import cpu
    from indexcache.bench import charts
    from indexcache.bench.harness import Setting
    from indexcache.hf.compat import require_transformers

    device = options.chosen_device(arguments)
    setting = Setting(device, options.chosen_dtype(arguments, device.type), arguments.quick, arguments.tokens)
    try:
        require_transformers()
        parts = arguments.only or _OPS + _MODELS
    except RuntimeError as error:
        parts = arguments.only or _OPS
        if not arguments.only:
            warnings.warn(f"the model layers are left out: {error}", stacklevel=1)
    plotted = "smollm2" if "smollm2" in parts else "context"
    parts = {*parts, *([plotted] if arguments.plot else [])}
    if parts - {*_OPS, *_IN_VLLM, "llama-cpp"}:
        options.quiet_transformers()
    if "certified" in parts and cpu.refusal(device):
        raise RuntimeError("--only certified measures the C++ kernels, so it needs --device cpu")

    results: list[dict[str, Any]] = []
    for part in bar([part for part in _PARTS if part in parts], "Benchmarking", "part"):
        torch.manual_seed(0)
        measure = pkgutil.resolve_name(f"indexcache.bench.{_PARTS[part]}")
        results += map(dataclasses.asdict, bar(measure(setting), part, "result"))
    report = {
        "version": _VERSION,
        "machine": info.run(),
        "device": device.type,
        "dtype": options.dtype_name(setting.dtype),
        "quick": arguments.quick,
        "results": results,
    }
    if arguments.plot:
        charts.plot(plotted, results, _heading(report), arguments.plot)
    return report


def render(report: dict[str, Any]) -> str:
    from indexcache.bench.harness import OURS

    rows = [["", "time", "rate", "of mm", "error", "peak memory", "our speed-up"]]
    notes: dict[int, list[str]] = {}
    for result in report["results"]:
        lines = [f"{result['work']}: {result['shape']}"]
        lines += [f"  ({name}: {value:,.{0 if value >= 100 else 3}f})" for name, value in _figures(result)]
        lines += [f"  ({name} skipped: {why})" for name, why in result["skipped"].items()]
        notes[len(rows)] = notes.get(len(rows), []) + lines
        ours = result["seconds"].get(OURS)
        for name, seconds in result["seconds"].items():
            rates = [(result["flops"], "GFLOP/s"), (result["moved_bytes"] if name == OURS or not ours else 0, "GB/s")]
            rows.append(
                [
                    f"  {name}",
                    text.duration(seconds),
                    ", ".join(f"{amount / seconds / 1e9:.0f} {unit}" for amount, unit in rates if amount),
                    f"{result['flops'] / seconds / result['mm_rate']:.2f}" if result["mm_rate"] else "",
                    f"{result['errors'][name]:.2g}" if name in result["errors"] else "",
                    text.memory(result["peak_bytes"][name]) if name in result["peak_bytes"] else "",
                    f"{seconds / ours:.2f}x" if ours and name != OURS else "",
                ]
            )
    table = [*text.table(rows).split("\n"), ""]
    lines = [line for i, row in enumerate(table) for line in (*notes.get(i, []), row) if line]
    return "\n".join([_heading(report), "", *lines])


def _figures(result: dict[str, Any]) -> list[tuple[str, float]]:
    return [(name, value) for name, value in result["figures"].items() if name != "keys"]


def _heading(report: dict[str, Any]) -> str:
    return f"{info.machine(report['machine'], report['device'])}, {report['dtype']}" + ", toy shapes" * report["quick"]
