import copy
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import published
import tiny
from indexcache import load, patch
from indexcache.checkpoint import shards
from indexcache.checkpoint.fingerprint import fingerprint, sampled_fingerprints
from indexcache.checkpoint.stand_ins import is_streamed, stored_modules

IDS = tiny.make_tokens()
LATENT_SCHEMES = ["bf16", "fp8", "w4a16", "w8a8", "nvfp4"]
PUBLISHED = [(model, scheme) for model in ("v3.2", "glm-5.2") for scheme in LATENT_SCHEMES]
PUBLISHED += [("v4", "fp8+fp4"), ("v4", "bf16"), ("glm-5.2", "w4a16-asymmetric")]
PUBLISHED += [("v3.2", "modelopt-file"), ("glm-5.2", "modelopt"), ("glm-5.2", "modelopt-mixed"), ("v4", "fp8+nvfp4")]


def _stock(folder, dtype=torch.float32):
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not report["missing_keys"]
    return model


def _store(model):
    return next(iter(stored_modules(model).values())).store


@pytest.mark.parametrize(("model", "scheme"), PUBLISHED)
@torch.no_grad()
def test_a_miniature_gives_its_twins_logits(miniature, model, scheme):
    folder, twin = miniature(model, scheme)
    expected = _stock(twin)(IDS).logits
    for max_memory in (None, 0):
        loaded = load(folder, dtype=torch.float32, max_memory=max_memory)
        assert is_streamed(loaded) == (max_memory == 0)
        tiny.assert_close(loaded(IDS).logits, expected)
        patch(loaded)
        prompt = loaded(IDS[:, :-1])
        tiny.assert_close(prompt.logits, expected[:, :-1])
        tiny.assert_close(loaded(IDS[:, -1:], cache=prompt.cache).logits, expected[:, -1:])


@torch.no_grad()
def test_the_published_block_size_with_576_rows(tmp_path):
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128, "hidden_size": 160}
    folder, twin = published.write(tmp_path, "v3.2", "fp8", block=128, num_hidden_layers=2, **sizes)
    assert published.read(folder)["model.layers.0.self_attn.kv_a_proj_with_mqa.weight_scale_inv"].shape == (5, 2)
    torch.testing.assert_close(load(folder, dtype="float32")(IDS).logits, _stock(twin)(IDS).logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("model", "scheme"), [("glm-5.2", "fp8"), ("v4", "fp8+fp4")])
@torch.no_grad()
def test_the_defaults_are_the_checkpoints(miniature, model, scheme):
    folder, twin = miniature(model, scheme)
    loaded, stock, ids = load(folder), _stock(twin, torch.bfloat16), IDS[:, :6]
    assert (loaded.dtype, loaded.training, loaded.generation_config.top_p) == (torch.bfloat16, False, 0.95)
    assert {name: x.dtype for name, x in loaded.state_dict().items()}.items() <= {
        name: x.dtype for name, x in stock.state_dict().items()
    }.items()
    patch(loaded)
    assert (loaded(ids).logits - stock(ids).logits).abs().median() < 0.05
    assert loaded.generate(IDS, max_new_tokens=2, min_new_tokens=2).shape == (2, 42)


@pytest.mark.parametrize("family", [*tiny.FAMILIES, *tiny.VARIANTS, "llama", "mixtral", "qwen2", "gemma"])
@torch.no_grad()
def test_every_family_streams(family, tmp_path):
    model = tiny.make_model(family)
    model.save_pretrained(tmp_path / "saved")
    streamed = load(tmp_path / "saved", max_memory=0)
    expected = load(tmp_path / "saved")
    assert fingerprint(streamed) == fingerprint(expected)
    assert sampled_fingerprints(expected)[0] in sampled_fingerprints(streamed)
    for each in (streamed, expected):
        patch(each, "FSFS", top_k=8 if family in tiny.DENSE_FAMILIES else None)
    tiny.assert_close(streamed(IDS).logits, expected(IDS).logits)


@torch.no_grad()
def test_experts_that_are_stored_in_stacks(tmp_path):
    model = tiny.make_model("glm_moe_dsa")
    model.save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.2.mlp.experts.gate_up_proj" in published.read(tmp_path)
    streamed = load(tmp_path, max_memory=0)
    assert "model.layers.2.mlp.experts" in stored_modules(streamed)
    tiny.assert_close(streamed(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("scheme", ["fp8", "w4a16"])
def test_quantised_weights_stay_quantised(miniature, scheme):
    model = load(miniature("glm-5.2", scheme)[0], dtype=torch.float32)
    matrices = [name for name, weight in model.named_parameters() if weight.dim() > 1]
    assert all(any(word in name for word in ("embed", "lm_head", ".gate.", "weights_proj")) for name in matrices)


@torch.no_grad()
def test_a_limit_is_kept_and_only_chosen_experts_are_read(miniature, monkeypatch):
    folder, _ = miniature("glm-5.2", "fp8")
    read, stock_read = [], shards.Entry.read
    monkeypatch.setattr(shards.Entry, "read", lambda entry: (read.append(entry), stock_read(entry))[1])
    amounts = []
    for limit in (0, 250_000, "1 GiB"):
        read.clear()
        model = load(folder, max_memory=limit)
        amounts.append(sum(entry.nbytes for entry in read))
    assert amounts[0] < 20_000 < amounts[1] < min(250_000, amounts[2])
    assert not is_streamed(model)

    model = load(folder, max_memory=0)
    patch(model)
    read.clear()
    model(IDS[:1, :1])
    experts = [entry.name for entry in read if ".experts." in entry.name and entry.name.endswith("up_proj.weight")]
    assert len(experts) == 3 * 2
    assert {path.name for path in folder.parent.iterdir()} == {"fp8", "twin"}


@torch.no_grad()
def test_a_loaded_model_is_copied_and_cast_as_any_other(miniature):
    model = load(miniature("glm-5.2", "fp8")[0], dtype=torch.float32)
    patch(model)
    expected = model(IDS).logits
    assert torch.equal(copy.deepcopy(model)(IDS).logits, expected)
    assert _store(model).bytes_read == 0
    assert model.bfloat16()(IDS).logits.dtype == torch.bfloat16


def test_gradients_pass_through_quantised_weights(miniature):
    folder, twin = miniature("glm-5.2", "fp8")
    model, stock = load(folder, dtype=torch.float32), _stock(twin)
    patch(model)
    found, expected = (tiny.gradients(each, each(IDS, labels=IDS).loss) for each in (model, stock))
    tiny.assert_close(found["model.embed_tokens.weight"], expected["model.embed_tokens.weight"])


def _edit_config(folder, **changes):
    keys = json.loads((folder / "config.json").read_text())
    keys["quantization_config"] |= changes
    (folder / "config.json").write_text(json.dumps(keys))


@pytest.mark.parametrize(
    ("scheme", "change", "name"),
    [
        ("fp8", {"quant_method": "gptq"}, "not 'gptq'. Load this model with transformers.* then call indexcache.patch"),
        ("fp8", {"moe_quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ("modelopt", {"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ("modelopt", {"group_size": 32}, "group_size of 16"),
        ("modelopt", {"ignore": "lm_head"}, "list of names"),
        ("modelopt", {"quant_algo": "MIXED_PRECISION"}, "quantized_layers"),
        ("modelopt-mixed", {"quantized_layers": {"lm_head": {"quant_algo": "W4A16_AWQ"}}}, "W4A16_AWQ"),
        ("fp8", {"fmt": "e5m2"}, "e5m2"),
        ("fp8", {"weight_block_size": [0]}, "weight_block_size"),
        ("w4a16", {"format": "marlin-24"}, "marlin-24"),
        ("w4a16", {"sparsity_config": {"format": "sparse-bitmask"}}, "sparse-bitmask"),
        ("w4a16", {"transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_an_unknown_scheme_is_refused_from_the_config_alone(miniature, tmp_path, scheme, change, name):
    shutil.copy(miniature("glm-5.2", scheme)[0] / "config.json", tmp_path)
    _edit_config(tmp_path, **change)
    with pytest.raises(ValueError, match=name):
        load(tmp_path)


def _edit_tensor(folder, name, change, listed=False):
    index = json.loads((folder / shards.INDEX_FILE).read_text())
    file = folder / index["weight_map"][name]
    tensors = {key: x.clone() for key, x in load_file(file).items()}
    tensor = tensors.pop(name)
    if change:
        tensors[name] = change(tensor).contiguous()
    elif not listed:
        del index["weight_map"][name]
    save_file(tensors, file)
    (folder / shards.INDEX_FILE).write_text(json.dumps(index))


_O_PROJ, _SHARD = "model.layers.1.self_attn.o_proj", "model-00003-of-000007.safetensors"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda x: _edit_tensor(x, f"{_O_PROJ}.weight", None), "lacks 1 of its weights, among them .*o_proj"),
        (lambda x: _edit_tensor(x, f"{_O_PROJ}.weight", None, listed=True), "safetensors lacks .*o_proj"),
        (lambda x: _edit_tensor(x, f"{_O_PROJ}.weight_scale_inv", None), "o_proj.weight as .* but no scales"),
        (lambda x: _edit_tensor(x, f"{_O_PROJ}.weight_scale_inv", lambda s: s[:2]), r"needs \[4, 4\]"),
        (lambda x: _edit_tensor(x, "model.norm.weight", lambda w: w[:2]), r"config makes it \[64\]"),
        (lambda x: _edit_tensor(x, "model.layers.2.mlp.experts.3.up_proj.weight", None), "7 of the 8 matrices"),
        (lambda x: (x / _SHARD).unlink(), f"{_SHARD} is missing"),
        (lambda x: (x / _SHARD).write_bytes((x / _SHARD).read_bytes()[:-9]), f"{_SHARD} is damaged"),
        (lambda x: (x / shards.INDEX_FILE).unlink(), "only safetensors"),
        (lambda x: (x / shards.INDEX_FILE).write_text('{"weight_map": {"a": "../b"}}'), "outside its folder"),
        (lambda x: (x / shards.INDEX_FILE).write_text('{"weight_map": {}}'), "has no weight_map"),
    ],
)
def test_a_damaged_checkpoint_is_named(miniature, tmp_path, damage, cause):
    folder = shutil.copytree(miniature("glm-5.2", "fp8")[0], tmp_path / "damaged")
    damage(folder)
    with pytest.raises((ValueError, FileNotFoundError), match=f"damaged.*{cause}"):
        load(folder, max_memory=0)


def test_an_indexer_that_is_missing_cannot_be_full(miniature, tmp_path):
    folder = shutil.copytree(miniature("v3.2", "fp8")[0], tmp_path / "copy")
    _edit_tensor(folder, "model.layers.2.self_attn.indexer.wk.weight", None)
    for max_memory in (None, 0):
        model = load(folder, max_memory=max_memory)
        patch(model, "FFSF")
        with pytest.raises(ValueError, match="layer 2 cannot be Full"):
            patch(model, "FFFF")


@pytest.mark.parametrize("change", [{"max_memory": "lots"}, {"max_memory": -1}, {"dtype": torch.int8}, {"source": 3}])
def test_bad_arguments(miniature, change):
    with pytest.raises((TypeError, ValueError), match=next(iter(change))):
        load(**{"source": miniature("glm-5.2", "fp8")[0]} | change)
