"""`vllm serve` under a crowd of requests."""

import concurrent.futures
import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import time

import pytest

import tiny
from engines import jobs, served
from indexcache import patch
from indexcache.bench.models.dense_prompts import GRANITE
from indexcache.sample import DEMO_MODEL, DEMO_PATTERN, DEMO_TOP_K, sample_text


@contextlib.contextmanager
def _server(model, **options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    values = {name: x if isinstance(x, str) else json.dumps(x) for name, x in (jobs.OPTIONS | options).items()}
    flags = [f"--{name.replace('_', '-')}={value}".removesuffix("=true") for name, value in values.items()]
    command = [jobs.HOME / "bin/vllm", "serve", model, "--host=127.0.0.1", f"--port={port}", *flags]
    process = subprocess.Popen(command, env=os.environ | jobs.ENVIRONMENT, start_new_session=True)
    try:
        for _ in range(3000):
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


def _post(port, path, **body):
    """The answer. A stream is dropped after its first line, which cancels it. No request finds another's prefix."""
    body |= {"temperature": 0, "return_token_ids": True, "cache_salt": str(time.time_ns())}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        with connection.getresponse() as response:
            assert response.status == 200
            return response.readline() if body.get("stream") else json.load(response)


@pytest.mark.vllm
def test_a_model_converted_in_the_same_environment_answers_a_crowd_as_it_answers_each_alone(tmp_path):
    llama, converted = tiny.save_llama(tmp_path / "llama", head_dim=16), tmp_path / "dsa"
    command = [jobs.HOME / "bin/indexcache", "convert", llama, converted, "--top-k=8"]
    subprocess.run(command, env=os.environ | jobs.ENVIRONMENT, check=True, timeout=600)
    prompts = [tiny.make_tokens(1, 5 + 9 * number, seed=number)[0].tolist() for number in range(16)]

    def ask(number, cancel=False):
        answer = _post(port, "/v1/completions", prompt=prompts[number], max_tokens=100 if cancel else 12, stream=cancel)
        return None if cancel else answer["choices"][0]["token_ids"]

    overrides = {"index_topk_pattern": "FSFS"}
    with _server(converted, hf_overrides=overrides) as port, concurrent.futures.ThreadPoolExecutor(16) as pool:
        together = list(pool.map(ask, range(16), [number % 4 == 1 for number in range(16)]))
        alone = {number: ask(number) for number in range(16) if number % 4 != 1}
    assert {number: together[number] for number in alone} == alone
    assert len(set(map(tuple, alone.values()))) > 6


@pytest.mark.real_model
@pytest.mark.skipif(not (jobs.HOME / "bin/vllm").exists(), reason="run scripts/setup-vllm first")
@pytest.mark.parametrize(
    ("name", "pattern"), [(f"{DEMO_MODEL}-Instruct", DEMO_PATTERN), (GRANITE.name, GRANITE.pattern)]
)
def test_a_real_model_answers_sixteen_chats_as_it_answers_each_alone_and_as_patched_transformers_does(name, pattern):
    text = sample_text()
    passages = [text[5000 * number :][: 1300 + 20 * number] for number in range(16)]

    def ask(passage):
        messages = [{"role": "user", "content": f"{passage}\n\nSay what this text is about."}]
        answer = _post(port, "/v1/chat/completions", messages=messages, max_tokens=8, logprobs=True)
        choice = answer["choices"][0]
        return answer["prompt_token_ids"], choice["token_ids"], [x["logprob"] for x in choice["logprobs"]["content"]]

    model, dense = served.stock(name), served.stock(name)
    patch(model, pattern, top_k=DEMO_TOP_K)
    options = {"max_model_len": 1024, "max_num_batched_tokens": 512, "kv_cache_memory_bytes": 512 << 20}
    overrides = {"index_topk": DEMO_TOP_K, "index_topk_pattern": str(pattern)}
    with _server(name, hf_overrides=overrides, **options) as port, concurrent.futures.ThreadPoolExecutor(16) as pool:
        prompts, tokens, logprobs = zip(*pool.map(ask, passages), strict=True)
        assert tuple(ask(passage)[1] for passage in passages) == tokens
    assert min(map(len, prompts)) > DEMO_TOP_K

    longest = sorted(range(16), key=lambda number: -len(prompts[number]))[:3]
    columns = {"prompts": prompts, "tokens": tokens, "logprobs": logprobs}
    result = {key: [column[number] for number in longest] for key, column in columns.items()}
    assert jobs.errors(result, model).mean() < 0.1 * jobs.errors(result, dense).mean()
