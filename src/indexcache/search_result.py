"""`SearchResult` and its JSON file. Imports no torch."""

import dataclasses
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from indexcache.files import read_json_object, replaced_file, require_writable_file, user_path
from indexcache.pattern import Pattern, placed
from indexcache.pattern.config import Layers

FORMAT = "indexcache.search"
VERSION = 1
METHODS = ("greedy", "profile")


@dataclass(eq=False)
class SearchResult:
    """A search, finished or not. `path` holds each step's pattern and loss, from the most indexers downward.

    A profile measures no loss, so its `path` holds estimates of what each pattern adds, which serve only to rank them.
    `layer_passes` counts the decoder layers that each sample went through.
    """

    keep: int
    identity: dict[str, Any] = field(repr=False)  # of the model, the samples and the options
    path: list[tuple[Pattern, float]] = field(default_factory=list, repr=False)
    # For each letter that may become S: the loss that this added, and the step at which that was measured.
    costs: dict[int, tuple[float, int]] = field(default_factory=dict, repr=False)
    layer_passes: int = 0  # for each sample
    seconds: float = 0.0
    held_out: dict[str, Any] | None = field(default=None, repr=False)  # what the command adds

    @property
    def method(self) -> str:
        """As `search` was given it."""
        return self.identity.get("method", "greedy")

    @property
    def finished(self) -> bool:
        """Whether the search has got down to `keep` Full layers."""
        return bool(self.path) and str(self.path[-1][0]).count("F") <= self.keep

    @property
    def pattern(self) -> Pattern:
        """The result: one letter for each indexer layer."""
        if not self.finished:
            raise ValueError("this search has not finished; run it again to resume it")
        pattern = next(pattern for pattern, _ in self.path if str(pattern).count("F") <= self.keep)
        if "layers" not in self.identity:
            return pattern
        return placed(pattern, Layers(*(tuple(self.identity["layers"][kind]) for kind in ("indexed", "lettered"))))

    @property
    def loss(self) -> float:
        """Of `pattern`, on the search's own samples. For a profile it is the estimate."""
        return dict(self.path)[self.pattern]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON, atomically. It replaces an earlier search, but no other file."""
        with replaced_file(require_search_output(path)) as scratch:
            scratch.write_text(json.dumps(self.to_json(), indent=1, allow_nan=False) + "\n")

    def to_json(self) -> dict[str, Any]:
        """What `save` writes."""
        return {
            "format": FORMAT,
            "version": VERSION,
            "pattern": str(self.pattern) if self.finished else None,
            **{entry.name: getattr(self, entry.name) for entry in dataclasses.fields(self)},
            "path": [{"pattern": str(pattern), "loss": loss} for pattern, loss in self.path],
        }

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "SearchResult":
        """Reads a file that `save`, `search` or the command wrote."""
        keys = read_json_object(path)
        if keys.get("format") != FORMAT:
            raise ValueError(f"{path} is not an indexcache search result")
        if keys.get("version") != VERSION:
            raise ValueError(f"{path} has search version {keys.get('version')!r}; this release reads {VERSION}")
        try:
            steps = [(Pattern(step["pattern"]), float(step["loss"])) for step in keys["path"]]
            costs = {int(place): (float(cost), int(step)) for place, (cost, step) in keys["costs"].items()}
            return cls(
                keep=int(keys["keep"]),
                identity=dict(keys["identity"]),
                path=steps,
                costs=costs,
                layer_passes=int(keys["layer_passes"]),
                seconds=float(keys["seconds"]),
                held_out=keys["held_out"],
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is a damaged search result ({type(error).__name__}: {error})") from None


def require_search_output(path: str | os.PathLike[str]) -> Path:
    """Raises unless a search can be saved there. Returns the path with `~` expanded."""
    path = require_writable_file(path)
    if path.exists() and path.stat().st_size and not is_search_file(path):
        raise FileExistsError(f"{path} exists and is not an indexcache search result, so it is not replaced")
    return path


def named_search(pattern: object) -> SearchResult | None:
    """The search that a pattern names as its file, if it names one."""
    if isinstance(pattern, str) and (pattern.lower().endswith(".json") or is_search_file(pattern)):
        return SearchResult.load(pattern)
    return SearchResult.load(pattern) if isinstance(pattern, os.PathLike) else None


def is_search_file(path: str | os.PathLike[str]) -> bool:
    """A pipe is not one: looking would wait for it, and use it up."""
    try:
        return user_path(path).is_file() and read_json_object(path).get("format") == FORMAT
    except (OSError, ValueError):
        return False
