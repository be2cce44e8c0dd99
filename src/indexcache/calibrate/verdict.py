"""Measured differences in plain words and tables, for the terminal and the report alike. Imports no torch."""

from typing import Any

from indexcache.calibrate.intervals import Difference, Standing


def approximation(top_k: int) -> str:
    return f"This is a dense model: up to {top_k:,} tokens the result is stock's, and beyond that an approximation."


def on_search(held_out: dict[str, Any]) -> list[str]:
    """Sentences on a searched pattern."""
    baseline, added = held_out["baseline"]["name"], held_out["added_loss"]
    against_uniform = held_out["against_uniform"]
    if against_uniform["margin"] is None or abs(against_uniform["mean"]) <= against_uniform["margin"]:
        ranking = "These samples cannot tell its loss from a uniform pattern's"
    else:
        ranking = f"It is {'better' if against_uniform['mean'] < 0 else 'worse'} than a uniform pattern"
    sentences = [
        f"The searched pattern changes the {baseline} model's loss by {nats(added)}.",
        f"{ranking}: the difference is {nats(against_uniform)}.",
    ]
    if held_out["retrieval"] is not None:
        sentences.append(on_retrieval(held_out["retrieval"], "searched"))
    return [*sentences, "Each margin is that of a 95% interval."]


def on_retrieval(report: dict[str, Any], name: str) -> str:
    found, difference = report["found"], report["difference"][name]
    counts = (
        f"It finds {found[name]} of {report['questions']} answers, where the {report['baseline']} model finds "
        f"{found['baseline']} ({100 * difference['mean']:+.0f} +/- {100 * difference['margin']:.0f} points)"
    )
    if not found["baseline"]:
        return f"{counts}, so this test is too hard to show anything."
    if difference["mean"] + difference["margin"] < 0:
        return f"{counts}: retrieval is worse."
    if difference["mean"] - difference["margin"] > 0:
        return f"{counts}: retrieval is better."
    return f"{counts}: no change is shown, but one within that margin would be missed."


def on_standing(standing: Standing, baseline: str) -> str:
    changes = f"Of the same questions it loses {standing['lost']} and gains {standing['gained']}"
    aim = f"{standing['share']:.0%} as many answers as the {baseline} model"
    if standing["is_reached"] is not None:
        return f"{changes}, so it finds {'at least' if standing['is_reached'] else 'under'} {aim}."
    more = standing["more_questions"]
    remedy = "It is too close to that to tell"
    if more is not None:
        remedy = f"Settling it would take about {more:,} more questions in all, if they went as these did"
    return f"{changes}, which leaves in doubt whether it finds {aim}. {remedy}."


def on_copying(report: dict[str, Any], baseline: str) -> str:
    own, other = report["patched"], report["baseline"]
    return (
        f"Generating a copy of a passage of {report['tokens']:,} tokens, it reproduces {own['copied']:,}, and "
        f"{own['before_error']:,} before any error ({baseline}: {other['copied']:,} and {other['before_error']:,})."
    )


def retrieval_rows(report: dict[str, Any]) -> list[list[str]]:
    """A heading, and the answers found by each model at each length: in all, by kind, and by depth."""
    bands = len(report["lengths"][0]["depths"])
    depths = [f"{100 * band // bands}-{100 * (band + 1) // bands}%" for band in range(bands)]
    kinds = list(report["kinds"]) if len(report["kinds"]) > 1 else []
    rows = [["found", "tokens", "all", *kinds, *depths]]
    for length in report["lengths"]:
        parts = [length, *(length["kinds"][kind] for kind in kinds), *length["depths"]]
        for name in report["found"]:
            cells = [f"{part['found'][name]}/{part['questions']}" for part in parts]
            rows.append([report["baseline"] if name == "baseline" else name, f"{length['tokens']:,}", *cells])
    return rows


def nats(difference: Difference) -> str:
    if difference["margin"] is None:
        return f"{difference['mean']:+.4f} nats a token, on a single sample"
    return f"{difference['mean']:+.4f} +/- {difference['margin']:.4f} nats a token"
