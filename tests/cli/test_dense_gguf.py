"""The commands on a dense model's GGUF, which transformers reads."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import transformers

import indexcache
import tiny
from indexcache.bench.models import converted_gguf, random_gguf
from indexcache.checkpoint.pretrained import load_model
from indexcache.engines.llama_cpp import PlugInOptions
from llama import ggufs


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tiny.save_llama(tmp_path_factory.mktemp("original"), intermediate_size=64, max_position_embeddings=256)


@pytest.fixture(scope="module")
def file(original, tmp_path_factory):
    model, tokenizer = indexcache.load(original), transformers.AutoTokenizer.from_pretrained(original)
    return ggufs.write_with_tokenizer(tmp_path_factory.mktemp("gguf") / "Model.GGUF", model, tokenizer)


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def test_eval_and_search_see_the_original_model(cli, original, file, tmp_path):
    (text := tmp_path / "text.txt").write_text("Sparse attention reads only the keys that matter. " * 12)
    options = ["--top-k", 16, "--questions", 0, "--text", text]
    losses = [cli.json("eval", model, "--pattern", "FSFS", *options)["loss"] for model in (original, file)]
    assert losses[1] == pytest.approx(losses[0], abs=1e-4)

    def searched(model):
        out = tmp_path / f"{model.name}.json"
        more = ["--method", "profile", "--keep", "1/2", "--samples", 1, "--codes", 0, "--out", out]
        return cli.json("search", model, "--top-k", 16, "--questions", 0, *more)["pattern"]

    assert searched(file) == searched(original)


def test_auto_profiles_a_file_once_and_then_starts_at_once(cli, file, original, monkeypatch):
    expected = cli.json("pattern", original, "--pattern", "auto")["pattern"]
    assert PlugInOptions.of("Auto", None, None).for_model(str(file)).letters == expected

    show = [sys.executable, "-c", "import os; print(os.environ['INDEXCACHE_LLAMA_PATTERN'])", "-m", file]
    done = subprocess.run([sys.executable, "-m", "indexcache", "llama", "--pattern=auto", *show], capture_output=True)
    assert (done.stdout.decode().strip(), done.stderr) == (expected, b"")

    os.utime(file, (0, 0))
    monkeypatch.setattr(sys, "executable", "false")
    with pytest.raises(ValueError, match="could not be profiled"):
        PlugInOptions.of("auto", None, None).for_model(str(file))


def test_the_original_models_name_stands_for_its_pattern(cli, file, original, monkeypatch):
    asked = []
    monkeypatch.setattr("indexcache.engines.llama_cpp.profiled", lambda given: asked.append(given) or "FSFS")
    for name in (original, "maker/model-1.7B"):
        assert "--pattern FSFS --top-k 64 --" in cli.text("pattern", file, "--pattern", name, "--top-k", 64)
    assert asked == [str(original), "maker/model-1.7B"]
    assert "needs a GGUF after -m" in cli.error("llama", "--pattern", "auto", "--", "true", "-hf", "maker/model")


def test_rope_scaling_is_followed_or_refused(cli, original, tmp_path):
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    plain = indexcache.load(original)
    scaled = transformers.AutoModelForCausalLM.from_pretrained(
        original, rope_parameters=plain.config.rope_parameters | rope | {"original_max_position_embeddings": 32}
    )
    factors = plain.model.rotary_emb.inv_freq / scaled.model.rotary_emb.inv_freq
    write = random_gguf.write_tensors
    with mock.patch.object(
        random_gguf, "write_tensors", lambda *x: write(*x[:3], x[3] | {"rope_freqs.weight": factors.numpy()})
    ):
        path = converted_gguf.write(tmp_path / "llama3.gguf", plain, quantized=False)
    tokens = tiny.make_tokens(1)
    tiny.assert_close(load_model(str(path), torch.float32)(tokens).logits, scaled(tokens).logits)

    path = converted_gguf.write(tmp_path / "linear.gguf", plain, False, **{"rope.scaling.type": "linear"})
    assert "RoPE scaling" in cli.error("pattern", path, "--pattern", "auto")


def test_what_transformers_cannot_read_points_to_the_original(cli, file, tmp_path):
    other = ggufs.write(tmp_path / "other.gguf", "deepseek32")
    assert "the model that it was made from" in cli.error("pattern", other, "--pattern", "auto")
    assert "cannot be streamed" in cli.error("generate", file, "--prompt", "Hi", "--top-k", 16, "--max-memory", "1GiB")
    assert "--pattern auto" in cli.error("pattern", file)
