"""Writes docs/reference/api.md from the docstrings. A test fails if the page is out of date, and runs its examples."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import indexcache
from indexcache import ops
from indexcache.calibrate.distill.trainer import Distillation
from indexcache.hf.installation import Patch

PAGE = Path(__file__).parents[1] / "docs/reference/api.md"

SECTIONS = {
    "Models": ["load", "patch", "run_layers", "mtp_indices"],
    "Patterns": ["Pattern"],
    "Search and distillation": ["search", "SearchResult", "distill", "distillation_loss"],
    "Record and replay": ["record", "replay", "Trace"],
    "Ops": ["index_scores", "topk", "select", "sparse_attention", "causal_ends"],
    "Caches": ["PagedCache", "write_cache", "hadamard"],
}
_RESULTS = {"patch": Patch, "distill": Distillation}  # classes that users get, but never name
_NOT_CONSTRUCTED = (Patch, Distillation, indexcache.SearchResult, indexcache.Trace)
_INTRODUCTION = """# API reference

Everything here is imported from `indexcache`. In the examples, `model` is a DSA model of four layers, and `input_ids`
is [1,40]. `scripts/api_reference.py` makes this page from the docstrings, and the tests run every example."""


def page() -> str:
    parts = [_INTRODUCTION]
    for title, names in SECTIONS.items():
        parts.append(f"## {title}")
        if title == "Ops":
            parts.append(_text(ops))
        for name in names:
            parts += _entry(name, getattr(indexcache, name))
            if name in _RESULTS:
                parts += _entry(_RESULTS[name].__name__, _RESULTS[name])
    return "\n\n".join(parts) + "\n"


def _entry(name: str, value: Any) -> Iterator[str]:
    yield f"### `{name}`"
    if value not in _NOT_CONSTRUCTED:
        yield f"```python\n{name}{_parameters(value)}\n```"
    yield _text(value)
    for key in vars(value) if inspect.isclass(value) else ():
        member = getattr(value, key)
        if not key.startswith("_") and (inspect.isroutine(member) or isinstance(member, property)):
            yield f"#### `{name}.{key}{'' if isinstance(member, property) else _parameters(member)}`"
            yield _text(member)


def _parameters(function: Any) -> str:
    """Without annotations: the docstrings give shapes, which say more."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([x.replace(annotation=x.empty) for x in parameters if x.name != "self"]))


def _text(value: Any) -> str:
    docstring = inspect.getdoc(value)
    if not docstring:
        raise ValueError(f"{value} has no docstring")
    return re.sub(r"(?m)^>>> .*(\n.+)*", lambda example: f"```pycon\n{example[0]}\n```", docstring)


if __name__ == "__main__":
    PAGE.write_text(page())
