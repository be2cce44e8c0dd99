"""Dense models in real vLLM, against patched transformers."""

from types import SimpleNamespace

import pytest

import tiny
from engines import jobs, served
from engines.jobs import assert_follows, job
from engines.served import SELECTING

pytestmark = pytest.mark.vllm

KEPT = {"index_num_sink_tokens": 1, "index_num_local_tokens": 7}
SLIDING = {"layer_types": ["sliding_attention"] * 4, "sliding_window": 8}
# Sliding layers; sinks; Mamba layers and multipliers; and layers that read an earlier one's cache.
ARCHITECTURES = {
    "gemma3": {},
    "gpt_oss": {"num_hidden_layers": 8, "layer_types": ["sliding_attention", "full_attention"] * 4},
    "granitemoehybrid": {},
    "gemma4": {"use_bidirectional_attention": None},
}
REFUSED = {
    "needs index_topk": {"hf_overrides": {"index_topk_pattern": "FFSF"}},
    "position 2 is missing": {"hf_overrides": SELECTING | {"index_topk_pattern": "FS"}},
    "top_k must be above": {"hf_overrides": SELECTING | {"index_num_local_tokens": 14}},
    "sliding window": {"hf_overrides": SELECTING | SLIDING},
    "--kv-cache-dtype auto": {"hf_overrides": SELECTING, "kv_cache_dtype": "fp8"},
    "soft-capped": {"hf_overrides": SELECTING | {"index_topk_pattern": "FS"}},
}


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    llama, qwen3 = (served.dense(folder / kind, kind) for kind in ("llama", "qwen3"))
    # They start with the same two pages, which the first fills in the step in which the second is admitted.
    prefix = jobs.PROMPTS[0][:33]
    crowd = [prefix + tiny.make_tokens(1, 5 + 3 * number, seed=number)[0].tolist() for number in range(5)]
    whole = [tiny.make_tokens(1, length, seed=length)[0].tolist() for length in (130, 50)]
    cramped = {"max_model_len": 128, "max_num_batched_tokens": 64, "num_gpu_blocks_override": 12}
    todo = {
        "llama": job(llama, hf_overrides=SELECTING),
        "qwen3": job(qwen3, hf_overrides=SELECTING | KEPT),
        "cramped": job(llama, hf_overrides=SELECTING, prompts=crowd, new_tokens=40, **cramped),
        "not asked": job(llama, block_size=32),
        "compiled": job(llama, hf_overrides=SELECTING, enforce_eager=False, environment={"VLLM_CPU_CI_ENV": "1"}),
        "short": job(llama, hf_overrides={"index_topk": 256}, prompts=whole, max_num_batched_tokens=256),
    }
    todo["short"]["environment"] = {"INDEXCACHE_CPU_ISA": "portable"}  # beside which dense attention is faster
    todo["cramped"]["scores_prompts"] = False  # which would leave them all in the prefix cache
    for name, keys in ARCHITECTURES.items():
        tiny.make_model(name, hidden_size=192, head_dim=32, **keys).save_pretrained(folder / name)
        todo[name] = job(folder / name, hf_overrides=SELECTING, block_size=32)
    gemma2 = served.dense(folder / "gemma2", "gemma2")
    todo |= {
        cause: job(gemma2, dtype="bfloat16", **options) if cause == "soft-capped" else job(llama, **options)
        for cause, options in REFUSED.items()
    }
    return SimpleNamespace(results=jobs.run(folder, todo), folder=folder, llama=llama, qwen3=qwen3)


def test_llama_follows_the_patched_model_through_chunks_and_cached_prefixes(ran):
    result = ran.results["llama"]
    assert_follows(result, served.patched(ran.llama), unlike=served.stock(ran.llama))
    assert result["cached"] == [64, 32, 16]
    assert 4 * result["calls"]["pooled_scores"] == 3 * result["calls"]["sparse_attention"] > 0


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_other_architectures(name, ran):
    folder = ran.folder / name
    assert_follows(ran.results[name], served.patched(folder), unlike=served.stock(folder))


def test_the_rest_of_the_model_stays_compiled(ran):
    result = ran.results["compiled"]
    assert_follows(result, served.patched(ran.llama), unlike=served.stock(ran.llama))
    assert result["is_compiled"]
    assert not ran.results["llama"]["is_compiled"]


def test_up_to_k_nothing_is_scored(ran):
    result = ran.results["short"]
    assert_follows(result, served.stock(ran.llama))
    assert "pooled_scores" not in result["calls"]
    assert 0 < 2 * result["calls"]["sparse_attention"] < result["calls"]["write_cache"]


def test_qwen3_keeps_the_tokens_that_its_config_names(ran):
    expected = served.patched(ran.qwen3, sink_tokens=1, local_tokens=7)
    assert_follows(ran.results["qwen3"], expected, unlike=served.patched(ran.qwen3))


def test_preemption_changes_nothing(ran):
    result = ran.results["cramped"]
    assert_follows(result, served.patched(ran.llama), unlike=served.stock(ran.llama))
    assert result["preemptions"] > 0
    assert result["cached"][1] >= 32


def test_it_does_nothing_unless_asked(ran):
    result = ran.results["not asked"]
    assert_follows(result, served.stock(ran.llama))
    assert (result["model"], result["calls"]) == ("LlamaForCausalLM", {})


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_served_is_refused(cause, ran):
    assert cause in ran.results[cause]["error"]
