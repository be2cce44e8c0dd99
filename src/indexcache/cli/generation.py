"""What `generate` and `chat` share: their options, and showing text as it is generated."""

import argparse
import time
from collections.abc import Callable
from typing import NamedTuple

from indexcache.cli import options, text
from indexcache.progress import bar
from indexcache.protocols import Cache, LanguageModel, Tensor, Tokenizer

_PROMPT_CONTEXT = 8  # tokens that are decoded again with the new ones


class Continuation(NamedTuple):
    text: str
    tokens: list[int]
    cache: Cache  # of the prompt and all those tokens but the last
    seconds: float


def configure(parser: argparse.ArgumentParser, max_new_tokens: int) -> None:
    parser.add_argument(
        "--max-new-tokens", metavar="N", type=options.at_least(1), default=max_new_tokens, help="(default: %(default)s)"
    )
    parser.add_argument(
        "--temperature", metavar="T", type=options.amount, default=0.0, help="0, the default, is greedy"
    )
    parser.add_argument("--seed", metavar="N", type=options.at_least(0), help="makes sampling repeatable")


def seed(arguments: argparse.Namespace) -> None:
    import torch

    if arguments.seed is not None:
        torch.manual_seed(arguments.seed)


def about(content: str, request: str) -> str:
    """A request follows the file that it is about, so that it is among the latest tokens, which every layer keeps."""
    return f"{content.rstrip()}\n\n{request}" if content else request


def chat_text(tokenizer: Tokenizer, messages: list[dict[str, str]]) -> str:
    """The messages in the model's template, up to where its reply starts."""
    if not tokenizer.chat_template:
        raise ValueError("a chat needs a chat template, and this model's tokenizer has none; use an instruct model")
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


def continuation(
    model: LanguageModel, tokenizer: Tokenizer, prompt: list[int], arguments: argparse.Namespace, cache: Cache = None
) -> Continuation:
    """It is printed as it comes, but for --json. `cache` holds the start of the prompt."""
    import torch

    input_ids = torch.tensor([prompt], device=model.device)
    sampling = {"temperature": arguments.temperature} if arguments.temperature else {}
    with bar(None, "Generating", "token", arguments.max_new_tokens, shown=arguments.json) as progress:

        def show(piece: str) -> None:
            if arguments.json:
                progress.update()
            else:
                print(text.printable(piece), end="", flush=True)

        streamer, started = _Streamer(tokenizer, show), time.perf_counter()
        output = model.generate(
            input_ids=input_ids,
            attention_mask=torch.ones_like(input_ids),
            cache=cache,
            use_cache=True,
            max_new_tokens=arguments.max_new_tokens,
            do_sample=bool(sampling),
            num_beams=1,
            streamer=streamer,
            return_dict_in_generate=True,
            **sampling,
        )
    tokens = output.sequences[0, len(prompt) :].tolist()
    return Continuation(streamer.text, tokens, output.cache, time.perf_counter() - started)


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
