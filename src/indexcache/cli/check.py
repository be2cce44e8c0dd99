"""Run the contract cases on this machine's own device, and print a report fit for a bug report."""

import argparse
import dataclasses
import itertools
import math
import time
import traceback
from typing import TYPE_CHECKING, Any

from indexcache.cli import bench, info, options, text
from indexcache.progress import bar

if TYPE_CHECKING:
    from indexcache.contract import Target

# With --bench, no case is begun later than this, so that the report takes under ten minutes even if all must compile.
_CONTRACT_SECONDS, _TOTAL_SECONDS = 330, 510


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_device(parser)
    options.add_backend(parser)
    parser.add_argument("--only", metavar="WORD", default="", help="run the cases whose names hold this")
    parser.add_argument("--full", action="store_true", help="every random trial; on a GPU most need a compilation")
    parser.add_argument("--bench", action="store_true", help="also time the kernels; all in under ten minutes")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    from indexcache import backends
    from indexcache.contract import CASES, Target

    started, device = time.perf_counter(), options.chosen_device(arguments)
    name = arguments.backend or backends.automatic(device)
    backend = backends.choose(name, device)
    target = Target(name, device, emulated=backend.architecture(device) == "interpreter", brief=not arguments.full)
    titles = _in_turns([title for title in CASES if arguments.only.lower() in title])
    if not titles:
        raise ValueError(f"no case's name holds {arguments.only!r}")

    limits = (_CONTRACT_SECONDS, _TOTAL_SECONDS) if arguments.bench and not arguments.full else (math.inf, math.inf)
    outcomes = {
        title: _failure(title, target)
        for title in bar(titles, "Checking", "case")
        if time.perf_counter() < started + limits[0]
    }
    failures = {title: why for title, why in outcomes.items() if why is not None}
    report: dict[str, Any] = {
        "machine": info.run(),
        "device": str(device),
        "backend": name,
        "summary": backend.summary(device),
        "passed": len(outcomes) - len(failures),
        "failures": failures,
        "not_run": [title for title in titles if title not in outcomes],
    }
    if arguments.bench:
        report["bench"] = _bench(target, started + limits[1], failures, report["not_run"])
    return {**report, "seconds": time.perf_counter() - started}


def render(report: dict[str, Any]) -> str:
    parts = [info.render(report["machine"])]
    if "bench" in report:
        parts.append(bench.render({**report["bench"], "machine": report["machine"]}))
    parts += [f"FAILED {title}, {text.printable(why)[:2000]}" for title, why in report["failures"].items()]
    if report["not_run"]:
        parts.append(
            f"Time ran out before {', '.join(report['not_run'])}. A second run compiles less, and gets further."
        )
    verdict = (
        f"{report['passed']} cases passed and {len(report['failures'])} failed in {text.duration(report['seconds'])}"
    )
    return "\n\n".join([*parts, f"{verdict} on the {report['backend']} back end, with {report['device']} tensors."])


def _in_turns(titles: list[str]) -> list[str]:
    """A case of each module in turn, so that a run that is cut short has still met every kernel."""
    modules = [list(group) for _, group in itertools.groupby(titles, lambda title: title.partition(".")[0])]
    return [title for turn in itertools.zip_longest(*modules) for title in turn if title is not None]


def _failure(title: str, target: "Target") -> str | None:
    from indexcache.contract import CASES

    try:
        CASES[title](target)
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == title.split(".")[1]]
        return f"line {frames[-1].lineno}: {type(error).__name__}: {error}"
    return None


def _bench(target: "Target", deadline: float, failures: dict[str, str], not_run: list[str]) -> dict[str, Any]:
    """Adds to `failures` and `not_run`, since a kernel that breaks is what the report is for."""
    import torch

    from indexcache.bench.harness import Setting
    from indexcache.bench.kernels import device_check

    quick = target.emulated or target.backend == "reference"
    setting = Setting(target.device, torch.bfloat16, quick, backend=target.backend)
    results: list[dict[str, Any]] = []
    for name in bar(device_check.CHECKED, "Benchmarking", "case"):
        if time.perf_counter() >= deadline:
            not_run.append(f"bench.{name}")
            continue
        try:
            torch.manual_seed(0)  # which raises too, once a kernel has faulted
            results.append(dataclasses.asdict(device_check.checked(setting, device_check.cases(setting)[name]())))
        except Exception as error:
            failures[f"bench.{name}"] = f"{type(error).__name__}: {error}"
    return {"device": target.device.type, "dtype": "bfloat16", "quick": setting.quick, "results": results}
