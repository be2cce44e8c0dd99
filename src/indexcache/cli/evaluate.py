"""Measure a model's loss on some text, and how well it retrieves and copies from it, under a sharing pattern."""

import argparse
import math
import warnings
from typing import Any

from indexcache.calibrate import data, intervals, verdict
from indexcache.calibrate.tasks import KINDS
from indexcache.cli import corpus, options, text
from indexcache.cli import model_options as models

_CHARACTERS_PER_TOKEN = 64  # far above any tokenizer's average; bounds how much text --max-tokens needs
_SERVED_CONTEXT = 8192
_MAX_LENGTH = 1 << 20  # of the retrieval test, unless the model's own limit is higher


def configure(parser: argparse.ArgumentParser) -> None:
    length = options.at_least(2)
    models.configure(parser)
    corpus.configure(parser)
    parser.add_argument(
        "--context", metavar="N", type=length, help="tokens in a window (default: 8,192 or 8 times k, if that is more)"
    )
    parser.add_argument("--max-tokens", metavar="N", type=length, help="take the loss on no more than this many")
    options.add_memory(parser)
    options.add_questions(parser, default=16)
    parser.add_argument(
        "--kinds", choices=KINDS, type=str.lower, nargs="+", default=list(KINDS), help="of question (default: all)"
    )
    parser.add_argument("--lengths", metavar="N", type=length, nargs="+", help="of that test (default: a window)")
    parser.add_argument("--seed", metavar="N", type=options.at_least(0), default=0, help="of its codes (default: 0)")
    parser.add_argument(
        "--copy-tokens",
        metavar="N",
        type=options.at_least(0),
        help="to generate in the copying test; 0 leaves it out (default: 1000, but 0 if streamed or with no questions)",
    )
    parser.add_argument(
        "--min-answers",
        metavar="SHARE",
        type=options.share,
        help="fail below this share of the baseline's, such as 95%%",
    )
    parser.add_argument("--max-added-loss", metavar="NATS", type=options.amount, help="fail above this, such as 0.03")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    if arguments.min_answers and not arguments.questions:
        raise ValueError("--min-answers needs --questions above 0")
    documents = corpus.read(arguments, strip=False) or []

    from indexcache.calibrate.calibration_model import CalibrationModel
    from indexcache.calibrate.comparison import compare_retrieval
    from indexcache.calibrate.copying import compare_copying
    from indexcache.calibrate.text_loss import added_loss, evaluate_pattern, windows

    described = models.describe(arguments)
    context, lengths = _context_and_lengths(arguments, described)
    tokenizer = described.tokenizer
    content = data.joined(documents, tokenizer)
    if arguments.max_tokens:
        content = content[: arguments.max_tokens * _CHARACTERS_PER_TOKEN]
    tokens = data.tokenized(content, tokenizer)
    runs = windows(tokens[: arguments.max_tokens], context)
    patched, report = models.load_patched(arguments, described)
    longest, pattern = runs[0].shape[1], report["pattern"]
    if longest <= described.dense_length:
        warnings.warn(f"{longest} tokens fit in k={report['top_k']}, so every pattern gives this loss", stacklevel=1)
    model = CalibrationModel(patched)
    result = baseline = evaluate_pattern(model, pattern, runs, arguments.memory)
    if not math.isfinite(result.perplexity):
        raise ValueError(f"the loss is {result.loss}; the model's weights or activations are not finite")
    if not model.is_baseline(pattern):
        label = f"Evaluating, {model.baseline_name}"
        baseline = evaluate_pattern(model, model.baseline_pattern, runs, arguments.memory, label)

    retrieval = compare_retrieval(
        model,
        {"patched": pattern},
        tokens,
        tokenizer,
        lengths=lengths,
        questions=arguments.questions,
        kinds=list(dict.fromkeys(arguments.kinds)),
        share=float(arguments.min_answers or intervals.DEFAULT_SHARE),
        seed=arguments.seed,
        memory=arguments.memory,
    )
    copied = arguments.copy_tokens
    if copied is None:  # a streamed model would be read again for every token
        copied = 1000 if arguments.questions and not model.is_streamed else 0
    report |= {
        "context": longest,
        "tokens": len(result.losses),
        "loss": result.loss,
        "perplexity": result.perplexity,
        "seconds": result.seconds,
        "baseline": {"name": model.baseline_name, "loss": baseline.loss, "seconds": baseline.seconds},
        "added_loss": added_loss(result, baseline),
        "retrieval": retrieval,
        "copying": compare_copying(model, pattern, tokens, tokenizer, length=max(lengths, default=0), tokens=copied),
    }
    return report | {"failures": _failures(arguments, report)}


def render(report: dict[str, Any]) -> str:
    baseline, retrieval = report["baseline"], report["retrieval"]
    rows = [
        ["pattern", f"{report['pattern']} ({text.kept(report['pattern'])}, k={report['top_k']})"],
        ["tokens", f"{report['tokens']:,} predicted, in windows of up to {report['context']:,}"],
        ["loss", f"{report['loss']:.4f} nats a token ({baseline['name']}: {baseline['loss']:.4f})"],
        ["added loss", verdict.nats(report["added_loss"])],
        ["perplexity", f"{report['perplexity']:.3f}"],
        ["time", f"{text.duration(report['seconds'])} ({report['backend']} back end, {report['dtype']})"],
    ]
    paragraphs, sentences = [text.table(rows, left=2)], []
    if retrieval is not None:
        paragraphs.append(text.table(verdict.retrieval_rows(retrieval)))
        sentences.append(verdict.on_retrieval(retrieval, "patched"))
        if retrieval["found"]["baseline"]:
            sentences.append(verdict.on_standing(retrieval["standing"]["patched"], baseline["name"]))
    if report["copying"] is not None:
        sentences.append(verdict.on_copying(report["copying"], baseline["name"]))
    sentences.append("Each margin is that of a 95% interval.")
    if report["approximate"]:
        sentences.append(verdict.approximation(report["top_k"]))
    return "\n\n".join([*paragraphs, "\n".join(sentences), *(f"FAILED: {reason}" for reason in report["failures"])])


def _context_and_lengths(arguments: argparse.Namespace, described: models.Description) -> tuple[int, list[int]]:
    """The tokens in a window of the loss, and in the samples of the other tests."""
    context = arguments.context or min(max(_SERVED_CONTEXT, described.default_context), described.limit)
    if arguments.lengths is None:
        lengths = [length for length in [min(context, described.limit)] if length > described.dense_length]
    else:
        lengths = sorted(set(arguments.lengths))
        if lengths[-1] > (most := max(_MAX_LENGTH, described.limit)):
            raise ValueError(
                f"--lengths has {lengths[-1]:,}, but for this model the test takes at most {most:,} tokens"
            )
        described.warn_if_too_long("--lengths", lengths[-1])
        if lengths[0] <= described.dense_length:
            warnings.warn(
                f"--lengths has {lengths[0]:,}, where every key is selected and nothing can be lost", stacklevel=1
            )
    described.warn_if_too_long("--context", context)
    return context, lengths


def _failures(arguments: argparse.Namespace, report: dict[str, Any]) -> list[str]:
    """By the measured figures, and not by their intervals."""
    failures, added = [], report["added_loss"]["mean"]
    if arguments.max_added_loss is not None and added > arguments.max_added_loss:
        failures.append(f"the added loss is {added:.4f}, which is above {arguments.max_added_loss}")
    if (share := arguments.min_answers) is not None:
        found, name = (report["retrieval"] or {}).get("found", {}), report["baseline"]["name"]
        if not found:
            failures.append("no question was asked, so --min-answers cannot be checked; give --lengths above k")
        elif not found["baseline"]:
            failures.append(f"the {name} model found no answers, so --min-answers cannot be checked")
        elif found["patched"] < share * found["baseline"]:
            failures.append(
                f"{found['patched']} answers are under {share * 100.0:g}% of the {name} model's {found['baseline']}"
            )
    return failures
