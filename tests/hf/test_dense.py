"""Dense models, against stock transformers under masks that a plain float64 formula makes."""

import copy
import pickle

import pytest
import torch
import transformers
from torch._dynamo.testing import CompileCounter

import tiny
from dense_oracle import K, with_oracle
from indexcache import Pattern, load, patch, record, replay, run_layers, search
from indexcache.attention.indexing import Indexing
from indexcache.backends import cpu


def oracle(family, pattern):
    model = with_oracle(tiny.make_model(family), pattern)
    return lambda ids: model(ids, use_cache=False).logits.float()


def patched(family="llama", pattern="FSFS", **options):
    model = tiny.make_model(family)
    patch(model, pattern, top_k=K, **options)
    return model


@torch.no_grad()
@pytest.mark.parametrize("family", tiny.DENSE_FAMILIES)
def test_stock_up_to_k_and_the_formula_beyond(family, native_calls):
    ids, model = tiny.make_tokens(), patched(family)
    native_calls.clear()  # of the miniature's
    logits, dense = model(ids).logits, tiny.make_model(family)(ids).logits
    assert (native_calls.count("pooled_scores"), native_calls.count("sparse_attention")) == (2, 4)
    tiny.assert_close(logits[:, :K], dense[:, :K])
    assert (logits[:, K] - dense[:, K]).abs().max() > 1e-3
    tiny.assert_close(logits, oracle(family, "FSFS")(ids))


@torch.no_grad()
@pytest.mark.parametrize(
    ("family", "options", "padding", "is_dense"),
    [
        ("llama", {}, 0, True),
        ("granite", {}, 0, True),
        ("llama", {}, 3, False),
        ("llama", {"backend": "cpu"}, 0, False),
        ("gpt_oss", {}, 0, False),
    ],
)
def test_a_plain_prompt_within_k_takes_dense_attention(family, options, padding, is_dense, native_calls, monkeypatch):
    monkeypatch.setattr(cpu, "has_bf16_dot", lambda: False)
    inputs, model = tiny.left_padded(tiny.make_tokens(length=130), (0, padding)), tiny.make_model(family)
    expected = model(**inputs).logits
    patch(model, "FSFS", top_k=130, **options)
    native_calls.clear()
    tiny.assert_close(model(**inputs).logits[:, padding:], expected[:, padding:])
    assert ("sparse_attention" not in native_calls) == is_dense


@pytest.mark.parametrize("has_bf16_dot", [False, True])
def test_a_prompt_within_k_lists_its_keys_once(has_bf16_dot, monkeypatch):
    model, tokens, layers, run = tiny.make_model("llama"), tiny.make_tokens(length=130), [], Indexing.run
    expected = model(tokens).logits
    patch(model, "FFSF", top_k=200)
    monkeypatch.setattr(cpu, "has_bf16_dot", lambda: has_bf16_dot)
    monkeypatch.setattr(Indexing, "run", lambda self: (layers.append(self.plan.layer), run(self))[1])
    tiny.assert_close(model(tokens).logits, expected)
    assert layers == [0]


def _generate(model, inputs, **options):
    output = model.generate(**inputs, max_new_tokens=3, output_logits=True, return_dict_in_generate=True, **options)
    return output.sequences, torch.stack(output.logits, 1).float()


@pytest.mark.parametrize("family", tiny.DENSE_FAMILIES)
@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_generation_cached_and_not(family, side):
    model = patched(family)
    for length, expected in ((K - 2, tiny.make_model(family)), (26, with_oracle(tiny.make_model(family), "FSFS"))):
        inputs = tiny.left_padded(tiny.make_tokens(length=length), (0, 4))
        inputs = {name: x.flip(1) if side == "right" else x for name, x in inputs.items()}
        for options in ({}, {"use_cache": False}):
            tiny.assert_close(_generate(model, inputs, **options), _generate(expected, inputs, **options))
    tiny.assert_close(_generate(model, inputs, cache_implementation="static"), _generate(expected, inputs))


def _with_an_image(family, length):
    """One row, whose tokens 3 to 6 stand for an image."""
    ids = tiny.make_tokens(1, length)
    ids[:, 3:7] = tiny.IMAGE_TOKEN
    kinds = (ids == tiny.IMAGE_TOKEN).long()
    if family.startswith("qwen"):
        image = {"pixel_values": torch.randn(16, 12), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    elif family == "gemma4":
        places = torch.cartesian_prod(torch.arange(4), torch.arange(4))[None]
        image = {"pixel_values": torch.rand(1, 16, 12), "image_position_ids": places}
    else:
        image = {"pixel_values": torch.randn(1, 3, 8, 8)}
    marks = {"gemma3": {"token_type_ids": kinds}, "ministral3": {"image_sizes": torch.tensor([[8, 8]])}}
    return {"input_ids": ids, **image, **marks.get(family, {"mm_token_type_ids": kinds})}


@pytest.mark.parametrize("family", tiny.WRAPPERS)
@pytest.mark.filterwarnings("ignore:attention stays dense")
def test_a_vision_wrapper(family):
    stock, model = tiny.make_model(family, wrapped=True), tiny.make_model(family, wrapped=True)
    patch(model, "FSFS", top_k=K)
    short = _with_an_image(family, K - 2)
    tiny.assert_close(_generate(model, short), _generate(stock, short))

    long = _with_an_image(family, 26)
    text = {name: 0 * x for name, x in long.items() if "token_type" in name} | {"input_ids": tiny.make_tokens(1, 26)}
    dense = [_generate(stock, inputs)[1] for inputs in (long, text)]
    with_oracle(stock, "FSFS")
    for inputs, dense_logits in zip((long, text), dense, strict=True):
        actual = _generate(model, inputs)
        tiny.assert_close(actual, _generate(stock, inputs))
        assert (actual[1] - dense_logits).abs().max() > 1e-2
    tiny.assert_close(_generate(model, text, cache_implementation="static"), actual)


@torch.no_grad()
@pytest.mark.parametrize("family", tiny.DENSE_FAMILIES)
def test_search_takes_its_logits_from_the_models_own_head(family):
    model, ids = tiny.make_model(family), tiny.make_tokens(1)
    result = search(model, [ids], keep=0.75, top_k=K)
    patch(model, result.pattern, top_k=K)
    loss = torch.nn.functional.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:])
    assert result.loss == pytest.approx(float(loss), abs=1e-4)


@torch.no_grad()
@pytest.mark.parametrize("family", ["llama", "gpt_oss", "nemotron_h", "qwen3_5"])
def test_stages_share_a_cache(family):
    model, ids = patched(family, "FSSF"), tiny.make_tokens()
    cache, depth, logits = tiny.new_cache(model), model.config.num_hidden_layers, []
    for part in ids.split([30, 9, 1], 1):
        first = run_layers(model, range(2), part, cache=cache)
        logits.append(model.lm_head(run_layers(model, range(2, depth), part, *first, cache=cache).hidden_states))
    tiny.assert_close(torch.cat(logits, 1), model(ids).logits)


@torch.no_grad()
def test_layers_that_run_only_for_the_last_tokens():
    ids, expected = tiny.make_tokens(), oracle("gemma4", "FSFS")
    for pattern in ("FSFS", "FSSF"):
        model = patched("gemma4", pattern)
        tiny.assert_close(model(ids, logits_to_keep=3).logits, oracle("gemma4", pattern)(ids)[:, -3:])
    tiny.assert_close(model(ids[:, :5], logits_to_keep=3).logits, expected(ids[:, :5])[:, -3:])
    with record(model) as trace:
        model(ids, logits_to_keep=1)
    assert trace.indices(5)[0].shape == (40, K)
    with pytest.raises(ValueError, match="run together"):
        run_layers(model, 5, ids, torch.zeros(2, 40, 48))


@torch.no_grad()
def test_every_back_end(target, native_calls):
    ids, model = tiny.make_tokens(), patched(backend=target.backend)
    native_calls.clear()
    tiny.assert_close(model(ids).logits, oracle("llama", "FSFS")(ids))
    assert bool(native_calls) == (target.backend == "cpu")


@torch.no_grad()
def test_the_gpu_back_ends(gpu_target, native_calls):
    ids, model = tiny.make_tokens(1, 16), tiny.make_model("llama").to(gpu_target.device)
    patch(model, "FSSS", gpu_target.backend, top_k=K)
    native_calls.clear()
    tiny.assert_close(model(ids.to(gpu_target.device)).logits.cpu(), oracle("llama", "FSSS")(ids))
    assert not native_calls


@torch.no_grad()
def test_int8_is_taken_and_said_to_change_nothing():
    with pytest.warns(UserWarning, match="int8"):
        model = patched(int8=True)
    assert torch.equal(model(tiny.make_tokens()).logits, patched()(tiny.make_tokens()).logits)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_continuous_batching(implementation):
    model, prompts = tiny.make_model("llama"), [tiny.make_tokens(1, length, length) for length in (30, 5, 21)]
    model.set_attn_implementation(implementation)
    patch(model, "FSFS", top_k=K)
    settings = transformers.GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(num_blocks=32, block_size=8, max_batch_tokens=24)
    results = model.generate_batch([x[0].tolist() for x in prompts], settings, batching, progress_bar=False)
    greedy = [model.generate(x, max_new_tokens=5)[0, -5:].tolist() for x in prompts]
    assert [result.generated_tokens for result in results.values()] == greedy
    assert greedy[0] != tiny.make_model("llama").generate(prompts[0], max_new_tokens=5)[0, -5:].tolist()


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}, {"prefill_chunk_size": 7}])
def test_other_ways_to_generate(options):
    model, ids = patched(), tiny.make_tokens(1, 120)
    uncached = model.generate(ids, max_new_tokens=6, use_cache=False, num_beams=options.get("num_beams", 1))
    assert torch.equal(model.generate(ids, max_new_tokens=6, **options), uncached)


@torch.no_grad()
def test_the_cache_is_stocks_and_grows_in_place(monkeypatch):
    monkeypatch.setattr("indexcache.attention.chunks.CHUNK_ELEMENTS", 1)
    monkeypatch.setattr("indexcache.backends.cpu._HUGE_PAGE", 4096)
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


@torch.no_grad()
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_what_cannot_be_sparse_stays_stock_and_says_so(implementation):
    stock, model = (tiny.make_model("llama", attention_dropout=0.5) for _ in range(2))
    patch(model, "FSFS", top_k=K)
    for each in (stock, model):
        each.set_attn_implementation(implementation)
    ids, padded = tiny.make_tokens(), tiny.left_padded(tiny.make_tokens())
    branches = torch.full((2, 1, 40, 40), -torch.inf).triu(1)
    branches[..., 30:, 20:30] = -torch.inf
    for arguments in ({"attention_mask": branches}, {"is_causal": False}):
        with pytest.warns(UserWarning, match="stays dense.*mask"):
            tiny.assert_close(model(ids, **arguments).logits, stock(ids, **arguments).logits)
    tiny.assert_close(model(ids).logits, oracle("llama", "FSFS")(ids))

    packed = {"input_ids": ids, "position_ids": torch.arange(40)[None] % 25, "use_cache": False}
    for inputs in (padded, packed):
        torch.manual_seed(1)
        expected = stock.train()(**inputs).logits
        torch.manual_seed(1)
        with pytest.warns(UserWarning, match="stays dense.*dropout"):
            tiny.assert_close(model.train()(**inputs).logits, expected, inputs.get("attention_mask"))


@torch.no_grad()
def test_models_that_share_a_config():
    stock, inputs = tiny.make_model("qwen2"), tiny.left_padded(tiny.make_tokens())
    expected, models = stock(**inputs).logits, [type(stock)(stock.config).eval() for _ in range(2)]
    handles = []
    for model in models:
        model.load_state_dict(stock.state_dict())
        handles.append(patch(model, "FSFS", top_k=K))
    tiny.assert_close(stock(**inputs).logits, expected, inputs["attention_mask"])
    handles[0].remove()
    tiny.assert_close(models[1](**inputs).logits, patched("qwen2")(**inputs).logits)


@torch.no_grad()
@pytest.mark.parametrize("lengths", [(32, 24, 16, 8), (8, 16, 24, 32), (32, 32, 32, 0)])
def test_layers_cut_to_different_lengths_are_refused(lengths):
    model, ids = patched(), tiny.make_tokens()
    cache = model(ids[:, :32]).cache
    for layer, length in zip(cache.layers, lengths, strict=True):
        layer.keys, layer.values = layer.keys[:, :, :length], layer.values[:, :, :length]
    with pytest.raises(ValueError, match="must keep the same tokens"):
        model(ids[:, 32:33], cache=cache)


@torch.no_grad()
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_decoding_from_a_static_cache_is_one_graph(family):
    model, inputs = tiny.make_model(family, num_hidden_layers=2), tiny.left_padded(tiny.make_tokens(length=26))
    patch(model, "FS", top_k=K)
    ids, mask, cache = inputs["input_ids"], inputs["attention_mask"], tiny.new_cache(model, "static", 32)
    model(ids[:, :23], mask[:, :23], cache=cache)
    torch.compiler.reset()
    counter = CompileCounter()
    step = torch.compile(model, fullgraph=True, backend=counter)
    steps = [step(ids[:, [x]], torch.nn.functional.pad(mask[:, : x + 1], (0, 31 - x)), cache=cache) for x in (23, 24)]
    tiny.assert_close(torch.cat([x.logits for x in steps], 1), model(ids, mask).logits[:, 23:25])
    assert counter.frame_count == 1 or family == "mistral"  # whose stock cache counts its tokens in Python


@pytest.mark.parametrize("family", ["llama", "glm_moe_dsa"])
def test_a_models_own_attention_function_is_refused(family):
    transformers.AttentionInterface.register("mine", lambda *args, **kwargs: None)
    before, after = tiny.make_model(family), tiny.make_model(family)
    patch(after, top_k=K)
    before.config._attn_implementation = after.config._attn_implementation = "mine"
    for run in (lambda: patch(before, top_k=K), lambda: after(tiny.make_tokens())):
        with pytest.raises(ValueError, match="own attention function, 'mine'"):
            run()


def test_a_searchs_file_as_the_pattern_and_a_handle_as_text(tmp_path):
    model = tiny.make_model("llama")
    result = search(model, [tiny.make_tokens()], keep=0.5, top_k=20, save=tmp_path / "search.json")
    for name in (tmp_path / "search.json", str(tmp_path / "search.json")):
        assert str(patch(model, name)) == f"<Patch with pattern {result.pattern} and top_k=20>"
    assert "top_k=24" in str(patch(model, name, top_k=24))
    with pytest.raises(FileNotFoundError, match=r"absent\.json"):
        patch(model, "absent.json")


@torch.no_grad()
@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_the_first_pass_after_another_implementation_is_set(wrapped, cache):
    model, inputs = tiny.make_model("gemma3", wrapped=wrapped), {"input_ids": tiny.make_tokens(1) % 29 + 3}
    handle = patch(model, "FSFS", top_k=K)
    expected = _generate(model, inputs)
    model.set_attn_implementation("eager")
    tiny.assert_close(_generate(model, inputs, cache_implementation=cache), expected)
    handle.remove()
    assert not any({"forward", "create_masks_for_generate"} & vars(module).keys() for module in model.modules())


@torch.no_grad()
def test_a_model_is_unpickled_where_nothing_was_patched(monkeypatch):
    model, ids = patched(), tiny.make_tokens()
    expected, pickled = model(ids).logits, pickle.dumps(model)
    for interface in (transformers.AttentionInterface, transformers.AttentionMaskInterface):
        monkeypatch.delitem(interface._global_mapping, model.config._attn_implementation)
    assert torch.equal(pickle.loads(pickled)(ids).logits, expected)


_JAMBA = {"num_experts": 1, "attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False}


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:.*saved sparse")
@pytest.mark.parametrize("family", ["granitemoehybrid", "gemma3", "jamba", "gpt2"])
def test_a_saved_model_is_streamed(family, tmp_path):
    """In turn: an infinity in the config, a vision tower, a weight that is read directly, and learnt positions."""
    if family in tiny.DENSE_FAMILIES:
        model = tiny.make_model(family, wrapped=family in tiny.WRAPPERS)
    else:
        source = tiny.save_llama(tmp_path / "source", family, **_JAMBA if family == "jamba" else {})
        model = transformers.AutoModelForCausalLM.from_pretrained(source)
    ids = tiny.make_tokens() % 29 + 3
    patch(model, top_k=K)
    model.save_pretrained(tmp_path / "saved")
    streamed = load(tmp_path / "saved", max_memory=0)
    patch(streamed)
    with record(model) as trace:
        expected = model(ids).logits
    tiny.assert_close(streamed(ids).logits, expected)
    with replay(streamed, trace):
        tiny.assert_close(streamed(ids).logits, expected)
    assert search(streamed, [ids], keep=1).loss == pytest.approx(search(model, [ids], keep=1).loss, rel=1e-4)


def test_load_says_that_a_saved_model_needs_patching(tmp_path):
    patched().save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match=r"indexcache\.patch"):
        model = load(tmp_path)
    assert patch(model).pattern == Pattern("FSFS")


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
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    ("family", "overrides", "options", "cause"),
    [
        ("llama", {}, {}, "needs top_k.*approximation"),
        ("llama", {}, {"top_k": 0}, "top_k"),
        ("llama", {}, {"top_k": 8, "local_tokens": 7}, "above sink_tokens"),
        ("mistral", {"sliding_window": 16}, {"top_k": 8}, "all slide"),
        ("gemma", {"use_bidirectional_attention": True}, {"top_k": 8}, "both directions"),
        ("glm_moe_dsa", {}, {"sink_tokens": 1}, "for dense models"),
        ("qwen4_moe", {}, {"top_k": 6}, "multiple of 4"),
    ],
)
def test_what_is_refused(family, overrides, options, cause):
    with pytest.raises(ValueError, match=cause):
        patch(tiny.make_model(family, **overrides), **options)
