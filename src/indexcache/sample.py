"""What the demo and the benchmark run on: a small real model, and English text that every Python installation has."""

from indexcache.pattern import Pattern

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M"
DEMO_TOP_K = 256
# From a search with this k, on two samples with hidden codes.
DEMO_PATTERN = Pattern("FSFSSSSFSSSSSSFSSFSSFSSFSSSSFS")


def sample_text() -> str:
    """The topics of Python's built-in help."""
    from pydoc_data.topics import topics

    return "\n".join(topics.values())
