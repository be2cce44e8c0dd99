"""The manual's examples, for the tests that run them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def code_blocks(page, language="python"):
    """The fenced blocks of a page, which is named from the repository's root."""
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (ROOT / page).read_text())
