"""Hold a conversation about a file, which the model reads only once."""

import argparse
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from indexcache.calibrate import verdict
from indexcache.calibrate.corpus.records import mended
from indexcache.cli import generation
from indexcache.cli import model_options as models
from indexcache.files import read_text
from indexcache.protocols import LanguageModel, Tokenizer

_EARLIER_REPLY = "(the earlier reply)"


def configure(parser: argparse.ArgumentParser) -> None:
    models.configure(parser)
    parser.add_argument("--file", metavar="FILE", help="plain text, which comes before the first message")
    parser.add_argument("--system", metavar="TEXT", help="the system message (default: the template's)")
    generation.configure(parser, max_new_tokens=512)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    content = "" if arguments.file is None else read_text(arguments.file)
    if arguments.file is not None and not content.strip():
        raise ValueError(f"{arguments.file} has no text")
    described = models.describe(arguments)
    tokenizer = described.tokenizer
    system = [] if arguments.system is None else [{"role": "system", "content": mended(arguments.system)}]
    _next_turn(tokenizer, system, "Hello")  # a template that cannot serve fails before the weights load
    model, report = models.load_patched(arguments, described)
    if report["approximate"]:
        warnings.warn(verdict.approximation(described.top_k), stacklevel=1)

    generation.seed(arguments)
    history: list[int] = []  # it only grows, so that even a cache which cannot be cut back stays valid
    turns, cache = [], None
    for message in _messages():
        if history:
            words = _next_turn(tokenizer, system, message)
        else:
            words = generation.chat_text(tokenizer, [*system, _from_user(generation.about(content, message))])
        added = tokenizer(words, add_special_tokens=False, verbose=False).input_ids
        history += added
        described.warn_if_too_long("the conversation", len(history))
        reply = generation.continuation(model, tokenizer, history, arguments, cache)
        history, cache = history + _without_end(model, reply.tokens), reply.cache
        counts = {"prompt_tokens": len(added), "new_tokens": len(reply.tokens), "seconds": reply.seconds}
        turns.append({"message": message, "text": reply.text, **counts})
        if not arguments.json:
            print(flush=True)
    return {**report, "file": arguments.file, "turns": turns}


def render(report: dict[str, Any]) -> str:
    """`run` has printed the replies as they came."""
    return ""


def _messages() -> Iterator[str]:
    """Each line of standard input that is not blank."""
    is_typed = sys.stdin.isatty()
    if is_typed:
        print("Type a message on one line. Ctrl-D ends the chat.", file=sys.stderr)
    while True:
        if is_typed:
            print("\n> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if message := mended(line).removeprefix("\ufeff").strip():
            yield message


def _next_turn(tokenizer: Tokenizer, system: list[dict[str, str]], message: str) -> str:
    """What the template puts between the last word of a reply and the first of the next."""
    earlier = [*system, _from_user("Hello"), {"role": "assistant", "content": _EARLIER_REPLY}]
    _, found, words = generation.chat_text(tokenizer, [*earlier, _from_user(message)]).partition(_EARLIER_REPLY)
    if not found:
        raise ValueError("this model's chat template leaves out earlier replies, so it holds no conversation")
    return words


def _from_user(content: str) -> dict[str, str]:
    return {"role": "user", "content": content}


def _without_end(model: LanguageModel, reply: list[int]) -> list[int]:
    """The template ends a reply in its own way. The cache lacks the last token, so that one can go."""
    ends = model.generation_config.eos_token_id
    return reply[:-1] if reply[-1] in (ends if isinstance(ends, list) else [ends]) else reply
