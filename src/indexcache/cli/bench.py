"""Time the ops and model layers at production shapes, beside their peers."""

import argparse
import dataclasses
import importlib.util
import warnings
from typing import TYPE_CHECKING, Any

from indexcache.cli import info, options, text
from indexcache.files import require_library, require_writable_file, user_path
from indexcache.progress import bar

if TYPE_CHECKING:
    from indexcache.bench.timing import Setting

_VERSION = 1  # of the JSON
_OPS = ("machine", "select", "topk", "attention", "context")
_MODELS = ("glm-5", "v4-flash", "sharing")
_IN_VLLM = ("vllm", "vllm-smollm2")
# The function in indexcache.bench that makes each part's cases. Parts that are not named above run only on request,
# since they download the demo's model, take many minutes or start vLLM.
_MAKERS = {
    "machine": "machine:cases",
    "select": "ops:select_cases",
    "certified": "certified:cases",
    "topk": "ops:topk_cases",
    "attention": "ops:attention_cases",
    "context": "context:cases",
    "glm-5": "layers:glm5_cases",
    "v4-flash": "layers:v4_flash_cases",
    "sharing": "sharing:cases",
    "decode": "decode:cases",
    "smollm2": "dense:smollm2_cases",
    "qwen3": "dense:qwen3_cases",
    "qwen-next": "qwen_next:cases",
    "recall": "recall:cases",
    "streaming": "streaming:cases",
    "backward": "backward:cases",
    "training": "training:cases",
    "vllm": "serving:glm5_cases",
    "vllm-smollm2": "serving:smollm2_cases",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", choices=_MAKERS, type=str.lower, action="append", help="a part; repeatable")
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

    import torch

    from indexcache.bench import context, dense
    from indexcache.bench.timing import Setting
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
    if parts - {*_OPS, *_IN_VLLM}:
        options.quiet_transformers()
    cases = [case for part in _MAKERS if part in parts for case in _cases(part, setting)]

    results: list[dict[str, Any]] = []
    for case in bar(cases, "Benchmarking", "case"):
        torch.manual_seed(0)
        results += map(dataclasses.asdict, case())
    report = {
        "version": _VERSION,
        "machine": info.run(),
        "device": device.type,
        "dtype": options.dtype_name(setting.dtype),
        "quick": arguments.quick,
        "results": results,
    }
    if arguments.plot:
        (dense.plot if plotted == "smollm2" else context.plot)(results, _heading(report), arguments.plot)
    return report


def _cases(part: str, setting: "Setting") -> list[Any]:
    module, function = _MAKERS[part].split(":")
    return getattr(importlib.import_module(f"indexcache.bench.{module}"), function)(setting)


def render(report: dict[str, Any]) -> str:
    from indexcache.bench.timing import OURS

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
