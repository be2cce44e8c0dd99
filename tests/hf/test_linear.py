import pytest
import torch

import tiny
from indexcache import patch
from indexcache.ops import linear

pytestmark = pytest.mark.parametrize("family", tiny.MAIN_FAMILIES)


@pytest.fixture(autouse=True)
def _serve_small_layers(monkeypatch):
    monkeypatch.setattr(linear, "MIN_WEIGHTS", 1)


def _decodes_as_stock(family):
    model, ids = tiny.make_model(family), tiny.make_tokens()
    expected = model.generate(ids, max_new_tokens=6)
    patch(model)
    return torch.equal(model.generate(ids, max_new_tokens=6), expected)


def test_decoding_uses_the_few_token_kernel(family, native_calls):
    assert _decodes_as_stock(family)
    assert "linear" in native_calls


@pytest.mark.filterwarnings("ignore:indexcache is using its slow")
def test_no_native_code_runs_when_it_is_switched_off(family, native_calls, monkeypatch):
    monkeypatch.setenv("INDEXCACHE_DISABLE", "cpu")
    assert _decodes_as_stock(family)
    assert not native_calls
