"""Train a pattern's indexers for all the layers that they serve, and save a stock checkpoint."""

import argparse
import os
import statistics
import time
from pathlib import Path
from typing import Any

from indexcache.cli import calibration, options, text
from indexcache.cli import model_options as models
from indexcache.files import require_new_folder, require_writable_file, user_path


def configure(parser: argparse.ArgumentParser) -> None:
    models.configure(parser)
    parser.add_argument("out", metavar="OUT", type=user_path, help="the folder to create")
    parser.add_argument("--steps", metavar="N", type=options.at_least(1), default=150, help="(default: %(default)s)")
    parser.add_argument(
        "--warmup", metavar="SHARE", type=float, default=0.9, help="of the steps attend densely (default: %(default)s)"
    )
    parser.add_argument(
        "--learning-rate", metavar="R", type=float, default=0.01, help="relative to each tensor (default: %(default)s)"
    )
    parser.add_argument("--own-layer", action="store_true", help="train each indexer for its own layer only")
    parser.add_argument("--train-model", action="store_true", help="in the sparse phase, train the other weights too")
    calibration.configure(parser)
    parser.add_argument(
        "--checkpoint", metavar="FILE", type=user_path, help="resumed if it exists (default: beside OUT)"
    )


def run(arguments: argparse.Namespace) -> dict[str, Any] | None:
    out = require_new_folder(arguments.out).resolve()
    checkpoint = _checkpoint(arguments.checkpoint, out)
    with calibration.job(arguments, arguments.steps * int(os.environ.get("WORLD_SIZE", 1))) as job:
        from indexcache.calibrate.calibration_model import CalibrationModel
        from indexcache.calibrate.distill.trainer import check_options, distill
        from indexcache.calibrate.search.held_out import sample_losses
        from indexcache.checkpoint.export import save_shared
        from indexcache.checkpoint.rewrite import require_room_for_indexers

        model, pattern = CalibrationModel(job.model), job.report["pattern"]
        chosen = {name: getattr(arguments, name) for name in ("steps", "warmup", "learning_rate", "train_model")}
        check_options(job.model, **chosen)
        require_room_for_indexers(job.model, out)

        def held_out_losses(**patterns: str) -> dict[str, float]:
            found = sample_losses(model, list(patterns.values()), model.checked_batches(job.held_out))
            return {name: statistics.fmean(found[letters]) for name, letters in patterns.items()}

        losses = held_out_losses(all=str(model.layout.fullest_pattern()), before=pattern)
        started = time.perf_counter()
        result = distill(
            job.model, job.samples, pattern, multi_layer=not arguments.own_layer, checkpoint=checkpoint, **chosen
        )
        seconds = time.perf_counter() - started
        losses |= held_out_losses(after=pattern)
        if not job.is_first_rank:
            return None
        save_shared(job.model, result.pattern, out, job.tokenizer, model.options.top_k)
    if arguments.checkpoint is None:
        checkpoint.unlink()
    return {**job.report, "out": str(arguments.out), "seconds": seconds, "held_out": losses, "kl": result.losses}


def _checkpoint(given: Path | None, out: Path) -> Path:
    if given is not None:
        if given.resolve().is_relative_to(out) or out.is_relative_to(given.resolve()):
            raise ValueError("--checkpoint must lie outside OUT, which is filled only when training is complete")
        return require_writable_file(given)
    try:
        return require_writable_file(out.with_name(f"{out.name}.checkpoint.safetensors"))
    except OSError as error:
        raise ValueError(f"no checkpoint can be kept beside OUT ({error}); give --checkpoint") from None


def render(report: dict[str, Any]) -> str:
    names = {"all": "all indexers, before", "before": "this pattern, before", "after": "this pattern, after"}
    rows = [["", "held-out loss"], *([names[name], f"{loss:.4f}"] for name, loss in report["held_out"].items())]
    return (
        f"{report['pattern']} ({text.kept(report['pattern'])})\n{text.table(rows)}\n\n"
        f"Wrote {report['out']} after {len(report['kl'])} steps in {text.duration(report['seconds'])}."
    )
