"""The retrieval test's samples: statements are hidden in a text, and asked about at its end.

A pattern can keep the loss low and still lose the few tokens that matter, which this shows. All the questions follow
one text, each with its right answer, so one forward pass marks them all: an answer is found if the model's likeliest
token is right at each of its places.
"""

import bisect
import itertools
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from indexcache.calibrate.tasks import CROWD, KINDS, MAX_TASKS, Task
from indexcache.protocols import Tokenizer

CODES_PER_SAMPLE = 16  # that a search hides


class Question(NamedTuple):
    answer: list[int]  # the places of the tokens that the model must produce
    depth: float  # where its first statement was hidden: 0 is the start of the text, and 1 its end


@dataclass(frozen=True)
class Sample:
    kind: str
    tokens: Tensor  # [1,T]
    questions: list[Question]

    @property
    def answers(self) -> Tensor:
        """bool [1,T]: the tokens of all the answers."""
        marks = torch.zeros_like(self.tokens, dtype=torch.bool)
        for question in self.questions:
            marks[:, question.answer] = True
        return marks


class _Encoded(NamedTuple):
    statements: list[list[int]]
    question: list[int]
    answer: list[int]  # places in the question

    @property
    def size(self) -> int:
        return sum(map(len, self.statements)) + len(self.question)


def hide_codes(text: Sequence[int], tokenizer: Tokenizer, codes: int, seed: int | str) -> Sample:
    """A sample to search on. A saved search knows its samples, so these tokens must never change."""
    return _sample("prose", text, tokenizer, min(codes, CODES_PER_SAMPLE), random.Random(seed))


def make_samples(
    text: Sequence[int], tokenizer: Tokenizer, length: int, questions: int, seed: int, kind: str = "prose"
) -> list[Sample]:
    """Samples of `length` tokens that hold `questions` in all, or none if none fits. A short text is repeated."""
    lead = [token for token in text[:1] if token == tokenizer.bos_token_id]
    endless = itertools.cycle(text[len(lead) :])
    samples: list[Sample] = []
    while questions > 0:
        filler = [*lead, *itertools.islice(endless, length - len(lead))]
        rng = random.Random(f"{seed} {kind} {length} {len(samples)}")
        sample = _sample(kind, filler, tokenizer, min(questions, MAX_TASKS), rng)
        if not sample.questions:
            break
        samples.append(sample)
        questions -= len(sample.questions)
    return samples


def mark(sample: Sample, predictions: Tensor) -> list[bool]:
    """For each question, whether it is answered by the likeliest tokens at the places of `sample.answers`."""
    is_right = predictions.cpu() == sample.tokens[sample.answers]
    return [bool(part.all()) for part in is_right.split([len(question.answer) for question in sample.questions])]


def _sample(kind: str, text: Sequence[int], tokenizer: Tokenizer, count: int, rng: random.Random) -> Sample:
    """As long as `text`, up to half of which gives way to the statements and questions of `count` tasks."""
    make_tasks, is_crowded = KINDS[kind]
    tasks = make_tasks(rng, CROWD if is_crowded else count)
    asked = [_encoded(task, tokenizer) for task in tasks[:count]]
    while sum(task.size for task in asked) > len(text) // 2:
        asked.pop()
    room = len(text) - sum(task.size for task in asked)

    # The first token stays first, since it may be the model's own mark.
    pieces: Iterable[list[int]] = ([token] for token in text[1:])
    if is_crowded:
        pieces = itertools.cycle(_encode(task.statements[0], tokenizer) for task in tasks[count:])
    filler, breaks = [text[0]], [1]
    for piece in pieces:
        if len(filler) == room:
            break
        filler += piece[: room - len(filler)]
        breaks.append(len(filler))

    tokens, depths = _hidden(asked, filler, breaks, rng)
    questions = []
    for number in rng.sample(range(len(asked)), len(asked)):
        questions.append(Question([len(tokens) + place for place in asked[number].answer], depths[number]))
        tokens += asked[number].question
    return Sample(kind, torch.tensor([tokens]), questions)


def _hidden(
    tasks: list[_Encoded], filler: list[int], breaks: list[int], rng: random.Random
) -> tuple[list[int], dict[int, float]]:
    """The filler with a statement in each equal part of it, at one of the `breaks`, and each task's depth."""
    turns = [number for number, task in enumerate(tasks) for _ in task.statements]
    if len(turns) > len(tasks):
        rng.shuffle(turns)
    statements = [iter(task.statements) for task in tasks]
    tokens: list[int] = []
    depths: dict[int, float] = {}
    start = 0
    for part, number in enumerate(turns):
        depth = (part + rng.random()) / len(turns)
        stop = breaks[bisect.bisect_left(breaks, round(depth * len(filler)))]
        tokens += filler[start:stop] + next(statements[number])
        depths.setdefault(number, depth)
        start = stop
    return tokens + filler[start:], depths


def _encoded(task: Task, tokenizer: Tokenizer) -> _Encoded:
    beginnings = [_encode(words, tokenizer) for words in itertools.accumulate(task.question)]
    spans = zip(beginnings[::2], beginnings[1::2], strict=False)
    answer = [place for before, after in spans for place in range(len(before), len(after))]
    return _Encoded([_encode(statement, tokenizer) for statement in task.statements], beginnings[-1], answer)


def _encode(words: str, tokenizer: Tokenizer) -> list[int]:
    return tokenizer(words, add_special_tokens=False).input_ids
