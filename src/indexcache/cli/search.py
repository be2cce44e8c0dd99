"""Find the sharing pattern with the least loss on some text, and write a report."""

import argparse
from typing import Any

from indexcache.calibrate import verdict
from indexcache.cli import calibration, info, options, pattern, search_plan, text
from indexcache.cli import model_options as models
from indexcache.files import require_library, require_writable_file, user_path
from indexcache.search_result import METHODS, SearchResult, is_search_file, require_search_output


def configure(parser: argparse.ArgumentParser) -> None:
    models.configure(parser, with_pattern=False)
    parser.add_argument(
        "--method",
        choices=METHODS,
        type=str.lower,
        default="greedy",
        help="a profile takes one forward and one backward pass; greedy, the default, refines one that is at --out",
    )
    parser.add_argument(
        "--keep",
        metavar="SHARE",
        type=options.share,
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
    parser.add_argument(
        "--codes",
        metavar="N",
        type=options.at_least(0),
        help="hidden in each of those, so that retrieval counts too; 0 searches on loss alone (default and limit: 16)",
    )
    calibration.configure(parser)
    options.add_questions(parser, default=32)
    options.add_memory(parser)
    parser.add_argument(
        "--out",
        metavar="FILE",
        type=user_path,
        default="search.json",
        help="resumed if it exists (default: search.json)",
    )
    parser.add_argument("--report", metavar="FILE", type=user_path, help="the HTML report (default: beside --out)")
    parser.add_argument("--dry-run", action="store_true", help="print the plan and stop; it needs only config.json")


def run(arguments: argparse.Namespace) -> dict[str, Any] | None:
    if arguments.dry_run:
        plan = search_plan.make(arguments)
        return {"dry_run": True, **plan, "failures": search_plan.obstacles(plan)}

    from indexcache.calibrate.search import report as html

    require_library("matplotlib", "a search's report")
    require_search_output(arguments.out)
    page = require_writable_file(arguments.report or arguments.out.with_suffix(".html"))
    if page.resolve() == arguments.out.resolve():
        raise ValueError("--out and --report name the same file")
    html.check_replaceable(page)
    plan = search_plan.make(arguments)
    if obstacles := search_plan.obstacles(plan):
        raise OSError(obstacles[0])
    if is_big := arguments.max_memory is not None:  # its checks read every weight, which the user should not wait for
        search_plan.announce(plan)

    with calibration.job(arguments, arguments.samples) as job:
        from indexcache.calibrate.calibration_model import CalibrationModel
        from indexcache.calibrate.ranks import Ranks
        from indexcache.calibrate.search.greedy import paper_passes
        from indexcache.calibrate.search.held_out import assess
        from indexcache.calibrate.search.methods import Search

        chosen = {name: getattr(arguments, name) for name in ("method", "exact", "stages", "memory")}
        samples, answers = _with_codes(arguments, job)
        model = CalibrationModel(job.model)
        search = Search(model, samples, arguments.keep, Ranks.current(), arguments.out, answers=answers, **chosen)
        if not is_big:
            search_plan.announce(plan)
        result = search.run()
        result.held_out = assess(model, result, job.held_out, job.tokenizer, arguments.questions, arguments.memory)
    if not job.is_first_rank:
        return None
    result.save(arguments.out)
    report = {
        **job.report,
        **result.to_json(),
        **pattern.engine_flags(model.family, result.pattern.to_config() | model.option_keys),
        "engines": pattern.engines_for(model.family),
        "verdict": verdict.on_search(result.held_out),
        "streamed": model.is_streamed,
        "samples": len(job.samples),
        "paper_passes": paper_passes(result, model.depth),
        "machine": info.machine(info.run(), options.chosen_device(arguments).type),
        "out": str(arguments.out),
        "report": str(page),
    }
    html.write(page, report)
    return report


def render(report: dict[str, Any]) -> str:
    if report.get("dry_run"):
        return "\n\n".join([search_plan.render(report), *(f"FAILED: {reason}" for reason in report["failures"])])
    held, baseline = report["held_out"], report["held_out"]["baseline"]
    points = {"all": held["searched"][0], "uniform": held["uniform"][-1], "searched": held["searched"][-1]}
    rows = [["", "pattern", "held-out loss"]]
    if report["approximate"]:
        rows.append([baseline["name"], "", f"{baseline['loss']:.4f}"])
    rows += [[name, point["pattern"], f"{point['loss']:.4f}"] for name, point in points.items()]
    speed_up = held["seconds"].get("unpatched", held["seconds"]["all"]) / held["seconds"]["searched"]
    facts = [
        f"{text.kept(report['pattern'])} run, {speed_up:.2f}x as fast as the {baseline['name']} model at "
        f"{held['tokens']:,} tokens{', reading included' * report['streamed']}.",
        f"The search took {text.duration(report['seconds'])}: {report['layer_passes']:,} layer passes on each of "
        f"{report['samples']} samples, where the paper's takes {report['paper_passes']:,}.",
        f"Wrote {report['out']} and {report['report']}.",
    ]
    paragraphs = [
        text.table(rows, left=2),
        held["retrieval"] and text.table(verdict.retrieval_rows(held["retrieval"])),
        "\n".join(report["verdict"]),
        report["approximate"] and verdict.approximation(report["top_k"]),
        "\n".join(facts),
        *(f"{name}:\n  {report[name.lower()]}" for name in report["engines"]),
    ]
    return "\n\n".join(filter(None, paragraphs))


def _with_codes(arguments: argparse.Namespace, job: calibration.Job) -> tuple[list[Any], list[Any] | None]:
    """The samples to search on, and the answers in them, if they have room for any."""
    from indexcache.calibrate.retrieval import CODES_PER_SAMPLE, hide_codes

    codes = arguments.codes
    if codes is None:
        began_without = is_search_file(arguments.out) and "answers" not in SearchResult.load(arguments.out).identity
        codes = 0 if began_without else CODES_PER_SAMPLE
    samples = [hide_codes(x[0].tolist(), job.tokenizer, codes, f"search {i}") for i, x in enumerate(job.samples)]
    answers = [sample.answers for sample in samples] if any(sample.questions for sample in samples) else None
    return [sample.tokens for sample in samples], answers


def _stages(value: str) -> int | list[int]:
    return [*map(options.at_least(0), value.split(","))] if "," in value else options.at_least(1)(value)
