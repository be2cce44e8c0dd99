"""Find the sharing pattern with the least loss on some text, and write a report."""

import argparse
from fractions import Fraction
from pathlib import Path
from typing import Any

from indexcache.cli import calibration, info, options, pattern, text


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, with_pattern=False)
    parser.add_argument(
        "--keep",
        metavar="SHARE",
        type=_share,
        default="1/4",
        help="of the indexers, as 1/4, 0.25 or 25%% (default: 1/4)",
    )
    parser.add_argument("--exact", action="store_true", help="measure every layer at every step, as the paper does")
    parser.add_argument(
        "--stages",
        metavar="N|A,B,..",
        type=_stages,
        default=1,
        help="pipeline stages, or their first layers, to keep F",
    )
    parser.add_argument("--samples", metavar="N", type=options.at_least(1), default=4, help="to search on (default: 4)")
    calibration.configure(parser)
    parser.add_argument(
        "--memory", metavar="SIZE", type=calibration.size, default="2GiB", help="for saved activations (default: 2GiB)"
    )
    parser.add_argument(
        "--out", metavar="FILE", type=Path, default="search.json", help="resumed if it exists (default: search.json)"
    )
    parser.add_argument("--report", metavar="FILE", type=Path, help="the HTML report (default: beside --out)")


def run(arguments: argparse.Namespace) -> dict[str, Any] | None:
    from indexcache.calibrate.search import report as html

    page = arguments.report or arguments.out.with_suffix(".html")
    if page.resolve() == arguments.out.resolve():
        raise ValueError("--out and --report name the same file")
    html.check_replaceable(page)
    with calibration.job(arguments, arguments.samples) as job:
        from indexcache.calibrate.model import CalibrationModel
        from indexcache.calibrate.search.greedy import paper_passes, search
        from indexcache.calibrate.search.held_out import assess

        chosen = {name: getattr(arguments, name) for name in ("exact", "stages", "memory")}
        result = search(job.model, job.samples, arguments.keep, save=arguments.out, **chosen)
        result.held_out = assess(CalibrationModel(job.model), result, job.held_out)
    if not job.is_first_rank:
        return None
    result.save(arguments.out)
    report = {
        **job.report,
        **result.to_json(),
        **pattern.engine_flags(result.pattern),
        "samples": len(job.samples),
        "paper_passes": paper_passes(result, job.model.config.get_text_config().num_hidden_layers),
        "machine": info.machine(info.run(), options.chosen_device(arguments).type),
        "out": str(arguments.out),
        "report": str(page),
    }
    html.write(page, report)
    return report


def render(report: dict[str, Any]) -> str:
    held = report["held_out"]
    points = {"all": held["searched"][0], "uniform": held["uniform"][-1], "searched": held["searched"][-1]}
    rows = [["", "pattern", "held-out loss"], *([name, x["pattern"], f"{x['loss']:.4f}"] for name, x in points.items())]
    return "\n".join(
        [
            text.table(rows, left=2),
            "",
            f"{text.kept(report['pattern'])} run, {held['seconds']['all'] / held['seconds']['searched']:.2f}x "
            f"as fast as all of them at {held['tokens']:,} tokens.",
            f"The search took {text.duration(report['seconds'])}: {report['layer_passes']:,} layer passes on each of "
            f"{report['samples']} samples, where the paper's takes {report['paper_passes']:,}.",
            f"Wrote {report['out']} and {report['report']}.",
            "",
            *pattern.render_flags(report),
        ]
    )


def _share(value: str) -> Fraction:
    try:
        share = Fraction(value.strip().removesuffix("%")) / (100 if value.strip().endswith("%") else 1)
    except (ValueError, ZeroDivisionError):
        share = Fraction(0)
    if not 0 < share <= 1:
        raise argparse.ArgumentTypeError(f"must be a share above 0 and at most 1, such as 1/4, not {value!r}")
    return share


def _stages(value: str) -> int | list[int]:
    return [*map(options.at_least(0), value.split(","))] if "," in value else options.at_least(1)(value)
