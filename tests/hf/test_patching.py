import copy
import importlib.metadata

import pytest
import torch
import transformers

import tiny
from indexcache import Pattern, patch
from indexcache.bench.memory import peak_memory
from indexcache.hf.compat import OLDEST

FSSF = {"indexer_types": ["full", "shared", "shared", "full"]}


def is_patched(model):
    return any("forward" in vars(module) for module in model.modules())


@torch.no_grad()
def test_the_default_pattern_is_the_configs():
    model, ids = tiny.make_model("glm_moe_dsa", **FSSF), tiny.make_tokens()
    expected = model(ids, labels=ids)
    assert patch(model).pattern == Pattern("FSSF")
    found = model(ids, labels=ids)
    tiny.assert_close((found.logits, found.loss), (expected.logits, expected.loss))
    assert patch(tiny.make_model("deepseek_v32", index_topk_freq=2)).pattern == Pattern("FFSF")


@torch.no_grad()
def test_patching_again_replaces_the_pattern_of_this_instance_only():
    model, other, ids = tiny.make_model("glm_moe_dsa"), tiny.make_model("glm_moe_dsa"), tiny.make_tokens()
    first = patch(model, "FSSS")
    twin = copy.deepcopy(model)
    patch(model, Pattern("FFFF"))
    tiny.assert_close(model(ids).logits, other(ids).logits)
    first.remove()
    assert not is_patched(model)
    assert not is_patched(other)
    model.lm_head.weight.zero_()
    model.model.layers[0].self_attn.o_proj.weight.zero_()
    tiny.assert_close(twin(ids).logits, tiny.share_by_hooks(other, "FSSS")(ids).logits)


@torch.no_grad()
def test_the_two_rope_layouts_differ_on_the_same_weights():
    glm, ids = tiny.make_model("glm_moe_dsa"), tiny.make_tokens()
    v32 = tiny.make_model("deepseek_v32", rope_parameters=glm.config.rope_parameters)
    v32.load_state_dict(glm.state_dict())
    picks = []
    for model in (glm, v32):
        calls = tiny.watch_indexers(model)
        model(ids)
        patch(model)
        model(ids)
        assert calls[:4] == calls[4:]
        picks.append(calls[0])
    assert picks[0] != picks[1]


@torch.no_grad()
@pytest.mark.parametrize("family", tiny.MAIN_FAMILIES)
def test_shared_layers_cache_no_indexer_keys(family):
    model = tiny.make_model(family)
    patch(model, "FSFS")
    cache = model(tiny.make_tokens()).cache
    layers = [cache.layers[indexer.layer_idx] for indexer in tiny.indexers(model)]
    assert [layer.compressed_states.get("indexer") is not None for layer in layers] == [True, False, True, False]


def test_a_layer_without_an_indexer_cannot_be_full():
    model = tiny.make_model("glm_moe_dsa", **FSSF)
    with pytest.raises(ValueError, match="layer 1 has no indexer"):
        patch(model, "FFSF")
    assert not is_patched(model)
    handle = patch(model, "FSSS")
    with pytest.raises(ValueError, match="layer 1"):
        patch(model, "FFSF")
    assert is_patched(model)
    assert handle.pattern == Pattern("FSSS")


@pytest.mark.parametrize("family", tiny.MAIN_FAMILIES)
@pytest.mark.parametrize("change", [lambda model: model, copy.deepcopy, lambda model: model.to(torch.bfloat16)])
def test_an_indexer_filled_at_random_cannot_be_full(family, change, tmp_path):
    source = tiny.make_model(family)
    layer = tiny.indexers(source)[1].layer_idx
    kept = {name: x for name, x in source.state_dict().items() if not (f".{layer}." in name and "indexer" in name)}
    source.save_pretrained(tmp_path, state_dict=kept)
    model = change(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    with pytest.raises(ValueError, match=f"layer {layer} cannot be Full.*random"):
        patch(model)
    assert patch(model, "FSFF").pattern == Pattern("FSFF")


@pytest.mark.parametrize("family", tiny.MAIN_FAMILIES)
def test_parameters_added_after_loading_are_no_sign_of_a_random_indexer(family, tmp_path):
    tiny.make_model(family).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight_scale = torch.nn.Parameter(torch.ones(1))
    assert patch(model).pattern == patch(copy.deepcopy(model)).pattern == Pattern("FFFF")


@torch.no_grad()
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_saved_model_states_its_pattern(family, tmp_path):
    model, ids = tiny.make_model(family), tiny.make_tokens()
    config = model.config.to_dict()
    patch(model, "FSSF")
    model.save_pretrained(tmp_path)
    assert model.config.to_dict() == config
    loaded = type(model).from_pretrained(tmp_path)
    assert patch(loaded).pattern == Pattern.from_config(tmp_path) == Pattern("FSSF")
    tiny.assert_close(loaded(ids).logits, model(ids).logits)


@torch.no_grad()
@pytest.mark.parametrize("before_loading", [True, False])
def test_a_config_cut_to_fewer_layers(before_loading):
    model, ids = tiny.make_model("glm_moe_dsa", **FSSF), tiny.make_tokens()
    model.config.num_hidden_layers = 2
    model = type(model)(model.config).eval() if before_loading else model
    expected = model(ids, use_cache=False).logits
    assert patch(model).pattern == Pattern("FS")
    tiny.assert_close(model(ids, use_cache=False).logits, expected)


@torch.no_grad()
def test_the_former_name_of_the_cache_warns_as_in_stock():
    model, ids = tiny.make_model("glm_moe_dsa"), tiny.make_tokens()

    def warning():
        cache = tiny.new_cache(model)
        with pytest.warns(FutureWarning, match="past_key_values") as caught:
            model.model(ids, past_key_values=cache)
        assert cache.get_seq_length() == 40
        return [str(each.message) for each in caught]

    stock = warning()
    patch(model)
    assert warning() == stock


def test_a_shared_layer_needs_a_source():
    model = tiny.make_model("glm_moe_dsa", **FSSF)
    with pytest.raises(ValueError, match="layer 1 is Shared"):
        patch(model.model.layers[1])
    model.config.indexer_types[0] = "shared"
    with pytest.raises(ValueError, match="position 0"):
        patch(model)


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"pattern": "FSF"}, ValueError, "position 3"),
        ({"pattern": "SFFF"}, ValueError, "position 0"),
        ({"pattern": 4}, TypeError, "pattern"),
        ({"backend": "tpu"}, ValueError, "backend"),
        ({"backend": "metal"}, RuntimeError, "metal"),
    ],
)
def test_bad_arguments_leave_the_model_alone(arguments, error, cause):
    model = tiny.make_model("glm_moe_dsa")
    with pytest.raises(error, match=cause):
        patch(model, **arguments)
    assert not is_patched(model)


@pytest.mark.parametrize(
    ("family", "keys", "reason"),
    [
        ("bloom", {}, "no layer that calls the attention function"),
        ("t5", {}, "has an encoder"),
        ("gemma2", {"num_hidden_layers": 2}, "soft-capped"),
        ("deepseek_v3", {"index_head_dim": 128}, "an indexer that is not supported; .* glm_moe_dsa"),
    ],
)
def test_other_models_are_refused_with_the_reason(family, keys, reason):
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **keys))
    with pytest.raises(ValueError, match=f"{family}.*{reason}"):
        patch(model, top_k=8)


def test_older_releases_are_refused(monkeypatch):
    model = tiny.make_model("glm_moe_dsa")
    monkeypatch.setattr("transformers.__version__", "5.19.0")
    with pytest.raises(RuntimeError, match=r"transformers 5\.19\.0 is not supported"):
        patch(model)
    assert not is_patched(model)
    declared = next(line for line in importlib.metadata.requires("indexcache") if line.startswith("transformers"))
    assert declared.startswith(f"transformers>={OLDEST};")


def test_what_sparse_attention_lacks_is_refused():
    model = tiny.make_model("glm_moe_dsa", attention_dropout=0.1)
    patch(model)
    with pytest.raises(ValueError, match="output_attentions"):
        model(tiny.make_tokens(), output_attentions=True)
    with pytest.raises(ValueError, match="dropout"):
        model.train()(tiny.make_tokens())
    model.set_attn_implementation("eager")
    model.config.output_attentions = True
    with pytest.raises(ValueError, match="output_attentions"):
        model.eval()(tiny.make_tokens())
    assert model(tiny.make_tokens(), output_attentions=False).attentions is None


@torch.no_grad()
@pytest.mark.parametrize("family", [*tiny.MAIN_FAMILIES, "qwen4_moe", "kolibri1_1", "minimax_m3_vl", "llama"])
@pytest.mark.slow
@pytest.mark.fresh_heap
def test_memory_grows_linearly(family):
    """One byte for each pair of 40,000 tokens would be 1.5 GiB."""
    rates = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
    overrides = {
        "deepseek_v4": {"compress_rates": rates, "index_n_heads": 2},
        "qwen4_moe": {"indexer_n_heads": 2, "layer_types": ["indexed_attention"] * 4, "num_hidden_layers": 4},
        "minimax_m3_vl": {"layer_types": ["indexed_attention"] * 5, "index_block_size": 16},
        "kolibri1_1": {},
        "llama": {"index_topk": tiny.TOP_K, "num_attention_heads": 2},
    }
    model = tiny.make_model(family, **overrides.get(family, {"index_n_heads": 2}))
    patch(model, "FSSSS" if family == "minimax_m3_vl" else "FSSS")
    peaks = []
    for length in (64, 4000, 40_000):
        with peak_memory() as peak:
            model.model(tiny.make_tokens(1, length))
        peaks.append(peak.bytes)
    assert peaks[2] < min(15 * peaks[1], 600 << 20)
