import copy
import itertools
import weakref

import pytest
import torch
import transformers

import tiny
from indexcache import patch
from indexcache.hf import kv_cache

main_families = pytest.mark.parametrize("family", tiny.MAIN_FAMILIES)


def _prefilled(model, ids, length):
    patch(model)
    cache = model(ids[:, : length - 1]).cache
    model(ids[:, length - 1 : length], cache=cache)
    return model, cache


def _addresses(cache):
    layer = cache.layers[1]
    return [x.data_ptr() for x in (*layer.compressed_states.values(), *([] if layer.is_sliding else [layer.keys]))]


@torch.no_grad()
@main_families
def test_decoding_copies_no_cache_until_its_buffer_is_full(family):
    ids = tiny.make_tokens(length=92)
    model, cache = _prefilled(tiny.make_model(family), ids, 21)
    before, logits = _addresses(cache), []
    for t, stop in itertools.pairwise([*range(21, 31), 60, 84, 85, 86, 87, 92]):
        logits.append(model(ids[:, t:stop], cache=cache).logits)
        assert t >= 60 or _addresses(cache) == before
    tiny.assert_close(torch.cat(logits, 1), model(ids).logits[:, 21:])


@torch.no_grad()
@main_families
def test_caches_that_share_a_prefix_do_not_write_over_each_other(family):
    ids, other = tiny.make_tokens(), tiny.make_tokens(seed=2)
    other[:, :28] = ids[:, :28]
    model, cache = _prefilled(tiny.make_model(family), ids, 25)
    model(ids[:, 25:28], cache=cache)
    twin = copy.copy(cache)
    twin.layers = [copy.copy(layer) for layer in cache.layers]
    for layer in twin.layers:
        vars(layer).update({name: dict(value) for name, value in vars(layer).items() if type(value) is dict})
    for span in (slice(28, 33), slice(33, 40)):
        for tokens, own in ((ids, cache), (other, twin)):
            tiny.assert_close(model(tokens[:, span], cache=own).logits, model(tokens).logits[:, span])


@main_families
def test_a_cache_may_pass_between_autograd_modes(family):
    model, ids = tiny.make_model(family), tiny.make_tokens()
    with torch.inference_mode():
        model, cache = _prefilled(model, ids, 28)
    for mode, span in ((torch.no_grad, slice(28, 32)), (torch.enable_grad, slice(32, 36))):
        with mode():
            tiny.assert_close(model(ids[:, span], cache=cache).logits, model(ids).logits[:, span])


@torch.no_grad()
@main_families
def test_a_buffer_is_freed_with_the_caches_last_view_of_it(family):
    layer = _prefilled(tiny.make_model(family), tiny.make_tokens(), 21)[1].layers[1]
    buffers = [weakref.ref(x.untyped_storage()) for x in (layer.keys, *layer.compressed_states.values())]
    assert all(buffer() is not None for buffer in buffers)
    layer.reorder_cache(torch.tensor([1, 0]))
    assert all(buffer() is None for buffer in buffers)


@torch.no_grad()
@pytest.mark.parametrize("value_shape", [(2, 3, 6), (2, 1, 8), (2, 3, 0)])
def test_values_may_have_another_shape_than_keys(value_shape):
    ours, stock = (transformers.DynamicCache(config=tiny.make_config("llama")) for _ in range(2))
    addresses = set()
    for added in (5, 1, 1, 70, 1):
        keys, values = (torch.randn(*shape[:2], added, shape[2]) for shape in ((2, 3, 8), value_shape))
        found = kv_cache.append(ours, 1, keys, values, {})
        torch.testing.assert_close(found, stock.update(keys, values, 1), atol=0, rtol=0)
        addresses.add(found[0].data_ptr())
    assert len(addresses) == 2
