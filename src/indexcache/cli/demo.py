"""Make a small real model faster, and then race stock transformers on a DSA model made from it."""

import argparse
from typing import Any

from indexcache.calibrate import verdict
from indexcache.cli import info, options, text
from indexcache.sample import DEMO_MODEL


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--source", default=DEMO_MODEL, help="a Llama-style model (default: %(default)s)")
    parser.add_argument(
        "--context", metavar="N", type=options.at_least(32), help="for the dense model (default: its own, up to 8192)"
    )
    parser.add_argument(
        "--tokens", metavar="N", type=options.at_least(2), default=2048, help="of the race (default: %(default)s)"
    )
    options.add_dtype(parser)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    from indexcache.bench import demo_gain, demo_race

    options.quiet_transformers()
    machine, dtype = info.run(), options.chosen_dtype(arguments)
    race = demo_race.measure(arguments.source, dtype, arguments.tokens)  # first, since it takes fewer kinds of model
    return {
        "source": arguments.source,
        "dense": demo_gain.measure(arguments.source, dtype, arguments.context),
        **race,
        "dtype": options.dtype_name(dtype),
        "backend": machine["devices"]["cpu"]["chosen"],
        "machine": machine,
    }


def render(report: dict[str, Any]) -> str:
    heading = f"{report['source']}, {report['dtype']}\n{info.machine(report['machine'])}"
    return "\n\n".join([heading, *_render_gain(report["dense"]), *_render_race(report)])


def _render_gain(gain: dict[str, Any]) -> list[str]:
    dense = gain["runs"][0]
    rows = [["", "Full layers", "first token", "tokens a second", "perplexity", "codes found"]]
    for row in gain["runs"]:
        first, rate = row["first_token_seconds"], row["tokens_per_second"]
        rows.append(
            [
                row["name"],
                str(row["pattern"].count("F")) if row["pattern"] else "-",
                f"{text.duration(first)} ({dense['first_token_seconds'] / first:.1f}x)",
                f"{rate:.1f} ({rate / dense['tokens_per_second']:.1f}x)",
                f"{row['perplexity']:.2f}",
                f"{row['codes_found']} of {gain['questions']}",
            ]
        )
    return [
        f"As it is, with k={gain['top_k']}: {gain['tokens']:,} tokens of Python's documentation, which hide some codes",
        text.table(rows),
        f"{verdict.approximation(gain['top_k'])}\n"
        "So few codes show only large changes; `indexcache eval --questions` asks for more.",
    ]


def _render_race(report: dict[str, Any]) -> list[str]:
    stock = report["runs"][1]["seconds"]
    rows = [["", "indexers", "time", "speed-up", "peak memory", "perplexity"]]
    for row in report["runs"]:
        pattern, seconds = row["pattern"], row["seconds"]
        indexers, gain = (str(pattern.count("F")), f"{stock / seconds:.1f}x") if pattern else ("-", "-")
        peak = text.memory(row["peak_bytes"])
        rows.append([row["name"], indexers, text.duration(seconds), gain, peak, f"{row['perplexity']:.2f}"])
    return [
        f"As a DSA model, with k={report['top_k']}: {report['tokens']:,} tokens",
        text.table(rows),
        "Peak memory is beyond the weights. The conversion is for studying DSA: it widens every head, so it\n"
        f"does more work than its dense source. The converted model is in\n{report['model']}",
    ]
