"""Giving jobs to real vLLM, in the environment that scripts/setup-vllm makes, and checking what comes back."""

import json
import os
import subprocess
from pathlib import Path

import torch

import tiny

HERE = Path(__file__).parent
HOME = Path(os.environ.get("INDEXCACHE_VLLM_ENV", HERE.parents[1] / ".venv-vllm"))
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
    "PYTHONPATH": "",
    "PYTHONDONTWRITEBYTECODE": "",  # or each start compiles vLLM again
}
OPTIONS = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 256,
    "max_num_batched_tokens": 32,  # so every prompt is prefilled in chunks
    "max_num_seqs": 16,
    "block_size": 16,
    "kv_cache_memory_bytes": 16 << 20,
    "gpu_memory_utilization": 0.05,
}
PROMPTS = [tiny.make_tokens(1, length, seed=length)[0].tolist() for length in (70, 41, 20)]


def job(folder, *, prompts=PROMPTS, new_tokens=8, updates=(), environment=(), on_triton=False, **options):
    """`updates` are pairs of a way to update the weights and a folder. The prompts are answered again after each."""
    return {
        "options": {"model": str(folder), "skip_tokenizer_init": True, **OPTIONS, **options},
        "prompts": prompts,
        "new_tokens": new_tokens,
        "updates": [(how, str(source)) for how, source in updates],
        "environment": dict(environment),
        "on_triton": on_triton,
        "scores_prompts": True,
    }


def run(folder, jobs, environment=(), ranks=1):
    """The result of each of the named jobs. With several ranks, one process is started for each."""
    if ranks > 1:
        for each in jobs.values():
            each["options"]["distributed_executor_backend"] = "external_launcher"
            # Started this way, only the last stage could score a prompt, and vLLM asks all of them to.
            each["scores_prompts"] = "pipeline_parallel_size" not in each["options"]
    (folder / "jobs.json").write_text(json.dumps(jobs))
    processes = []
    try:
        for rank in range(ranks):
            place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)} if ranks > 1 else {}
            command = [HOME / "bin/python", HERE / "in_vllm.py", folder / "jobs.json", folder / f"results-{rank}.json"]
            processes.append(subprocess.Popen(command, env=os.environ | ENVIRONMENT | dict(environment) | place))
        assert [process.wait(timeout=900) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()
    results = json.loads((folder / "results-0.json").read_text())
    return {name: result | {"prompts": jobs[name]["prompts"]} for name, result in results.items()}


@torch.no_grad()
def errors(result, model):
    """How far each log-probability is from that of a transformers model: the prompts', and the new tokens'."""
    assert "logprobs" in result, result["error"]
    found = []
    for prompt, new, logprobs in zip(result["prompts"], result["tokens"], result["logprobs"], strict=True):
        ids = torch.tensor(prompt + new)
        expected = model(ids[None, :-1]).logits[0].float().log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        found.append((torch.tensor(logprobs) - expected[-len(logprobs) :]).abs())
    return torch.cat(found)


def assert_follows(result, model, *, unlike=None):
    """`unlike` is a model that the result must not follow, such as one that attends to everything."""
    found = errors(result, model)
    assert found.max() < 1e-3, found
    for prompt, new in zip(result["prompts"], result["tokens"], strict=True):
        with torch.no_grad():
            assert model(torch.tensor([prompt + new[:-1]])).logits[0, len(prompt) - 1 :].argmax(-1).tolist() == new
    if unlike is not None:
        assert errors(result, unlike).mean() > 0.03


def after_update(result, number):
    assert len(result.get("updated", ())) > number, result["error"]
    return result["updated"][number] | {"prompts": result["prompts"]}
