"""The cases that every back end must pass. The test suite and `indexcache check` both run them.

A case takes a `Target`, and raises `AssertionError` if the back end breaks a rule of docs/ops.md.
"""

from indexcache.contract import (
    attention,
    backward,
    caches,
    certified,
    grouped,
    linear,
    schedules,
    scores,
    selection,
    teacher,
    writing,
)
from indexcache.contract.target import CASES, Target

__all__ = [
    "CASES",
    "Target",
    "attention",
    "backward",
    "caches",
    "certified",
    "grouped",
    "linear",
    "schedules",
    "scores",
    "selection",
    "teacher",
    "writing",
]
