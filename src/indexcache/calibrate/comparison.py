"""The retrieval test for some patterns, always beside the model that they stand in for."""

from collections.abc import Sequence
from typing import Any

from indexcache.calibrate import intervals, retrieval
from indexcache.calibrate.model import CalibrationModel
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
) -> dict[str, Any] | None:
    """Asks `questions` at each length, of the baseline and of each named pattern. None if no code fits."""
    samples = [x for length in lengths for x in retrieval.make_samples(text, tokenizer, length, questions, seed)]
    if not samples:
        return None
    with model.eval_mode():
        model.set_baseline()
        found = {"baseline": retrieval.ask(model.model, samples, f"Retrieving, {model.baseline_name}")}
        for name, pattern in patterns.items():
            model.set_pattern(pattern)
            is_baseline = model.is_baseline(pattern)
            found[name] = (
                found["baseline"] if is_baseline else retrieval.ask(model.model, samples, f"Retrieving, {name}")
            )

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
