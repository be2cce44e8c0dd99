"""A test of long generation: the model copies a passage from far back, each token following from its own last one."""

import difflib
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from indexcache.calibrate.calibration_model import CalibrationModel
from indexcache.calibrate.sweep.run import Letters
from indexcache.progress import bar
from indexcache.protocols import LanguageModel, Tokenizer

_OPENING, _CLOSING = "\n\n<passage>\n", "\n</passage>\n\n"
_REQUEST = f"\n\nHere is that passage again, word for word.{_OPENING}"
_CUE = 16  # the first tokens of the passage, which are given
_MIN_RUN = 4  # of tokens. Shorter matches are found in any text.


def compare_copying(
    model: CalibrationModel, pattern: str, text: Sequence[int], tokenizer: Tokenizer, *, length: int, tokens: int
) -> dict[str, Any] | None:
    """Up to `tokens` are generated, and a quarter of `length`, which includes them. None if the prompt has no room."""
    prompt, passage = copying_task(text, tokenizer, length, min(tokens, length // 4))
    if not passage:
        return None
    named: dict[str, Letters] = {"baseline": model.baseline_pattern, "patched": pattern}
    if model.is_baseline(pattern):
        named["baseline"] = pattern
    marks = {}
    with model.eval_mode():
        for letters in dict.fromkeys(named.values()):
            model.set_letters(letters)
            marks[letters] = mark_copy(
                _greedy(model.model, torch.tensor([prompt]).to(model.device), len(passage)), passage
            )
    return {"context": length, "tokens": len(passage), **{name: marks[letters] for name, letters in named.items()}}


def copying_task(text: Sequence[int], tokenizer: Tokenizer, length: int, tokens: int) -> tuple[list[int], list[int]]:
    """A prompt with the passage a quarter of the way into its other text, and the `tokens` that should follow it."""
    opening, closing, request = tokenizer([_OPENING, _CLOSING, _REQUEST], add_special_tokens=False).input_ids
    room = length - 2 * (tokens + _CUE) - len(opening + closing + request)
    if room < 4 or not tokens:
        return [], []
    endless = itertools.cycle(text)
    before, passage, after = ([*itertools.islice(endless, n)] for n in (room // 4, _CUE + tokens, room - room // 4))
    return before + opening + passage + closing + after + request + passage[:_CUE], passage[_CUE:]


def mark_copy(generated: list[int], passage: list[int]) -> dict[str, int]:
    """The passage's tokens that were copied in their order, and those before the first error."""
    runs = difflib.SequenceMatcher(None, passage, generated, autojunk=False).get_matching_blocks()
    errors = (place for place, token in enumerate(passage) if generated[place] != token)
    return {"copied": sum(x.size for x in runs if x.size >= _MIN_RUN), "before_error": next(errors, len(passage))}


@torch.no_grad()
def _greedy(model: LanguageModel, tokens: torch.Tensor, count: int) -> list[int]:
    """`generate` would apply the model's own settings, such as a penalty on repeats, and stop at an end token."""
    generated, cache = [], None
    for _ in bar(range(count), "Copying", "token"):
        output = model(input_ids=tokens, cache=cache, use_cache=True, logits_to_keep=1)
        tokens, cache = output.logits[:, -1:].argmax(-1).to(tokens.device), output.cache
        generated.append(int(tokens))
    return generated
