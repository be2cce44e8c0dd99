"""Continue a prompt, printing the text as it comes."""

import argparse
import sys
import warnings
from typing import Any

from indexcache.calibrate import verdict
from indexcache.calibrate.corpus.records import mended
from indexcache.cli import generation, text
from indexcache.cli import model_options as models
from indexcache.files import read_stream, read_text


class _DefaultPrompt(str):
    """It gives way to a file, where the same words from the user follow it."""


def configure(parser: argparse.ArgumentParser) -> None:
    models.configure(parser)
    parser.add_argument(
        "--prompt", metavar="TEXT", default=_DefaultPrompt("Once upon a time"), help='(default: "%(default)s")'
    )
    parser.add_argument(
        "--prompt-file", metavar="FILE", help="a file, or - for standard input; a --prompt then comes after it"
    )
    parser.add_argument("--chat", action="store_true", help="wrap the prompt in the model's chat template")
    generation.configure(parser, max_new_tokens=64)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    prompt = _prompt(arguments)
    described = models.describe(arguments)
    tokenizer = described.tokenizer
    whole = generation.chat_text(tokenizer, [{"role": "user", "content": prompt}]) if arguments.chat else prompt
    tokens = tokenizer(whole, add_special_tokens=not arguments.chat, verbose=False).input_ids
    described.warn_if_too_long("the prompt", len(tokens))
    model, report = models.load_patched(arguments, described)
    if report["approximate"] and len(tokens) + arguments.max_new_tokens > described.top_k:
        warnings.warn(verdict.approximation(described.top_k), stacklevel=1)

    if not (arguments.chat or arguments.json):
        print(text.printable(prompt), end="", flush=True)
    generation.seed(arguments)
    made = generation.continuation(model, tokenizer, tokens, arguments)
    return {
        **report,
        "prompt": prompt,
        "chat": arguments.chat,
        "text": made.text,
        "prompt_tokens": len(tokens),
        "new_tokens": len(made.tokens),
        "seconds": made.seconds,
    }


def render(report: dict[str, Any]) -> str:
    """`run` has printed the text as it came, but for the end of its line."""
    return ""


def _prompt(arguments: argparse.Namespace) -> str:
    prompt = mended(arguments.prompt)
    if (path := arguments.prompt_file) is not None:
        content = read_stream(sys.stdin.buffer, "standard input") if path == "-" else read_text(path)
        prompt = content if isinstance(arguments.prompt, _DefaultPrompt) else generation.about(content, prompt)
    if not prompt:
        raise ValueError("the prompt is empty")
    return prompt
