"""vLLM's V2 model runner, on 0.32 and on the Python of 0.36. Its Triton kernels run under the interpreter."""

from types import SimpleNamespace

import pytest

import tiny
from engines import jobs, served
from engines.jobs import after_update, assert_follows, job

pytestmark = pytest.mark.vllm

SHORT = {"prompts": jobs.PROMPTS[1:], "new_tokens": 3}
WIDE_ROWS = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128}
# That release has no CPU wheel, so this is its CUDA wheel with none of its compiled ops.
NEWEST = {"PYTHONPATH": str(jobs.HOME / "newest"), "VLLM_TARGET_DEVICE": "cpu"}


@pytest.fixture(scope="module", params=["0.32", "0.36"])
def ran(request, tmp_path_factory):
    folder, is_newest = tmp_path_factory.mktemp("v2"), request.param == "0.36"
    options = SHORT | {"kernel_config": {"enable_jit_warmup": False}, "compilation_config": {"custom_ops": ["none"]}}
    stored, twin = served.miniature(folder / "fp8", "glm-5.2", "fp8")
    other, other_twin = served.miniature(folder / "other", "glm-5.2", "fp8", seed=1)
    qwen3 = served.dense(folder / "qwen3", "qwen3")
    todo = {
        "fp8": job(stored, updates=[("reload_weights", other)], **options),
        "mtp": job(stored, speculative_config={"method": "mtp", "num_speculative_tokens": 2}, **options),
        "qwen3": job(qwen3, hf_overrides=served.SELECTING, **options),
    }
    if not is_newest:
        sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "rms_norm_eps": 1e-6}
        dense_mlps = {"first_k_dense_replace": 4, "mlp_layer_types": ["dense"] * 4}
        tiny.make_model("glm_moe_dsa", **sizes, **dense_mlps, **WIDE_ROWS).save_pretrained(folder / "wide")
        as_on_a_gpu = {"on_triton": True, "environment": {"INDEXCACHE_VLLM_LAYERS": "vllm"}, "kv_cache_dtype": "fp8"}
        options |= {"prompts": jobs.PROMPTS[2:], "new_tokens": 2}
        overrides = {"index_topk_freq": 4, "index_skip_topk_offset": 1}
        todo["triton"] = job(folder / "wide", hf_overrides=overrides, **as_on_a_gpu, **options)
    results = jobs.run(folder, todo, {"TRITON_INTERPRET": "1"} | (NEWEST if is_newest else {}))
    return SimpleNamespace(release=request.param, results=results, folder=folder, twin=twin, other_twin=other_twin)


def test_a_quantised_checkpoint_and_its_reload(ran):
    result = ran.results["fp8"]
    assert_follows(result, served.stock(ran.twin), unlike=served.stock(ran.twin, index_topk=99))
    assert_follows(after_update(result, 0), served.stock(ran.other_twin))
    assert result["is_v2"]
    assert result["release"].startswith(ran.release)
    assert result["cached"] == [32, 16]


def test_multi_token_prediction_changes_no_token(ran):
    assert_follows(ran.results["mtp"], served.stock(ran.twin))
    assert ran.results["mtp"]["drafts"] > 0


def test_a_dense_model(ran):
    qwen3 = ran.folder / "qwen3"
    assert_follows(ran.results["qwen3"], served.patched(qwen3), unlike=served.stock(qwen3))


@pytest.mark.parametrize("ran", ["0.32"], indirect=True)
def test_fp8_caches_through_our_triton_kernels(ran):
    result, folder = ran.results["triton"], ran.folder / "wide"
    sparse, dense = (jobs.errors(result, served.sharing(folder, "FSSS", index_topk=k)) for k in (tiny.TOP_K, 99))
    assert sparse.mean() < 0.4 * dense.mean()
    assert result["calls"]["triton"] > 0
    assert not {"select", "pooled_scores", "sparse_attention", "write_cache"} & set(result["calls"])
