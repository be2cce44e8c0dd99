"""The retrieval test for some patterns, always beside the model that they stand in for."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from indexcache.calibrate import intervals, retrieval
from indexcache.calibrate.calibration_model import CalibrationModel
from indexcache.calibrate.intervals import DEFAULT_SHARE
from indexcache.calibrate.sweep.run import DEFAULT_MEMORY, Letters, sweep
from indexcache.protocols import Tokenizer

DEPTH_BANDS = 4

_LOGIT_ROWS = 256  # held at a time


def compare_retrieval(
    model: CalibrationModel,
    patterns: dict[str, str],
    text: Sequence[int],
    tokenizer: Tokenizer,
    *,
    lengths: Sequence[int],
    questions: int,
    kinds: Sequence[str] = ("prose",),
    share: float = DEFAULT_SHARE,
    seed: int = 0,
    memory: int = DEFAULT_MEMORY,
) -> dict[str, Any] | None:
    """Asks `questions` of each kind at each length, of the baseline and of each named pattern. None if none fits.

    `share` is how many of the baseline's answers a pattern is hoped to keep.
    """
    samples = [
        sample
        for length, kind in itertools.product(lengths, kinds)
        for sample in retrieval.make_samples(text, tokenizer, length, questions, seed, kind)
    ]
    if not samples:
        return None
    named: dict[str, Letters] = {"baseline": model.baseline_pattern, **patterns}
    with model.eval_mode():
        marks = ask(model, samples, list(named.values()), memory)
    found = {name: marks[pattern] for name, pattern in named.items()}

    asked = [
        {"length": x.tokens.shape[1], "kind": x.kind, "band": int(question.depth * DEPTH_BANDS)}
        for x in samples
        for question in x.questions
    ]

    def tally(**wanted: object) -> dict[str, Any]:
        chosen = [i for i, facts in enumerate(asked) if wanted.items() <= facts.items()]
        return {"questions": len(chosen), "found": {name: sum(x[i] for i in chosen) for name, x in found.items()}}

    def by_kind(**wanted: object) -> dict[str, Any]:
        return {kind: tally(kind=kind, **wanted) for kind in dict.fromkeys(x.kind for x in samples)}

    return {
        "baseline": model.baseline_name,
        "seed": seed,
        **tally(),
        "kinds": by_kind(),
        "difference": {name: intervals.of_shares(found[name], found["baseline"]) for name in patterns},
        "standing": {name: intervals.standing(found[name], found["baseline"], share) for name in patterns},
        "lengths": [
            {
                "tokens": length,
                **tally(length=length),
                "kinds": by_kind(length=length),
                "depths": [tally(length=length, band=band) for band in range(DEPTH_BANDS)],
            }
            for length in sorted({x.tokens.shape[1] for x in samples})
        ],
    }


def ask(
    model: CalibrationModel, samples: list[retrieval.Sample], patterns: list[Letters], memory: int = DEFAULT_MEMORY
) -> dict[Letters, list[bool]]:
    """Under each pattern, whether the model finds the answer to each question of each sample."""

    def answered(number: int, hidden: Tensor) -> list[bool]:
        before_answers = samples[number].answers[0].nonzero()[:, 0].to(hidden.device) - 1
        likeliest = [model.logits(hidden[0, rows]).argmax(-1) for rows in before_answers.split(_LOGIT_ROWS)]
        return retrieval.mark(samples[number], torch.cat(likeliest))

    marks = sweep(model, [x.tokens.to(model.device) for x in samples], patterns, answered, memory, "Retrieving")
    return {pattern: [mark for sample in by_sample for mark in sample] for pattern, by_sample in marks.items()}
