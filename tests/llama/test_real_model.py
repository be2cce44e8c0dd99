"""Real dense models: their logits, what SmolLM2 finds in Q8_0 under the pattern "auto", and a real llama-server."""

import concurrent.futures
import contextlib
import http.client
import json
import shutil
import socket
import subprocess
import sys
import time

import pytest
import torch
import transformers

import indexcache
from indexcache.calibrate import retrieval
from indexcache.calibrate.tasks import KINDS
from indexcache.engines.llama_cpp import patch
from indexcache.sample import DEMO_MODEL, sample_text
from llama import ggufs

pytestmark = pytest.mark.real_model
pytest.importorskip("llama_cpp")

from indexcache.bench.models import converted_gguf, dense_prompts  # noqa: E402
from indexcache.bench.models.llama_context import GgufContext  # noqa: E402

NAME = f"{DEMO_MODEL}-Instruct"


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(NAME)


@pytest.fixture(scope="module")
def file(tokenizer, tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "smollm2-q8_0.gguf"
    return ggufs.write_with_tokenizer(path, indexcache.load(NAME), tokenizer, quantized=True)


@torch.no_grad()
@pytest.mark.parametrize("real", [dense_prompts.SMOLLM2, dense_prompts.GRANITE], ids=lambda real: real.title)
def test_it_follows_patched_transformers(real, tmp_path):
    model, tokens = real.load(torch.float32)
    tokens, last = tokens[:, :500], 100
    path = converted_gguf.write(tmp_path / "model.gguf", model, quantized=False)
    with patch(real.pattern, top_k=128), GgufContext(path) as context:
        ours = torch.tensor(context.decode(tokens[0].tolist(), logits=last))
    dense = model(tokens, logits_to_keep=last).logits[0]
    indexcache.patch(model, real.pattern, top_k=128)
    sparse = model(tokens, logits_to_keep=last).logits[0]
    near, far = ((ours - other).norm(dim=-1).median() for other in (sparse, dense))
    print(f"{near / far:.3f} times as far from the patched model as from the dense one")
    assert near < 0.2 * far


def _found(file, samples):
    marks = []
    with GgufContext(file, torch.get_num_threads(), n_ctx=4096) as context:
        for sample in samples:
            tokens, before_answers = sample.tokens[0].tolist(), sample.answers[0].roll(-1)
            context.crop(0)
            predictions = []
            for start in range(0, len(tokens), 512):
                batch, is_asked = tokens[start : start + 512], before_answers[start : start + 512]
                logits = torch.tensor(context.decode(batch, logits=len(batch) if is_asked.any() else 1))
                predictions += logits.argmax(-1)[is_asked].tolist() if is_asked.any() else []
            marks += retrieval.mark(sample, torch.tensor(predictions))
    return marks


def test_it_finds_what_stock_llama_cpp_finds(file, tokenizer):
    text = tokenizer(sample_text()[-40_000:]).input_ids
    samples = [x for kind in KINDS for x in retrieval.make_samples(text, tokenizer, 4096, 20, 0, kind)]
    stock = _found(file, samples)
    with patch(indexcache.patch(indexcache.load(NAME), "auto").pattern) as handle:
        ours = _found(file, samples)
    print(f"of {len(stock)} answers, stock finds {sum(stock)} and the plug-in {sum(ours)}")
    assert handle.calls["select"]
    assert sum(ours) >= 0.95 * sum(stock) > 0


@contextlib.contextmanager
def _server(file, log):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = ["llama-server", "-m", file, "-c", 16384, "-np", 4, "--kv-unified", "--host", "127.0.0.1", "--port", port]
    command = [sys.executable, "-m", "indexcache", "llama", "--pattern", "auto", "--top-k", 512, "--", *server]
    process = subprocess.Popen(list(map(str, command)), stderr=log)
    try:
        while process.poll() is None:
            with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as x:
                x.request("GET", "/health")
                if x.getresponse().status == 200:
                    break
            time.sleep(0.5)
        yield port
    finally:
        process.kill()
        process.wait()


def _reply(port, messages, **options):
    """The text, and how many of the prompt's tokens came from the cache."""
    body = {"messages": messages, "temperature": 0, "max_tokens": 8, **options}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=900)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"})
        answer = json.load(connection.getresponse())
    return answer["choices"][0]["message"]["content"], answer["timings"]["cache_n"]


@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama-server on the PATH")
def test_llama_server_answers_four_chats_as_it_answers_each_alone_and_reuses_their_prefixes(file, tmp_path):
    def chat(number):
        text = sample_text()[20_000 * number :][:6000]
        request = f"{text[:2000]}\nThe password is {48213 + 1117 * number}.\n{text[2000:]}\n\nWhat is the password?"
        return [{"role": "user", "content": request}]

    def two_turns(messages, **options):
        first, _ = _reply(port, messages, **options)
        later = [{"role": "assistant", "content": first}, {"role": "user", "content": "Repeat the password."}]
        return first, *_reply(port, messages + later)

    chats = [chat(number) for number in range(4)]
    with (tmp_path / "log").open("w") as log, _server(file, log) as port:
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            together = list(pool.map(two_turns, chats))
        alone = [two_turns(messages, cache_prompt=False) for messages in chats]
    print(together)
    assert [turns[:2] for turns in together] == [turns[:2] for turns in alone]
    assert len({turns[0] for turns in together}) > 1
    assert all(cached > 1024 for *_, cached in together)
    said = [line for line in (tmp_path / "log").read_text().splitlines() if line.startswith("indexcache:")]
    assert "serving 30 of 30 dense layers" in said[-1]
    assert not any("warning" in line for line in said)
