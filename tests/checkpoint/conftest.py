import functools

import pytest

import published


@pytest.fixture(scope="session")
def miniature(tmp_path_factory):
    """The folders of a published checkpoint's miniature and of its twin, which a test must not change."""
    return functools.cache(lambda model, scheme: published.write(tmp_path_factory.mktemp("model"), model, scheme))
