"""Real vLLM, in the environment that scripts/setup-vllm makes, against transformers in this one."""

import concurrent.futures
import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny
from indexcache import Pattern

pytestmark = pytest.mark.vllm

HERE = Path(__file__).parent
BIN = Path(os.environ.get("INDEXCACHE_VLLM_ENV", HERE.parents[1] / ".venv-vllm"), "bin")
# Without the first four, vLLM reaches outside the machine.
ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "TRITON_INTERPRET": "",
    "PYTHONDONTWRITEBYTECODE": "",  # or each start compiles vLLM again
}
OPTIONS = {
    "dtype": "float32",
    "max_model_len": 256,
    "max_num_batched_tokens": 32,  # so every prompt is prefilled in chunks
    "max_num_seqs": 16,
    "block_size": 16,
    "kv_cache_memory_bytes": 64 << 20,
    "gpu_memory_utilization": 0.05,
}
SIZES = {"hidden_size": 64, "moe_intermediate_size": 32, "first_k_dense_replace": 4, "mlp_layer_types": ["dense"] * 4}
PROMPTS = [tiny.make_tokens(1, length, seed=length)[0].tolist() for length in (70, 41, 20)]


def _saved(folder, family="glm_moe_dsa", **overrides):
    tiny.make_model(family, **SIZES | overrides, rms_norm_eps=1e-6).save_pretrained(folder)
    return folder


@torch.no_grad()
def _expected(pattern, family="glm_moe_dsa", **overrides):
    model = tiny.make_model(family, **SIZES | overrides, rms_norm_eps=1e-6)
    tiny.share_by_hooks(model, pattern)
    prompts = [torch.tensor([ids]) for ids in PROMPTS]
    logprobs = [model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0] for ids in prompts]
    return torch.cat(logprobs), [model.generate(ids, max_new_tokens=8)[0, ids.shape[1] :].tolist() for ids in prompts]


def _run(folder, environment=(), prompts=PROMPTS, new_tokens=8, **options):
    options = {"model": str(folder), "skip_tokenizer_init": True, **OPTIONS, **options}
    (folder / "job.json").write_text(json.dumps({"options": options, "prompts": prompts, "new_tokens": new_tokens}))
    command = [BIN / "python", HERE / "in_vllm.py", folder / "job.json", folder / "result.json"]
    subprocess.run(command, env=os.environ | ENVIRONMENT | dict(environment), check=True, timeout=400)
    result = json.loads((folder / "result.json").read_text())
    return result | {"logprobs": torch.cat([torch.tensor(row) for row in result["logprobs"]])}


def _assert_follows(result, pattern, *family, **overrides):
    logprobs, tokens = _expected(pattern, *family, **overrides)
    torch.testing.assert_close(result["logprobs"], logprobs, atol=1e-3, rtol=0)
    assert result["tokens"] == tokens
    assert (result["logprobs"] - _expected(pattern, *family, **overrides, index_topk=99)[0]).abs().mean() > 0.1


def test_every_layer_full_with_experts_and_prefix_caching(tmp_path):
    experts = {"first_k_dense_replace": 2, "mlp_layer_types": ["dense", "dense", "sparse", "sparse"]}
    result = _run(_saved(tmp_path, **experts))
    _assert_follows(result, "FFFF", **experts)
    assert result["calls"]["select"] == result["calls"]["sparse_attention"] > 0
    assert result["cached"] == [64, 32, 16]


def test_deepseek_v32_follows_indexer_types(tmp_path):
    result = _run(_saved(tmp_path, "deepseek_v32", indexer_types=Pattern("FSFS").to_config()["indexer_types"]))
    _assert_follows(result, "FSFS", "deepseek_v32")
    assert 2 * result["calls"]["select"] == result["calls"]["sparse_attention"]


@pytest.mark.parametrize("parallel", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_two_ranks_and_a_second_stage_that_starts_on_s(parallel, tmp_path):
    options = {parallel: 2, "hf_overrides": {"index_topk_pattern": "FFSS"}}
    _assert_follows(_run(_saved(tmp_path), {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}, **options), "FFSS")


def test_fp8_caches_through_the_triton_kernels(tmp_path):
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128}
    options = {"kv_cache_dtype": "fp8", "hf_overrides": {"index_topk_freq": 4, "index_skip_topk_offset": 1}}
    result = _run(_saved(tmp_path, **sizes), {"TRITON_INTERPRET": "1"}, PROMPTS[2:], 2, **options)
    assert set(result["calls"]) == {"triton"}
    sparse, dense = (_expected("FSSS", **sizes, index_topk=k)[0][-19:] for k in (tiny.TOP_K, 99))
    assert (result["logprobs"] - sparse).abs().mean() < 0.4 * (result["logprobs"] - dense).abs().mean()


def test_multi_token_prediction_changes_no_token(tmp_path):
    _saved(tmp_path, num_nextn_predict_layers=1, index_share_for_mtp_iteration=True)
    weights = load_file(tmp_path / "model.safetensors")
    ones = torch.ones(64)
    donor = tiny.make_model(
        "glm_moe_dsa", **SIZES | {"first_k_dense_replace": 3, "mlp_layer_types": ["dense"] * 3 + ["sparse"]}
    )
    donor.save_pretrained(tmp_path / "donor")
    layer = {
        n.removeprefix("model.layers.3."): x
        for n, x in load_file(tmp_path / "donor/model.safetensors").items()
        if ".layers.3." in n
    }
    layer |= {f"{name}.weight": ones for name in ("enorm", "hnorm", "shared_head.norm")}
    layer |= {"eh_proj.weight": torch.randn(64, 128) / 8, "shared_head.head.weight": weights["lm_head.weight"]}
    layer |= {"embed_tokens.weight": weights["model.embed_tokens.weight"]}
    save_file(
        weights | {f"model.layers.4.{name}": x.clone() for name, x in layer.items()}, tmp_path / "model.safetensors"
    )
    options = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}, "disable_log_stats": False}
    result = _run(tmp_path, hf_overrides={"index_topk_pattern": "FSFS"}, **options)
    assert result["drafts"] > 0
    _assert_follows(result, "FSFS")


def test_refusals_at_construction(tmp_path):
    _saved(tmp_path / "glm", index_topk_pattern="FSSF")
    command = [BIN / "python", HERE / "refused_in_vllm.py", tmp_path / "glm"]
    subprocess.run(command, env=os.environ | ENVIRONMENT, check=True, timeout=400)


@contextlib.contextmanager
def _server(folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    command = [BIN / "vllm", "serve", folder, "--host=127.0.0.1", f"--port={port}", *flags]
    command += ["--hf-overrides", json.dumps({"index_topk_pattern": "FSFS"})]
    process = subprocess.Popen(command, env=os.environ | ENVIRONMENT, start_new_session=True)
    try:
        for _ in range(1500):
            with contextlib.suppress(OSError):
                connection = http.client.HTTPConnection("127.0.0.1", port, timeout=100)
                connection.request("GET", "/health")
                if connection.getresponse().status == 200:
                    break
            assert process.poll() is None
            time.sleep(0.2)
        yield port
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def test_the_server_answers_a_crowd_as_it_answers_each_alone(tmp_path):
    from indexcache.convert import convert

    convert(str(tiny.save_llama(tmp_path / "llama", head_dim=16)), tmp_path / "dsa", top_k=8)
    prompts = [tiny.make_tokens(1, 5 + 9 * number, seed=number)[0].tolist() for number in range(16)]

    def ask(number, cancel=False):
        body = {"prompt": prompts[number], "temperature": 0, "return_token_ids": True, "cache_salt": str(time.time())}
        body |= {"max_tokens": 100 if cancel else 12, "stream": cancel}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=100)) as connection:
            connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
            with connection.getresponse() as response:
                assert response.status == 200
                return response.readline() if cancel else json.load(response)["choices"][0]["token_ids"]

    with _server(tmp_path / "dsa") as port, concurrent.futures.ThreadPoolExecutor(16) as pool:
        together = list(pool.map(ask, range(16), [number % 4 == 1 for number in range(16)]))
        alone = {number: ask(number) for number in range(16) if number % 4 != 1}
    assert {number: together[number] for number in alone} == alone
    assert len(set(map(tuple, alone.values()))) > 6
