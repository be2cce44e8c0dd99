"""The kinds of question in the retrieval test, as text. Imports no torch."""

import itertools
import random
import string
import uuid
from collections.abc import Callable
from typing import NamedTuple

_THINGS = (
    "anchor apple basket bicycle bridge candle castle desert dragon engine feather forest garden hammer harbor island "
    "jacket kettle ladder lantern market mirror needle orchard pencil pillow rabbit river saddle temple tunnel window"
)
_QUALITIES = (
    "ancient bitter black blue bright broken calm cold dark dusty early empty famous gentle golden green heavy hidden "
    "hollow little lonely narrow new noisy purple quiet red round silver soft white wooden"
)

MAX_TASKS = len(_THINGS.split())  # that are asked about in one sample
CROWD = MAX_TASKS * len(_QUALITIES.split())  # that a crowded kind can make


class Task(NamedTuple):
    statements: list[str]  # to be hidden in this order
    question: list[str]  # parts that are given and parts that the model must produce, in turn


class QuestionKind(NamedTuple):
    tasks: Callable[[random.Random, int], list[Task]]  # so many, with different keys
    is_crowded: bool = False  # whether it hides among others like it, rather than in the text


def _codes(rng: random.Random, count: int) -> list[Task]:
    return [_fact(f"The secret code for the {thing} is", _code(rng)) for thing in rng.sample(_THINGS.split(), count)]


def _similar_codes(rng: random.Random, count: int) -> list[Task]:
    keys = rng.sample(list(itertools.product(_QUALITIES.split(), _THINGS.split())), count)
    return [_fact(f"The secret code for the {quality} {thing} is", _code(rng)) for quality, thing in keys]


def _uuids(rng: random.Random, count: int) -> list[Task]:
    def draw() -> str:
        return str(uuid.UUID(int=rng.getrandbits(128), version=4))

    return [_fact(f"The key {draw()} opens", draw()) for _ in range(count)]


def _values(rng: random.Random, count: int) -> list[Task]:
    """A key has three values. Two are given, in any order, so that only one answer is right."""
    tasks = []
    for thing in rng.sample(_THINGS.split(), count):
        values = [_code(rng) for _ in range(3)]
        first, second, third = rng.sample(values, 3)
        statements = [f"\nOne lucky number of the {thing} is {value}.\n" for value in values]
        prompt = f"\nBesides {first} and {second}, one lucky number of the {thing} is"
        tasks.append(Task(statements, [prompt, f" {third}", ".\n"]))
    return tasks


def _chains(rng: random.Random, count: int) -> list[Task]:
    """A value passes through three variables, and is traced back from the last, a step at a time."""
    tasks = []
    for _ in range(count):
        first, second, third = ("".join(rng.choices(string.ascii_uppercase, k=5)) for _ in range(3))
        value = _code(rng)
        steps = [
            (f"\nlet {name} =", f" {source}") for name, source in ((first, value), (second, first), (third, second))
        ]
        statements = [f"{target}{source}\n" for target, source in steps]
        tasks.append(Task(statements, [*itertools.chain(*steps[::-1]), "\n"]))
    return tasks


def _fact(prompt: str, answer: str) -> Task:
    return Task([f"\n{prompt} {answer}.\n"], [f"\n{prompt}", f" {answer}", ".\n"])


def _code(rng: random.Random) -> str:
    return str(rng.randrange(10_000, 100_000))


KINDS = {
    "prose": QuestionKind(_codes),
    "crowd": QuestionKind(_similar_codes, is_crowded=True),
    "uuids": QuestionKind(_uuids, is_crowded=True),
    "values": QuestionKind(_values),
    "chains": QuestionKind(_chains),
}
