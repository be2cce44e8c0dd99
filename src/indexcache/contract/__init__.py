"""The cases that every back end must pass. The test suite and `indexcache check` both run them.

A case takes a `Target`, and raises `AssertionError` if the back end breaks a rule of docs/reference/ops.md.
"""

from indexcache.contract import (  # noqa: F401 (importing a module registers its cases)
    attention_cases,
    backward_cases,
    caches_cases,
    certified_cases,
    grouped_cases,
    linear_cases,
    pooled_cases,
    schedules_cases,
    scores_cases,
    selection_cases,
    teacher_cases,
    writing_cases,
)
from indexcache.contract.target import CASES, Target

__all__ = ["CASES", "Target"]
