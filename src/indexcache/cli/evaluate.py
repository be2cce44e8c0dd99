"""Measure a model's loss on some text, and how well it retrieves from it, under a sharing pattern."""

import argparse
import math
import warnings
from typing import Any

from indexcache.calibrate import data, verdict
from indexcache.cli import corpus, options, text
from indexcache.cli import model_options as models

_CHARACTERS_PER_TOKEN = 64  # far above any tokenizer's average; bounds how much text --max-tokens needs


def configure(parser: argparse.ArgumentParser) -> None:
    length = options.at_least(2)
    models.configure(parser)
    corpus.configure(parser)
    parser.add_argument("--context", metavar="N", type=length, help="tokens in a window (default: 8 times k)")
    parser.add_argument("--max-tokens", metavar="N", type=length, help="take the loss on no more than this many")
    options.add_memory(parser)
    options.add_questions(parser, default=16)
    parser.add_argument(
        "--lengths", metavar="N", type=length, nargs="+", help="of that test (default: a window, and half of one)"
    )
    parser.add_argument("--seed", metavar="N", type=options.at_least(0), default=0, help="of its codes (default: 0)")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    documents = corpus.read(arguments, strip=False) or []

    from indexcache.calibrate.calibration_model import CalibrationModel
    from indexcache.calibrate.comparison import compare_retrieval, default_lengths
    from indexcache.calibrate.text_loss import evaluate_pattern, windows

    described = models.describe(arguments)
    content = data.joined(documents, described.tokenizer)
    if arguments.max_tokens:
        content = content[: arguments.max_tokens * _CHARACTERS_PER_TOKEN]
    tokens = data.tokenized(content, described.tokenizer)
    runs = windows(tokens[: arguments.max_tokens], arguments.context or described.default_context)
    patched, report = models.load_patched(arguments, described)
    longest = runs[0].shape[1]
    if longest <= described.dense_length:
        warnings.warn(f"{longest} tokens fit in k={report['top_k']}, so every pattern gives this loss", stacklevel=1)
    model = CalibrationModel(patched)
    result = baseline = evaluate_pattern(model, report["pattern"], runs, arguments.memory)
    if not math.isfinite(result.perplexity):
        raise ValueError(f"the loss is {result.loss}; the model's weights or activations are not finite")

    if not model.is_baseline(report["pattern"]):
        baseline = evaluate_pattern(
            model, model.baseline_pattern, runs, arguments.memory, f"Evaluating, {model.baseline_name}"
        )
    retrieval = compare_retrieval(
        model,
        {"patched": report["pattern"]},
        tokens,
        described.tokenizer,
        lengths=sorted(set(arguments.lengths or default_lengths(model, longest))),
        questions=arguments.questions,
        seed=arguments.seed,
        memory=arguments.memory,
    )
    return {
        **report,
        "context": longest,
        "tokens": result.predicted,
        "loss": result.loss,
        "perplexity": result.perplexity,
        "seconds": result.seconds,
        "baseline": {"name": model.baseline_name, "loss": baseline.loss, "seconds": baseline.seconds},
        "retrieval": retrieval,
    }


def render(report: dict[str, Any]) -> str:
    baseline, retrieval = report["baseline"], report["retrieval"]
    rows = [
        ["pattern", f"{report['pattern']} ({text.kept(report['pattern'])}, k={report['top_k']})"],
        ["tokens", f"{report['tokens']:,} predicted, in windows of up to {report['context']:,}"],
        ["loss", f"{report['loss']:.4f} nats a token ({baseline['name']}: {baseline['loss']:.4f})"],
        ["perplexity", f"{report['perplexity']:.3f}"],
        ["time", f"{text.duration(report['seconds'])} ({report['backend']} back end, {report['dtype']})"],
    ]
    paragraphs = [text.table(rows, left=2)]
    if retrieval is not None:
        paragraphs += [text.table(verdict.retrieval_rows(retrieval)), verdict.on_retrieval(retrieval, "patched")]
    if report["approximate"]:
        paragraphs.append(verdict.approximation(report["top_k"]))
    return "\n\n".join(paragraphs)
