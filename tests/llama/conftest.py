import functools

import pytest

from llama import ggufs


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """model(architecture, layers): the path of a tiny GGUF, which is named after its architecture."""

    @functools.cache
    def write(architecture, layers=1):
        return ggufs.write(tmp_path_factory.mktemp("gguf") / f"{architecture}.gguf", architecture, layers)

    return write
