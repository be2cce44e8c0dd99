"""Continue a prompt, printing the text as it comes."""

import argparse
import math
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

from indexcache.calibrate import verdict
from indexcache.calibrate.corpus.records import mended
from indexcache.cli import model_options as models
from indexcache.cli import options, text
from indexcache.files import read_stream, read_text
from indexcache.progress import bar
from indexcache.protocols import Tensor, Tokenizer

_PROMPT_CONTEXT = 8  # tokens that are decoded again with the new ones


def configure(parser: argparse.ArgumentParser) -> None:
    models.configure(parser)
    prompt = parser.add_mutually_exclusive_group()
    prompt.add_argument("--prompt", metavar="TEXT", default="Once upon a time", help='(default: "%(default)s")')
    prompt.add_argument("--prompt-file", metavar="FILE", help="read the prompt from a file, or - for standard input")
    parser.add_argument("--chat", action="store_true", help="wrap the prompt in the model's chat template")
    parser.add_argument(
        "--max-new-tokens", metavar="N", type=options.at_least(1), default=64, help="(default: %(default)s)"
    )
    parser.add_argument("--temperature", metavar="T", type=float, default=0.0, help="0, the default, is greedy")
    parser.add_argument("--seed", metavar="N", type=options.at_least(0), help="makes sampling repeatable")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    if not 0 <= arguments.temperature < math.inf:
        raise ValueError(f"--temperature must be 0 or more, not {arguments.temperature}")
    prompt = mended(arguments.prompt)
    if (path := arguments.prompt_file) is not None:
        prompt = read_stream(sys.stdin.buffer, "standard input") if path == "-" else read_text(path)
    if not prompt:
        raise ValueError("the prompt is empty")

    import torch

    described = models.describe(arguments)
    tokenizer = described.tokenizer
    input_ids = _encode(tokenizer, prompt, arguments.chat).input_ids
    model, report = models.load_patched(arguments, described)
    length = input_ids.shape[1]
    if report["approximate"] and length + arguments.max_new_tokens > described.top_k:
        warnings.warn(verdict.approximation(described.top_k), stacklevel=1)
    if arguments.seed is not None:
        torch.manual_seed(arguments.seed)
    sampling = {"temperature": arguments.temperature} if arguments.temperature else {}

    with bar(None, "Generating", "token", arguments.max_new_tokens, shown=arguments.json) as progress:

        def show(piece: str) -> None:
            if arguments.json:
                progress.update()
            else:
                print(text.printable(piece), end="", flush=True)

        if not (arguments.chat or arguments.json):
            show(prompt)
        streamer, started = _Streamer(tokenizer, show), time.perf_counter()
        output = model.generate(
            input_ids=input_ids.to(model.device),
            attention_mask=torch.ones_like(input_ids, device=model.device),
            max_new_tokens=arguments.max_new_tokens,
            do_sample=bool(sampling),
            num_beams=1,
            streamer=streamer,
            **sampling,
        )
    return {
        **report,
        "prompt": prompt,
        "chat": arguments.chat,
        "text": streamer.text,
        "prompt_tokens": length,
        "new_tokens": output.shape[1] - length,
        "seconds": time.perf_counter() - started,
    }


def render(report: dict[str, Any]) -> str:
    """`run` has printed the text as it came, but for the end of its line."""
    return ""


class _Streamer:
    """What transformers calls with the prompt, then with each new token, and then at the end."""

    def __init__(self, tokenizer: Tokenizer, show: Callable[[str], None]) -> None:
        self._tokenizer, self._show = tokenizer, show
        self._tokens: list[int] = []
        self._prompt_characters: int | None = None
        self.text = ""  # what has been shown

    def put(self, tokens: Tensor) -> None:
        if self._prompt_characters is None:
            # Decoding the new tokens alone would lose the space before them with some tokenizers.
            self._tokens = tokens.flatten().tolist()[-_PROMPT_CONTEXT:]
            self._prompt_characters = len(self._decoded())
            return
        self._tokens += tokens.flatten().tolist()
        self._extend(self._decoded().rstrip("\ufffd"))  # the rest of that character may be in the next token

    def end(self) -> None:
        self._extend(self._decoded())

    def _extend(self, decoded: str) -> None:
        piece = decoded[self._prompt_characters :][len(self.text) :]
        self.text += piece
        self._show(piece)

    def _decoded(self) -> str:
        # Cleaning up would take back spaces that have been shown.
        return self._tokenizer.decode(self._tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def _encode(tokenizer: Tokenizer, prompt: str, chat: bool) -> Any:
    if not chat:
        return tokenizer(prompt, return_tensors="pt", verbose=False)
    if not tokenizer.chat_template:
        raise ValueError("--chat needs a chat template, and this model's tokenizer has none")
    messages = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
