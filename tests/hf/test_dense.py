"""Dense models, against stock transformers under masks that a plain float64 formula makes."""

import copy
import math

import pytest
import torch
import transformers

import tiny
from indexcache import Pattern, patch, record, replay, run_layers, search

K, SINK, LOCAL = 12, 1, 3  # the last two are the defaults for this k


def _allowed(q, k, scale):
    """[T,T] for one unpadded sequence, from its queries [H,T,D] and keys [G,T,D]."""
    q, k = q.double(), k.double().repeat_interleave(len(q) // len(k), 0)
    allowed = torch.zeros(q.shape[1], q.shape[1], dtype=torch.bool)
    for t in range(q.shape[1]):
        seen = k[:, : t + 1]
        logits = scale * torch.einsum("hd,hsd->hs", q[:, t], seen - seen.mean(1, keepdim=True))
        scores = (logits - 1.5 * math.log(max(1, (t + 1) / K))).relu().sum(0)
        scores[:SINK] = scores[-LOCAL:] = torch.inf
        allowed[t, scores.argsort(descending=True, stable=True)[:K]] = True
    return allowed


def oracle(family, pattern):
    """A stock model that applies the selection as a dense mask. It takes whole, unpadded sequences."""
    model, latest = tiny.make_model(family), []
    kinds = getattr(model.config, "layer_types", None) or ["full_attention"] * 4
    letters = dict(zip([layer for layer, kind in enumerate(kinds) if kind == "full_attention"], pattern, strict=True))

    def attention(module, q, k, v, mask, scaling, **kwargs):
        if letters.get(module.layer_idx) == "F":
            latest.append(torch.stack([_allowed(*pair, scaling) for pair in zip(q.detach(), k.detach(), strict=True)]))
        causal = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool).tril()
        mask = latest[-1][:, None] if module.layer_idx in letters else causal.triu(1 - model.config.sliding_window)
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scaling, enable_gqa=True)
        return out.transpose(1, 2), None

    transformers.AttentionInterface.register("oracle", attention)
    model.set_attn_implementation("oracle")
    return lambda ids: model(ids, use_cache=False).logits


def patched(family="llama", pattern="FSFS", **options):
    model = tiny.make_model(family)
    patch(model, pattern, top_k=K, **options)
    return model


@torch.no_grad()
@pytest.mark.parametrize("family", tiny.DENSE_FAMILIES)
def test_stock_up_to_k_and_the_formula_beyond(family, native_calls):
    ids, model = tiny.make_tokens(), patched(family)
    logits, dense = model(ids).logits, tiny.make_model(family)(ids).logits
    assert (native_calls.count("select"), native_calls.count("sparse_attention")) == (2, 4)
    tiny.assert_close(logits[:, :K], dense[:, :K])
    assert (logits[:, K] - dense[:, K]).abs().max() > 1e-3
    tiny.assert_close(logits, oracle(family, "FSFS")(ids))


@pytest.mark.parametrize("family", tiny.DENSE_FAMILIES)
@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}], ids=["dynamic", "static"])
def test_padded_generation(family, options):
    inputs = tiny.left_padded(tiny.make_tokens(length=26))
    asked = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True, **options}
    output, expected = patched(family).generate(**inputs, **asked), oracle(family, "FSFS")
    for row, padding in enumerate((0, 7)):
        tiny.assert_close(torch.stack(output.logits, 1)[row], expected(output.sequences[None, row, padding:-1])[0, -5:])


@torch.no_grad()
def test_every_back_end(target, native_calls):
    ids = tiny.make_tokens()
    tiny.assert_close(patched(backend=target.backend)(ids).logits, oracle("llama", "FSFS")(ids))
    assert bool(native_calls) == (target.backend == "cpu")


@torch.no_grad()
def test_the_gpu_back_ends(gpu_target, native_calls):
    ids, model = tiny.make_tokens(1, 16), tiny.make_model("llama").to(gpu_target.device)
    patch(model, "FSSS", gpu_target.backend, top_k=K)
    tiny.assert_close(model(ids.to(gpu_target.device)).logits.cpu(), oracle("llama", "FSSS")(ids))
    assert not native_calls


@torch.no_grad()
def test_the_int8_mode_selects_nearly_the_same_keys():
    traces = []
    for model in (patched(pattern="FSSS"), patched(pattern="FSSS", int8=True)):
        with record(model) as trace:
            model(tiny.make_tokens(length=100))
        traces.append(torch.cat(trace.indices(0)))
    assert 0.7 < (traces[0] == traces[1]).all(1).float().mean() < 1


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}, {"prefill_chunk_size": 7}])
def test_other_ways_to_generate(options):
    model, ids = patched(), tiny.make_tokens(1, 120)
    uncached = model.generate(ids, max_new_tokens=6, use_cache=False, num_beams=options.get("num_beams", 1))
    assert torch.equal(model.generate(ids, max_new_tokens=6, **options), uncached)


@torch.no_grad()
def test_the_cache_is_stocks_and_grows_in_place(monkeypatch):
    monkeypatch.setattr("indexcache.attention.chunks.CHUNK_ELEMENTS", 1)
    monkeypatch.setattr("indexcache.hf.kv_cache._HUGE_BYTES", 0)
    model, ids = tiny.make_model("qwen3"), tiny.make_tokens(length=60)
    cache = model(ids[:, :K]).cache
    stock_state = sorted(vars(cache.layers[0]))
    patch(model, "FSFS", top_k=K)
    logits, addresses = [], set()
    for part in ids[:, K:].split([1, 1, 35, 1, 10], 1):
        logits.append(model(part, cache=cache).logits)
        addresses.add(cache.layers[0].keys.data_ptr())
    assert (len(addresses), sorted(vars(cache.layers[0]))) == (1, stock_state)
    expected = oracle("qwen3", "FSFS")(ids)
    tiny.assert_close(torch.cat(logits, 1), expected[:, K:])

    twin = copy.deepcopy(cache)
    twin.crop(-15)
    twin.reorder_cache(torch.tensor([1, 0]))
    tiny.assert_close(model(ids[:, 45:].flip(0), cache=twin).logits, expected[:, 45:].flip(0))


@torch.no_grad()
def test_right_padding_and_holes():
    model, ids, mask = patched(), tiny.make_tokens(), torch.ones(2, 40, dtype=torch.bool)
    mask[0, 31:] = mask[1, 12:17] = False
    positions, cache = mask.cumsum(1) - 1, tiny.new_cache(model)
    spans = slice(0, 25), slice(25, 40)
    parts = [model(ids[:, x], mask[:, : x.stop], position_ids=positions[:, x], cache=cache).logits for x in spans]
    for logits, tokens, valid in zip(torch.cat(parts, 1), ids, mask, strict=True):
        tiny.assert_close(logits[valid], oracle("llama", "FSFS")(tokens[None, valid])[0])


@torch.no_grad()
@pytest.mark.parametrize("marks_edges", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_packed_sequences(family, marks_edges):
    ids, lengths = tiny.make_tokens(1, 50), [22, 1, 2, 25]
    packing = {"position_ids": torch.cat([torch.arange(length) for length in lengths])[None], "use_cache": marks_edges}
    if marks_edges:
        packing["cu_seq_lens_q"] = packing["cu_seq_lens_k"] = torch.tensor([0, *lengths]).cumsum(0).int()
    expected = torch.cat([oracle(family, "FSFS")(part) for part in ids.split(lengths, 1)], 1)
    model = patched(family)
    tiny.assert_close(model(ids, **packing).logits, expected)
    with record(model), pytest.raises(ValueError, match="not packed"):
        model(ids, **packing)
    if marks_edges:
        with pytest.raises(ValueError, match="continue a cache"):
            model(ids, **packing, cache=model(ids).cache)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_cache_that_is_written_over(mode):
    model, ids, other = patched(), tiny.make_tokens(), tiny.make_tokens(seed=2)
    with mode():
        cache, wanted = (model(tokens[:, :39]).cache for tokens in (other, ids))
        for layer, source in zip(cache.layers, wanted.layers, strict=True):
            layer.keys.copy_(source.keys)
            layer.values.copy_(source.values)
        tiny.assert_close(model(ids[:, 39:], cache=cache).logits, model(ids).logits[:, 39:])


def test_attention_in_both_directions_is_refused():
    ids, gemma = tiny.make_tokens(), tiny.make_model("gemma", use_bidirectional_attention=True)
    patch(gemma, top_k=K)
    for run in (lambda: gemma(ids), lambda: patched()(ids, is_causal=False)):
        with pytest.raises(ValueError, match="both directions"):
            run()
    with pytest.raises(ValueError, match="padding mask"):
        patched()(ids, attention_mask=torch.ones(2, 1, 40, 40, dtype=torch.long))


def test_gradients_are_stocks_when_k_covers_the_context():
    stock, model, ids = tiny.make_model("qwen3"), tiny.make_model("qwen3"), tiny.make_tokens()
    patch(model, "FSFS", top_k=40)
    model.gradient_checkpointing_enable()
    torch.testing.assert_close(*(tiny.gradients(m, m.train()(ids, labels=ids).loss) for m in (model, stock)))


@torch.no_grad()
def test_replay_stages_search_and_saving(tmp_path):
    model, ids = patched(pattern="FSSF", sink_tokens=3), tiny.make_tokens()
    with record(model) as trace:
        expected = model(ids).logits
    assert trace.indices(0)[0][-1].tolist()[:3] + trace.indices(0)[0][-1].tolist()[-3:] == [0, 1, 2, 37, 38, 39]
    first = run_layers(model, range(2), ids)
    tiny.assert_close(model.lm_head(run_layers(model, range(2, 4), ids, *first).hidden_states), expected)

    result = search(model, [ids], keep=0.5, top_k=20)
    other = tiny.make_model("llama")
    patch(other, result.pattern, top_k=20, sink_tokens=3)
    assert result.loss == pytest.approx(float(other(ids, labels=ids).loss), abs=1e-5)

    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert patch(loaded).pattern == patch(loaded, top_k=K).pattern == Pattern("FSSF")
    tiny.assert_close(loaded(ids).logits, expected)

    recorded_keys = model.model.layers[0].self_attn.k_proj.weight
    recorded_keys.neg_()
    with replay(model, trace):
        replayed = model(ids).logits
    assert (replayed - model(ids).logits).abs().max() > 0.01


@torch.no_grad()
def test_it_compiles_and_is_removed_exactly():
    model, ids = tiny.make_model("llama"), tiny.make_tokens()
    expected, before = model(ids).logits, [sorted(vars(module)) for module in model.modules()]
    handle = patch(model, "FSFS", top_k=K)
    torch.compiler.reset()
    short = copy.deepcopy(model)
    del short.model.layers[2:]  # tracing takes seconds for each
    tiny.assert_close(torch.compile(short, backend="eager")(ids).logits, short(ids).logits)
    handle.remove()
    assert [sorted(vars(module)) for module in model.modules()] == before
    assert torch.equal(model(ids).logits, expected)


@pytest.mark.parametrize(
    ("family", "overrides", "options", "cause"),
    [
        ("llama", {}, {}, "needs top_k.*approximation"),
        ("llama", {}, {"top_k": 0}, "top_k"),
        ("llama", {}, {"top_k": 8, "local_tokens": 7}, "above sink_tokens"),
        ("mistral", {"sliding_window": 16}, {"top_k": 8}, "all slide"),
        ("glm_moe_dsa", {}, {"sink_tokens": 1}, "for dense models"),
        ("qwen4_moe", {}, {"top_k": 6}, "multiple of 4"),
    ],
)
def test_what_is_refused(family, overrides, options, cause):
    with pytest.raises(ValueError, match=cause):
        patch(tiny.make_model(family, **overrides), **options)
