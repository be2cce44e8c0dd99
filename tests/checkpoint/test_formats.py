"""Every stored tensor is read as its scheme says, or the checkpoint is refused."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, MiniMaxM3VLConfig

import published
import tiny
from indexcache import load
from indexcache.checkpoint import pretrained, shards
from indexcache.checkpoint.sizes import estimate_sizes
from indexcache.checkpoint.stand_ins import stored_modules

IDS = tiny.make_tokens(1, 20)
EXPERT = "model.layers.1.mlp.experts.0.up_proj"


def _rewritten(source, folder, change):
    """A copy in one file, once `change` has edited the dict of its tensors."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    tensors = published.read(source)
    change(tensors)
    save_file({name: x.contiguous() for name, x in tensors.items()}, folder / shards.SINGLE_FILE)
    return folder


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """With over ten shards, so that the order of their names is not theirs. The last is short."""
    model = tiny.make_model("qwen4_exp", split_ngram_parts=13)
    return published.write_as_saved(tmp_path_factory.mktemp("qwen"), model, "fp8")


def _table(model):
    return next(module for name, module in model.named_modules() if name.endswith("ngram_embedding"))


@torch.no_grad()
def test_qwens_table_is_read_by_rows(qwen, tmp_path):
    folder, twin = qwen
    table_name = "model.layers.1.ple.ple_embedding.ngram_embedding"
    assert {f"{table_name}.shard_12.weight", f"{table_name}.weight_scale"} <= published.read(folder).keys()
    stock = AutoModelForCausalLM.from_pretrained(twin)
    expected, rows = stock(IDS).logits, torch.arange(_table(stock).num_embeddings).flip(0)
    for source, max_memory in ((twin, 0), (folder, 0), (folder, None)):
        model = load(source, max_memory=max_memory)
        table = _table(model)
        assert table.is_streamed == (max_memory == 0)
        assert torch.equal(table(rows[:2]), _table(stock)(rows[:2]))
        assert table.store.bytes_read <= 2 * table.embedding_dim * 4 + 2
        assert torch.equal(table(rows), _table(stock)(rows))
        tiny.assert_close(model(IDS).logits, expected)
    model.save_pretrained(tmp_path / "saved")
    assert all(file.samefile(tmp_path / "saved" / file.name) for file in folder.glob("*.safetensors"))


def test_a_table_that_lacks_a_shard_is_refused(qwen, tmp_path):
    def drop(tensors):
        del tensors[next(name for name in tensors if ".shard_3." in name)]

    with pytest.raises(ValueError, match=r"12 parts of .*ngram_embedding.weight"):
        load(_rewritten(qwen[0], tmp_path / "short", drop))


@torch.no_grad()
def test_minimaxs_mxfp8_keeps_its_fused_projections_quantised(tmp_path):
    mixture = {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "intermediate_size": 32,
        "shared_intermediate_size": 32,
    }
    text = tiny.make_config("minimax_m3_vl", mlp_layer_types=["dense"] * 4 + ["sparse"], **mixture)
    vision = {"hidden_size": 24, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = MiniMaxM3VLConfig(text_config=text, vision_config=vision, projector_hidden_size=16)
    folder, twin = published.write_as_saved(tmp_path, AutoModelForImageTextToText.from_config(config), "mxfp8")
    names = "0.mlp.gate_proj", "4.block_sparse_moe.experts.3.w1", "4.block_sparse_moe.shared_experts.up_proj"
    assert {f"language_model.model.layers.{x}.weight_scale_inv" for x in names} <= published.read(folder).keys()
    expected = load(twin)(IDS).logits
    for max_memory in (None, 0):
        model = load(folder, max_memory=max_memory)
        assert any(name.endswith("mlp.gate_up_proj") for name in stored_modules(model))
        tiny.assert_close(model(IDS).logits, expected)


def _setting(name, change):
    return lambda tensors: tensors.update({name: change(tensors.get(name))})


@pytest.mark.parametrize(
    ("scheme", "change", "cause"),
    [
        ("modelopt", lambda x: x.pop(f"{EXPERT}.weight_scale_2"), "needs e4m3 scales and a weight_scale_2"),
        ("modelopt", _setting(f"{EXPERT}.weight_scale", lambda x: x.view(torch.uint8)), "needs e4m3 scales"),
        ("modelopt", _setting(f"{EXPERT}.weight_scale", lambda x: x[:, :2]), r"needs \[32, 4\]"),
        ("modelopt", _setting(f"{EXPERT}.weight_scale_2", lambda x: x.repeat(2)), "one float for each matrix"),
        ("modelopt", _setting(f"{EXPERT}.pre_quant_scale", lambda _: torch.ones(64)), "pre_quant_scale, for which"),
        ("fp8", _setting(f"{EXPERT}.weight_scale_2", lambda _: torch.ones(())), "weight_scale_2, for which"),
        ("fp8", _setting(f"{EXPERT}.weight", lambda x: x.bfloat16()), "weight_scale_inv, for which"),
        ("fp8", _setting(f"{EXPERT}.weight_scale_inv", lambda x: x.int()), "no type for scales"),
        ("fp8", _setting("lm_head.bias", lambda _: torch.ones(256)), "lm_head.bias, for which"),
        ("w4a16", _setting(f"{EXPERT}.weight_packed", lambda x: x.repeat(1, 2)), r"4 bits.* packed as \[32, 8\]"),
        ("w4a16-asymmetric", _setting(f"{EXPERT}.weight_scale", lambda x: x[:, :2]), r"needs \[32, 4\]"),
        ("nvfp4", _setting(f"{EXPERT}.weight_packed", lambda x: x.view(torch.int8)), "the config makes it float"),
    ],
)
def test_a_tensor_that_disagrees_with_its_scheme_is_named(miniature, tmp_path, scheme, change, cause):
    with pytest.raises(ValueError, match=cause):
        load(_rewritten(miniature("glm-5.2", scheme)[0], tmp_path / "changed", change))


@pytest.mark.parametrize("suffix", ["_scale_inv", "_factor"])
@torch.no_grad()
def test_stacked_fp8_experts_are_never_read_unscaled(tmp_path, suffix):
    model, name = tiny.make_model("glm_moe_dsa"), "model.layers.2.mlp.experts.down_proj"
    scales = torch.tensor([1.0, 2, 4, 8])[:, None, None] / 99
    codes = (model.get_parameter(name) / scales).to(torch.float8_e4m3fn)
    model.get_parameter(name).copy_(codes.float() * scales)
    model.config.quantization_config = {"quant_method": "fp8"}
    model.save_pretrained(tmp_path / "plain", save_original_format=False)
    folder = _rewritten(tmp_path / "plain", tmp_path / "fp8", lambda x: x.update({name: codes, name + suffix: scales}))
    if suffix == "_factor":
        with pytest.raises(ValueError, match=r"down_proj as torch.float8_e4m3fn, but no scales"):
            load(folder)
    else:
        tiny.assert_close(load(folder)(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [({"quantization": {"quant_algo": "W4A16_AWQ"}}, "W4A16_AWQ"), ({}, "hf_quant_config.json has no quant_algo")],
)
def test_modelopts_own_file_is_checked_without_the_shards(miniature, tmp_path, keys, cause):
    shutil.copy(miniature("v3.2", "modelopt-file")[0] / "config.json", tmp_path)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(keys))
    with pytest.raises(ValueError, match=cause):
        load(tmp_path)


def test_a_file_that_quantises_only_the_kv_cache_changes_nothing(tmp_path):
    stated = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    (tiny.save_llama(tmp_path) / "hf_quant_config.json").write_text(json.dumps(stated))
    assert not stored_modules(load(tmp_path))


@torch.no_grad()
def test_nvfp4_experts_may_have_the_names_of_compressed_tensors(miniature, tmp_path):
    def rename(tensors):
        for module in [name.removesuffix(".weight_scale_2") for name in tensors if name.endswith("_scale_2")]:
            tensors[f"{module}.weight_packed"] = tensors.pop(f"{module}.weight")
            tensors[f"{module}.weight_global_scale"] = 1 / tensors.pop(f"{module}.weight_scale_2")[None]

    folder = miniature("v4", "fp8+nvfp4")[0]
    renamed = _rewritten(folder, tmp_path / "renamed", rename)
    tiny.assert_close(*(load(x, dtype=torch.float32)(IDS).logits for x in (renamed, folder)))


def test_the_plan_knows_which_layers_modelopt_left_out(miniature):
    folder = miniature("glm-5.2", "modelopt")[0]
    empty = pretrained.empty_model(pretrained.load_config(str(folder)), torch.bfloat16)
    planned = sum(part.stored_bytes for part in estimate_sizes(empty, torch.bfloat16, 0).parts)
    matrices = {name: x for name, x in published.read(folder).items() if name.endswith(".weight") and x.dim() == 2}
    assert planned == sum(x.nbytes for name, x in matrices.items() if not re.search(r"layers\.4|\.gate\.", name))


def test_gguf_is_sent_elsewhere(tmp_path):
    (tmp_path / "model.gguf").touch()
    for source in (tmp_path, tmp_path / "model.gguf"):
        with pytest.raises(ValueError, match=r"indexcache llama.*gguf_file.*indexcache.patch"):
            load(source)
