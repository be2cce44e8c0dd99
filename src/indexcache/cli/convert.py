"""Rewrite a Llama-style model as a stock DSA checkpoint that computes the same function."""

import argparse
import dataclasses
from typing import Any

from indexcache.cli import options
from indexcache.files import require_new_folder, user_path

DEFAULT_TOP_K = 256


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a llama, mistral or qwen2 model: a folder or a Hub name")
    parser.add_argument("out", metavar="OUT", type=user_path, help="the folder to create")
    parser.add_argument(
        "--top-k",
        metavar="K",
        type=options.at_least(1),
        default=DEFAULT_TOP_K,
        help="keys that each query attends to (default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    require_new_folder(arguments.out)

    from indexcache.convert import convert

    options.quiet_transformers()
    conversion = convert(arguments.source, arguments.out, arguments.top_k)
    return {"source": arguments.source, "out": str(arguments.out), **dataclasses.asdict(conversion)}


def render(report: dict[str, Any]) -> str:
    return (
        f"Wrote {report['out']}: {report['layers']} DSA layers, k={report['top_k']}, "
        f"with indexers fitted on {report['fitted_on']}.\n"
        f"With every key selected, its fp32 logits are within {report['logit_error']:.1e} of the source's."
    )
