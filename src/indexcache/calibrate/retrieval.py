"""A multi-key retrieval test: codes are hidden in a text, and asked for at its end.

A pattern can keep the loss low and still lose the few tokens that matter, which this shows. All the questions follow
one text, each with its right answer, so one forward pass marks them all: a code is found if the model's likeliest token
is right at each of its places.
"""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from indexcache.protocols import Tokenizer

CODES_PER_SAMPLE = 16  # or as many as fit in a quarter of it

_THINGS = (
    "anchor apple basket bicycle bridge candle castle desert dragon engine feather forest garden hammer harbor island "
    "jacket kettle ladder lantern market mirror needle orchard pencil pillow rabbit river saddle temple tunnel window"
)


class Question(NamedTuple):
    answer: slice  # the tokens of the code, where it is asked for
    depth: float  # where it was hidden: 0 is the start of the text, and 1 its end


@dataclass(frozen=True)
class Sample:
    tokens: Tensor  # [1,T]
    questions: list[Question]

    @property
    def answers(self) -> Tensor:
        """bool [1,T]: the tokens of all the answers."""
        marks = torch.zeros_like(self.tokens, dtype=torch.bool)
        for question in self.questions:
            marks[:, question.answer] = True
        return marks


class _Fact(NamedTuple):
    tokens: list[int]  # a sentence that states a code
    code: slice


def hide_codes(text: Sequence[int], tokenizer: Tokenizer, codes: int, seed: int | str) -> Sample:
    """A sample as long as `text`, whose end gives way to up to `codes` codes and their questions."""
    rng = random.Random(seed)
    things = rng.sample(_THINGS.split(), min(codes, CODES_PER_SAMPLE))
    facts = [_fact(tokenizer, thing, rng.randrange(10_000, 100_000)) for thing in things]
    while sum(len(fact.tokens) for fact in facts) > len(text) // 4:
        facts.pop()
    filler = list(text[: len(text) - 2 * sum(len(fact.tokens) for fact in facts)])

    # One code in each equal part of the text. The first token stays first, since it may be the model's own mark.
    depths = [(part + rng.random()) / len(facts) for part in range(len(facts))]
    cuts = [0, *(max(1, round(depth * len(filler))) for depth in depths)]
    tokens: list[int] = []
    for fact, (start, stop) in zip(facts, itertools.pairwise(cuts), strict=True):
        tokens += filler[start:stop] + fact.tokens
    tokens += filler[cuts[-1] :]

    questions = []
    for fact, depth in rng.sample(list(zip(facts, depths, strict=True)), len(facts)):
        questions.append(Question(slice(len(tokens) + fact.code.start, len(tokens) + fact.code.stop), depth))
        tokens += fact.tokens
    return Sample(torch.tensor([tokens]), questions)


def make_samples(text: Sequence[int], tokenizer: Tokenizer, length: int, questions: int, seed: int) -> list[Sample]:
    """Samples of `length` tokens that hold `questions` in all, or none if no code fits. A short text is repeated."""
    lead = [token for token in text[:1] if token == tokenizer.bos_token_id]
    endless = itertools.cycle(text[len(lead) :])
    samples: list[Sample] = []
    while questions > 0:
        filler = [*lead, *itertools.islice(endless, length - len(lead))]
        sample = hide_codes(filler, tokenizer, questions, seed=f"{seed} {length} {len(samples)}")
        if not sample.questions:
            break
        samples.append(sample)
        questions -= len(sample.questions)
    return samples


def mark(sample: Sample, predictions: Tensor) -> list[bool]:
    """For each question, whether it is answered by the likeliest tokens at the places of `sample.answers`."""
    is_right = predictions.cpu() == sample.tokens[sample.answers]
    lengths = [question.answer.stop - question.answer.start for question in sample.questions]
    return [bool(part.all()) for part in is_right.split(lengths)]


def _fact(tokenizer: Tokenizer, thing: str, code: int) -> _Fact:
    def encode(words: str) -> list[int]:
        return tokenizer(words, add_special_tokens=False).input_ids

    prompt = f"\nThe secret code for the {thing} is"
    return _Fact(encode(f"{prompt} {code}.\n"), slice(len(encode(prompt)), len(encode(f"{prompt} {code}"))))
