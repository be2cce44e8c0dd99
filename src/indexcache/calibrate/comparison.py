"""The retrieval test for some patterns, always beside the model that they stand in for."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from indexcache.calibrate import intervals, retrieval
from indexcache.calibrate.calibration_model import CalibrationModel
from indexcache.calibrate.sweep.run import DEFAULT_MEMORY, Letters, sweep
from indexcache.protocols import Tokenizer

DEPTH_BANDS = 4


def default_lengths(model: CalibrationModel, context: int) -> list[int]:
    """The context and its half, unless every key is selected at that length."""
    return [length for length in (context // 2, context) if length > model.dense_length]


def compare_retrieval(
    model: CalibrationModel,
    patterns: dict[str, str],
    text: Sequence[int],
    tokenizer: Tokenizer,
    *,
    lengths: Sequence[int],
    questions: int,
    seed: int = 0,
    memory: int = DEFAULT_MEMORY,
) -> dict[str, Any] | None:
    """Asks `questions` at each length, of the baseline and of each named pattern. None if no code fits."""
    samples = [x for length in lengths for x in retrieval.make_samples(text, tokenizer, length, questions, seed)]
    if not samples:
        return None
    named: dict[str, Letters] = {"baseline": model.baseline_pattern, **patterns}
    with model.eval_mode():
        marks = ask(model, samples, list(named.values()), memory)
    found = {name: marks[pattern] for name, pattern in named.items()}

    asked = [(x.tokens.shape[1], int(question.depth * DEPTH_BANDS)) for x in samples for question in x.questions]

    def tally(length: int | None = None, band: int | None = None) -> dict[str, Any]:
        chosen = [i for i, place in enumerate(asked) if length in (None, place[0]) and band in (None, place[1])]
        return {"questions": len(chosen), "found": {name: sum(x[i] for i in chosen) for name, x in found.items()}}

    return {
        "baseline": model.baseline_name,
        "seed": seed,
        **tally(),
        "difference": {name: intervals.of_shares(found[name], found["baseline"]) for name in patterns},
        "lengths": [
            {"tokens": length, **tally(length), "depths": [tally(length, band) for band in range(DEPTH_BANDS)]}
            for length in sorted({length for length, _ in asked})
        ],
    }


def ask(
    model: CalibrationModel, samples: list[retrieval.Sample], patterns: list[Letters], memory: int = DEFAULT_MEMORY
) -> dict[Letters, list[bool]]:
    """Under each pattern, whether the model finds the code of each question of each sample."""

    def answered(number: int, hidden: Tensor) -> list[bool]:
        before_answers = samples[number].answers[0].nonzero()[:, 0].to(hidden.device) - 1
        return retrieval.mark(samples[number], model.logits(hidden[0, before_answers]).argmax(-1))

    marks = sweep(model, [x.tokens.to(model.device) for x in samples], patterns, answered, memory, "Retrieving")
    return {pattern: [mark for sample in by_sample for mark in sample] for pattern, by_sample in marks.items()}
