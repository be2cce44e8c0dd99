import itertools

import pytest
import torch

import tiny
from indexcache import ops, patch


@pytest.mark.parametrize("family", tiny.MAIN_FAMILIES)
@torch.no_grad()
def test_a_model_selects_in_int8_as_the_reference_does(family, monkeypatch, instruction_set):
    model, select, modes = tiny.make_model(family), ops.select, []

    def compared(*inputs, **options):
        modes.append(options["int8"])
        expected = select(*inputs, **options | {"backend": "reference"})
        assert torch.equal(select(*inputs, **options), expected)
        return expected

    monkeypatch.setattr(ops, "select", compared)
    patch(model, "FSFS", int8=True)
    model(tiny.make_tokens())
    assert modes == [True, True]


@pytest.mark.parametrize("family", [family for family in tiny.FAMILIES if family != "kolibri1_1"])  # it caches none
@pytest.mark.parametrize("kind", ["dynamic", "static"])
@torch.no_grad()
def test_a_cache_of_rotated_keys(family, kind):
    model, ids = (
        tiny.make_model(family, **{"indexer_head_dim" if "qwen" in family else "index_head_dim": 24}),
        tiny.make_tokens(),
    )
    calls, cache = tiny.watch_indexers(model), tiny.new_cache(model, kind)
    patch(model)
    model(ids)
    patch(model, int8=True)
    whole = model(ids).logits
    exact, rounded = (list(itertools.chain(*calls[i][1])) for i in (0, 4))
    assert sum(a == b for a, b in zip(exact, rounded, strict=True)) > 0.85 * len(exact)

    model(ids[:, :30], cache=cache)
    tiny.assert_close(model(ids[:, 30:], cache=cache).logits, whole[:, 30:])
    patch(model)
    with pytest.raises(ValueError, match="another mode"):
        model(ids[:, :1], cache=cache)


@pytest.mark.parametrize("family", ["glm_moe_dsa", "deepseek_v4", "minimax_m3_vl"])
@torch.no_grad()
def test_cached_keys_are_quantised_once_and_select_the_same(family):
    model, ids = tiny.make_model(family), tiny.make_tokens()
    calls = tiny.watch_indexers(model)
    patch(model, "FSSS", int8=True)
    model(ids, use_cache=False)
    cache = model(ids[:, :37]).cache
    model(ids[:, 37:38], cache=cache)
    cache.reorder_cache(torch.tensor([1, 0]))
    model(ids[:, 38:].flip(0), cache=cache)
    (_, uncached), (_, prompt), (_, step), (_, swapped) = calls
    assert [a + b + c for a, b, c in zip(prompt, step, swapped[::-1], strict=True)] == uncached
    streams = [getattr(layer, "compressed_states", {}) for layer in cache.layers]
    assert [states["indexer"].dtype for states in streams if "indexer" in states] == [torch.uint8]
