"""Time the Triton kernels' candidate tiles on this machine's GPU, and store the fastest."""

import argparse
from typing import Any

from indexcache import files
from indexcache.cli import options, text

_KINDS = ("scores", "grouped_scores", "logits", "values")  # those of CANDIDATES, which is not imported without torch


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_device(parser)
    parser.add_argument("--only", choices=_KINDS, type=str.lower, action="append", help="a kind of tile; repeatable")
    parser.add_argument("--quick", action="store_true", help="toy shapes, to see that it runs; nothing is stored")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    import torch

    from indexcache import backends
    from indexcache.backends import triton
    from indexcache.backends.triton import tuning
    from indexcache.bench import tuner
    from indexcache.bench.harness import Setting

    device = options.chosen_device(arguments)
    if reason := backends.refusal("triton", device):
        raise RuntimeError(f"only the Triton back end has tiles to tune, and it cannot run here: {reason}")
    tuning.read()  # a damaged file or a read-only folder should stop it before the timing, and not after
    if not arguments.quick:
        files.require_writable_file(tuning.path())

    architecture = triton.architecture(device)
    kinds = [kind for kind in _KINDS if kind in (arguments.only or _KINDS)]
    trials = tuner.tune(Setting(device, torch.bfloat16, arguments.quick, backend="triton"), kinds)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else architecture
    if not arguments.quick:
        kept = {kind: tile for kind, tile in tuning.stored_tiles(architecture).items() if kind not in trials}
        changed = {kind: x.tile for kind, (_default, *others) in trials.items() for x in others if x.chosen}
        tuning.store(architecture, tuning.Tuning(name, tuning.triton_release(), kept | changed))
    return {
        "device": name,
        "architecture": architecture,
        "file": None if arguments.quick else str(tuning.path()),
        "trials": {kind: [{**vars(x), "tile": x.tile._asdict()} for x in trials[kind]] for kind in trials},
    }


def render(report: dict[str, Any]) -> str:
    rows = [["", "", "keys", "heads", "columns", "warps", "stages", "time"]]
    notes = []
    for kind, trials in report["trials"].items():
        for trial in trials:
            sizes = [str(size) for size in trial["tile"].values()]
            outcome = "left out" if trial["failure"] else text.duration(trial["seconds"])
            rows.append([kind if trial is trials[0] else "", "*" * trial["chosen"], *sizes, outcome])
            if trial["failure"]:
                notes.append(f"{kind} {' x '.join(sizes)} is left out: {text.printable(trial['failure'])[:500]}")
    heading = f"Tiles on {report['device']} ({report['architecture']}); the default is first, and * is chosen:"
    ending = "Nothing is stored from toy shapes." if report["file"] is None else f"Stored in {report['file']}"
    return "\n".join([heading, text.table(rows, left=2), *notes, ending])
