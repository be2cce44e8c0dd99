"""DSA models in real vLLM, against transformers: published checkpoints, weight updates and refusals."""

import json
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import published
import tiny
from engines import jobs, served
from engines.jobs import after_update, assert_follows, job
from indexcache import Pattern

pytestmark = pytest.mark.vllm

VLLM_LAYERS = {"INDEXCACHE_VLLM_LAYERS": "vllm"}
OUR_LAYERS = {"INDEXCACHE_VLLM_LAYERS": "indexcache"}  # which with AMX are not the default in bf16
INT8_INPUTS = "bfloat16" if torch.cpu._is_amx_tile_supported() else "float32"  # vLLM's AMX kernel takes no fp32
GROUPED_ROUTER = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2}
SCHEMES = served.QUANTISED | {"w4a16-asymmetric": "glm-5.2", "nvfp4": "v3.2", "mxfp8": "v3.2"}
SCHEMES |= dict.fromkeys(published.NVIDIA_SCHEMES, "glm-5.2")
LACKING = {
    "layers.1.self_attn.indexer.wk.": "cannot be Full: the checkpoint lacks model.layers.1.self_attn.indexer.wk",
    "layers.0.self_attn.indexer.wk.weight_scale": "indexer.wk.weight as torch.int8, but no scales",
    "layers.3.mlp.experts.2.up_proj": "the checkpoint lacks model.layers.3.mlp.experts.2.up_proj.weight",
    "lm_head": "the checkpoint lacks lm_head.weight",
}
LACKING_FOR_VLLMS_LAYERS = {
    "layers.0.mlp.up_proj": "the checkpoint lacks model.layers.0.mlp.up_proj.weight",
    "layers.3.mlp.experts.5.": "the checkpoint lacks model.layers.3.mlp.experts.5.gate_proj.weight",
}
BAD_OVERRIDES = {
    "position 0": {"index_topk_pattern": "SFFF"},
    "position 2 is missing": {"index_topk_pattern": "FS"},
    "no index_topk": {"index_topk": 0},
    "layer 2 cannot be Full": {"index_topk_pattern": "FFFF"},
}


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    folder, stored, twins = tmp_path_factory.mktemp("dsa"), {}, {}
    for scheme, model in SCHEMES.items():
        stored[scheme], twins[scheme] = served.miniature(folder / scheme, model, scheme, **GROUPED_ROUTER)
    stored["other"], twins["other"] = served.miniature(folder / "other", "v3.2", "fp8", seed=1, **GROUPED_ROUTER)
    stored["dynamic"], twins["dynamic"] = _dynamic_w8a8(folder / "dynamic")
    stored["saved"] = folder / "saved"
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "rms_norm_eps": 1e-6, "tie_word_embeddings": True}
    types = Pattern("FSFS").to_config()["indexer_types"]
    tiny.make_model("deepseek_v32", **sizes, indexer_types=types).save_pretrained(stored["saved"])

    load_other, reload_other = ("load_weights", stored["other"]), ("reload_weights", twins["other"])
    mtp = {"method": "mtp", "num_speculative_tokens": 2}
    shared_drafts = served.rewritten(stored["fp8"], folder / "mtp", index_share_for_mtp_iteration=True)
    todo = {scheme: job(stored[scheme]) for scheme in SCHEMES} | {
        "saved": job(stored["saved"]),
        "updated": job(stored["fp8"], updates=[load_other, ("reload_weights", stored["fp8"]), reload_other]),
        "dummy": job(stored["fp8"], load_format="dummy", updates=[load_other]),
        "vllm layers": job(twins["fp8"], environment=VLLM_LAYERS, updates=[reload_other]),
        "dynamic": job(
            stored["dynamic"], dtype=INT8_INPUTS, environment=VLLM_LAYERS, updates=[("load_weights", stored["dynamic"])]
        ),
        "mtp": job(shared_drafts, hf_overrides={"index_topk_pattern": "FSFS"}, speculative_config=mtp),
        "mtp, unshared": job(stored["fp8"], hf_overrides={"index_topk_pattern": "FSFS"}, speculative_config=mtp),
    }
    for dtype in ("bfloat16", "float16"):
        todo[dtype] = job(stored["fp8"], dtype=dtype, environment=OUR_LAYERS, hf_overrides={"index_topk": 99})
    todo |= {cause: job(stored["w8a8"], hf_overrides=overrides) for cause, overrides in BAD_OVERRIDES.items()}
    todo |= {name: job(served.rewritten(stored["w8a8"], folder / name, without=name)) for name in LACKING}
    for name in LACKING_FOR_VLLMS_LAYERS:
        todo[name] = job(served.rewritten(twins["fp8"], folder / name, without=name), environment=VLLM_LAYERS)
    return SimpleNamespace(results=jobs.run(folder, todo), stored=stored, twins=twins)


@mock.patch("published.LARGEST_INT8_CODE", 63)  # without VNNI, vLLM's sums of two products saturate at 16 bits
def _dynamic_w8a8(folder):
    """With no experts, and rows in blocks of 32 for AMX, so that vLLM has kernels for all of it on any CPU."""
    stored, twin = served.miniature(folder, "v3.2", "w8a8", first_k_dense_replace=5, index_topk=99, qk_nope_head_dim=24)
    keys = json.loads((stored / "config.json").read_text())["quantization_config"]
    keys["config_groups"]["group_0"]["input_activations"] |= {"dynamic": True, "strategy": "token"}
    return served.rewritten(stored, folder / "dynamic", without="input_scale", quantization_config=keys), twin


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_quantised_checkpoint_follows_its_twin(scheme, ran):
    result, twin = ran.results[scheme], ran.twins[scheme]
    assert_follows(result, served.stock(twin), unlike=served.stock(twin, index_topk=99))
    assert result["cached"] == [64, 32, 16]
    if scheme != "w4a16-asymmetric":  # which is unpacked for each product
        assert result["calls"]["quantized_linear"] > 0
        assert result["code_bytes"] == served.code_bytes(published.read(ran.stored[scheme]))


@pytest.mark.parametrize(("dtype", "margin"), [("bfloat16", 0.04), ("float16", 0.005)])
def test_sixteen_bits(dtype, margin, ran):
    """Every key is selected, since rounding would change which."""
    assert jobs.errors(ran.results[dtype], served.stock(ran.twins["fp8"], index_topk=99)).median() < margin


def test_a_model_that_transformers_saved_follows_indexer_types(ran):
    result, folder = ran.results["saved"], ran.stored["saved"]
    assert_follows(result, served.sharing(folder, "FSFS"), unlike=served.stock(folder))
    assert 2 * result["calls"]["select"] == result["calls"]["sparse_attention"]


def test_multi_token_prediction_changes_no_token(ran):
    assert_follows(ran.results["mtp"], served.sharing(ran.twins["fp8"], "FSFS"))
    assert ran.results["mtp"]["drafts"] > 0


def test_later_drafts_select_only_if_the_config_does_not_share(ran):
    """In the model itself, every other layer selects."""
    shared, unshared = (ran.results[name]["calls"] for name in ("mtp", "mtp, unshared"))
    assert shared["select"] / shared["sparse_attention"] < unshared["select"] / unshared["sparse_attention"]
    assert 2 * unshared["select"] > unshared["sparse_attention"]


def test_an_update_serves_as_a_fresh_start_would(ran):
    first, other = served.stock(ran.twins["fp8"]), served.stock(ran.twins["other"])
    assert_follows(after_update(ran.results["updated"], 0), other, unlike=first)
    assert after_update(ran.results["updated"], 1)["logprobs"] == ran.results["fp8"]["logprobs"]
    assert_follows(after_update(ran.results["updated"], 2), other)
    assert_follows(after_update(ran.results["dummy"], 0), other)


def test_vllms_own_layers_serve_and_refuse_updates(ran):
    assert_follows(ran.results["vllm layers"], served.stock(ran.twins["fp8"]))
    for name in ("vllm layers", "dynamic"):
        assert "vLLM's CPU layers cannot be updated" in ran.results[name]["error"]


def test_vllms_own_int8_kernels_serve_beside_our_absorbed_matrix(ran):
    """They round activations too."""
    assert 1e-3 < jobs.errors(ran.results["dynamic"], served.stock(ran.twins["dynamic"])).mean() < 0.06


@pytest.mark.parametrize(
    ("name", "cause"), (LACKING | LACKING_FOR_VLLMS_LAYERS | {x: x for x in BAD_OVERRIDES}).items()
)
def test_a_fault_is_refused_at_start_up(name, cause, ran):
    result = ran.results[name]
    assert "logprobs" not in result
    assert result["error"].startswith(("ValueError", "ValidationError"))
    assert cause in result["error"]
