"""Every family against stock transformers, with contexts well above k."""

import pytest
import torch
import transformers

import tiny
from indexcache import patch

WITH_VARIANTS = pytest.mark.parametrize("family", tiny.FAMILIES + tiny.VARIANTS)


@pytest.fixture(params=tiny.FAMILIES)
def family(request):
    return request.param


def pair(family, pattern):
    stock, model = tiny.share_by_hooks(tiny.make_model(family), pattern), tiny.make_model(family)
    patch(model, pattern)
    return stock, model


@torch.no_grad()
@pytest.mark.parametrize("padding", [(0, 0), (0, 7)])
@WITH_VARIANTS
def test_stock_indices_and_logits(family, padding, native_calls):
    # The usual tokens give Kolibri a value within fp32's rounding of the edge between two NVFP4 codes.
    ids = tiny.make_tokens(seed=3 if family == "kolibri1_1" else 1)
    model, inputs = tiny.make_model(family), tiny.left_padded(ids, padding)
    calls = tiny.watch_indexers(model)
    expected = model(**inputs).logits
    patch(model)
    tiny.assert_close(model(**inputs).logits, expected, inputs["attention_mask"])
    assert len(calls) == 8
    for (_, stock), (_, ours) in zip(calls[:4], calls[4:], strict=True):
        assert [rows[pad:] for rows, pad in zip(ours, padding, strict=True)] == [
            rows[pad:] for rows, pad in zip(stock, padding, strict=True)
        ]
        assert len(ours[0][-1]) < (20 if family == "minimax_m3_vl" else 12)
    assert native_calls.count("select") + native_calls.count("topk") == (6 if family == "kolibri1_1" else 4)
    assert native_calls.count("sparse_attention") >= 4


@torch.no_grad()
def test_every_back_end_shares_as_the_oracle_does(family, target, native_calls):
    stock, model = pair(family, "FSFS")
    patch(model, "FSFS", target.backend)
    inputs, calls = tiny.left_padded(tiny.make_tokens()), tiny.watch_indexers(model)
    logits = model(**inputs).logits
    tiny.assert_close(logits, stock(**inputs).logits, inputs["attention_mask"])
    assert [number for number, _ in calls] == [0, 2]
    assert bool(native_calls) == (target.backend == "cpu")
    assert (logits - tiny.make_model(family)(**inputs).logits)[0].abs().max() > 0.01


@pytest.mark.parametrize("pattern", ["FFFF", "FSSF"])
@pytest.mark.parametrize("padding", [(0, 0), (0, 7)])
@WITH_VARIANTS
def test_greedy_tokens(family, pattern, padding):
    inputs = tiny.left_padded(tiny.make_tokens(length=30), padding)
    assert torch.equal(*(model.generate(**inputs, max_new_tokens=10) for model in pair(family, pattern)))


@pytest.mark.parametrize(
    "options",
    [{"do_sample": True}, {"num_beams": 3}, {"cache_implementation": "static"}, {"prefill_chunk_size": 7}],
    ids=lambda options: next(iter(options)),
)
def test_other_ways_to_generate(family, options):
    def generate(model):
        torch.manual_seed(0)
        return model.generate(**tiny.left_padded(tiny.make_tokens(length=30)), max_new_tokens=6, **options)

    assert torch.equal(*map(generate, pair(family, "FSFS")))


@torch.no_grad()
def test_a_short_context_grows_past_k(family):
    stock, model = pair(family, "FSFS")
    ids, cache = tiny.make_tokens(length=33), tiny.new_cache(model)
    parts = [model(part, cache=cache).logits for part in ids.split([1, 2, 4, 1, 1, 9, 1, 14], 1)]
    tiny.assert_close(torch.cat(parts, 1), stock(ids).logits)


@torch.no_grad()
def test_long_inputs_go_in_chunks(family, monkeypatch, native_calls):
    monkeypatch.setattr("indexcache.attention.chunks.CHUNK_ELEMENTS", 1)
    stock, model = pair(family, "FSFS")
    inputs = tiny.left_padded(tiny.make_tokens(length=50))
    tiny.assert_close(model(**inputs).logits, stock(**inputs).logits, inputs["attention_mask"])
    assert native_calls.count("select") + native_calls.count("topk") >= 6


@torch.no_grad()
def test_bf16_is_as_near_to_fp32_as_stock_is(family):
    """k covers the context here, since a selection that rounding flips would swamp the rounding itself."""
    model, ids = tiny.make_model(family, torch.bfloat16, **tiny.with_top_k(family, 72)), tiny.make_tokens(batch=8)
    wide = tiny.make_model(family, **tiny.with_top_k(family, 72))
    wide.load_state_dict(model.state_dict())
    exact, stock = wide(ids).logits, model(ids).logits
    patch(model)
    ours = model(ids).logits
    assert ours.dtype == stock.dtype
    assert (ours - exact).abs().median() < 1.3 * (stock - exact).abs().median()


@torch.no_grad()
def test_top_k_overrides_the_configs(family, tmp_path):
    stock, model = tiny.make_model(family, **tiny.with_top_k(family, 12)), tiny.make_model(family)
    patch(model, top_k=12)
    ids = tiny.make_tokens(length=60)
    tiny.assert_close(model(ids).logits, stock(ids).logits)
    model.save_pretrained(tmp_path)
    tiny.assert_close(type(model).from_pretrained(tmp_path)(ids).logits, stock(ids).logits)


def test_gradients(family):
    inputs = tiny.left_padded(tiny.make_tokens())
    labels = inputs["input_ids"].where(inputs["attention_mask"].roll(1, 1) * inputs["attention_mask"] > 0, -100)
    stock, model = pair(family, "FSFS")
    torch.testing.assert_close(*(tiny.gradients(m, m.train()(**inputs, labels=labels).loss) for m in (model, stock)))


@torch.no_grad()
def test_remove_restores_the_model_exactly(family):
    model, ids = tiny.make_model(family), tiny.make_tokens()

    def state():
        return [sorted(vars(module)) for module in model.modules()], list(model.state_dict()), model.config.to_dict()

    expected, before = model(ids).logits, state()
    handle = patch(model, "FSSS")
    assert state()[1:] == before[1:]
    assert not torch.equal(model(ids).logits, expected)
    handle.remove()
    handle.remove()
    assert state() == before
    assert torch.equal(model(ids).logits, expected)


@torch.no_grad()
@WITH_VARIANTS
def test_a_loaded_checkpoint(family, tmp_path):
    stock, _ = pair(family, "FFSF")
    stock.save_pretrained(tmp_path)
    model, ids = getattr(transformers, type(stock).__name__).from_pretrained(tmp_path), tiny.make_tokens()
    patch(model, "FFSF")
    tiny.assert_close(model(ids).logits, stock(ids).logits)
