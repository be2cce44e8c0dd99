import json
import shlex
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from indexcache import Pattern, patch
from indexcache.cli import bench, demo, evaluate, main
from indexcache.cli.text import printable

TEXT = "Sparse attention reads a few keys.\nThe indexer says which.\n" * 2


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"


def test_help_and_pattern_import_no_torch(converted):
    code = "import sys; sys.modules['torch'] = None; from indexcache.cli import main; sys.exit(main())"
    for arguments in (["--help"], ["eval", "--help"], ["pattern", converted]):
        assert subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, check=True).stdout


def test_pattern_prints_flags_that_a_shell_hands_on_whole(cli, converted):
    report = cli.json("pattern", converted, "--freq", 2)
    assert report["pattern"] == "FFSF"
    for engine, flag in (("vllm", "--hf-overrides"), ("sglang", "--json-model-override-args")):
        name, value = shlex.split(report[engine])
        assert (name, json.loads(value)) == (flag, Pattern("FFSF").to_config())
    assert report["vllm"] in cli.text("pattern", converted, "--pattern", "ffsf")


def test_info(cli):
    assert cli.json("info")["devices"]["cpu"]["chosen"] == "cpu"
    assert "C++ kernels" in cli.text("info")


def test_check_passes_and_can_fail(cli, monkeypatch, capsys):
    assert "and 0 failed" in cli.text("check", "--device", "cpu", "--only", "caches")
    monkeypatch.setattr("indexcache.backends.cpu.topk", lambda *arguments: arguments[-1].zero_())
    assert main(["check", "--device", "cpu", "--only", "left_padding"]) == 1
    assert "FAILED selection.left_padding, line" in capsys.readouterr().out


def test_convert(cli, source, tmp_path):
    assert "k=5" in cli.text("convert", source, tmp_path / "new" / "out", "--top-k", 5)
    assert json.loads((tmp_path / "new/out/config.json").read_text())["indexcache_conversion"]["version"] == 1
    assert "already exists" in cli.error("convert", source, tmp_path / "new" / "out")


def test_eval_gives_the_models_own_loss(cli, converted, text, monkeypatch):
    monkeypatch.setattr("indexcache.calibrate.text_loss._PASS_TOKENS", 50)
    model = AutoModelForCausalLM.from_pretrained(converted, index_topk=8)
    ids = AutoTokenizer.from_pretrained(converted)(TEXT, return_tensors="pt").input_ids
    command = "eval", converted, "--text", text, "--context", 200, "--dtype", "float32", "--questions", 0
    report = cli.json(*command)
    patch(model)
    assert report["loss"] == pytest.approx(model(ids, labels=ids).loss.item(), abs=1e-4)
    assert f"{report['perplexity']:.3f}" in evaluate.render(report)
    assert cli.json(*command, "--freq", 2)["loss"] == cli.json(*command, "--pattern", "FFSF")["loss"] != report["loss"]
    text.write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert cli.json(*command)["loss"] == report["loss"]


def test_eval_of_a_dense_model_stands_beside_the_unpatched_one(cli, source, text):
    model = AutoModelForCausalLM.from_pretrained(source)
    ids = AutoTokenizer.from_pretrained(source)(TEXT, return_tensors="pt").input_ids
    options = "--top-k", 16, "--freq", 2, "--dtype", "float32", "--lengths", 400, 200, "--questions", 3
    options += "--kinds", "prose", "Chains", "--copy-tokens", 5
    report = cli.json("eval", source, "--text", text, *options)
    assert report["baseline"]["loss"] == pytest.approx(model(ids, labels=ids).loss.item(), abs=1e-4)
    patch(model, "FFSF", top_k=16)
    assert report["loss"] == pytest.approx(model(ids, labels=ids).loss.item(), abs=1e-4)
    assert [(x["tokens"], x["questions"]) for x in report["retrieval"]["lengths"]] == [(200, 3), (400, 6)]
    assert (report["copying"]["context"], report["copying"]["tokens"]) == (400, 5)
    assert all(
        words in evaluate.render(report) for words in ("an approximation", "model finds 0", "chains", "+/-", "a copy")
    )


def test_eval_fails_beyond_a_threshold_and_warns_beyond_the_models_limit(cli, source, text, monkeypatch):
    command = "eval", source, "--text", text, "--top-k", 16, "--questions", 0
    status, out, err = cli.run(*command, "--context", 50_000, "--json")
    assert (status, "--context is over the 512 tokens" in err) == (0, True)
    monkeypatch.setattr("indexcache.calibrate.text_loss.added_loss", lambda *_: {"mean": 0.04, "margin": 0.01})
    assert [cli.run(*command, "--max-added-loss", limit)[0] for limit in (0.03, 0.05)] == [1, 0]

    marks = {None: [True] * 4, "FFFF": [True] * 3 + [False]}
    monkeypatch.setattr("indexcache.calibrate.comparison.ask", lambda *_: marks)
    command += "--questions", 4, "--kinds", "prose", "--copy-tokens", 0, "--min-answers"
    assert cli.json(*command, "75%")["retrieval"]["lengths"][0]["tokens"] == 512
    status, out, _ = cli.run(*command, 0.8)
    assert (status, "FAILED: 3 answers are under 80% of the unpatched model's 4" in out) == (1, True)
    marks[None] = [False] * 4
    assert cli.run(*command, 0.8)[0] == 1
    assert "FAILED: no question was asked" in cli.run(*command, 0.8, "--context", 16)[1]
    assert "--lengths has 16, where every key is selected" in cli.run(*command, 0.8, "--lengths", 16)[2]


def test_generate_streams_what_transformers_generates(cli, source, monkeypatch, capsys):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(source), AutoTokenizer.from_pretrained(source)
    patch(model, "FSSS", top_k=8)
    expected = tokenizer.decode(model.generate(**tokenizer(TEXT, return_tensors="pt"), max_new_tokens=30)[0])
    command = ["generate", str(source), "--top-k=8", "--pattern=FSSS", "--max-new-tokens=30", f"--prompt={TEXT}"]
    assert TEXT + cli.json(*command, "--dtype=float32")["text"] == expected

    flushed = []
    with monkeypatch.context() as patched:
        patched.setattr(sys.stdout, "flush", lambda: flushed.append(len(sys.stdout.getvalue())))
        assert main([*command, "--dtype=float32"]) == 0
    out, err = capsys.readouterr()
    assert (out, "an approximation" in err) == (printable(expected) + "\n", True)
    assert len(set(flushed)) > 10


def test_generate(cli, converted, text):
    command = "generate", converted, "--prompt-file", text, "--max-new-tokens", 12
    report = cli.json(*command, "--temperature", 1, "--seed", 3)
    assert (report["prompt_tokens"], report["new_tokens"]) == (len(TEXT), 12)
    assert report["text"] == cli.json(*command, "--temperature", 1, "--seed", 3)["text"] != cli.json(*command)["text"]
    assert cli.json(*command, "--prompt", "Once upon a time")["prompt"] == f"{TEXT}\nOnce upon a time"
    assert cli.text("generate", converted, "--prompt", "a\x1b[2J", "--max-new-tokens", 1).startswith("a\\x1b[2J")


def test_demo_converts_once_and_runs_the_native_kernels(cli, source, tmp_path, monkeypatch, native_calls):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    command = "demo", "--source", source, "--tokens", 400, "--dtype", "float32"
    report = cli.json(*command)
    assert native_calls.count("select") == 4 + 1  # the race
    dense, shared, auto = report["dense"]["runs"]
    assert (report["dense"]["tokens"], dense["pattern"], shared["pattern"]) == (496, None, "FSFS")
    assert (auto["name"], auto["pattern"].count("F")) == ("auto", 2)
    assert 0 < abs(shared["perplexity"] - dense["perplexity"]) < 0.1 * dense["perplexity"]
    assert [run["pattern"] for run in report["runs"]] == [None, "FFFF", "FFFF", "FSSS"]
    assert report["runs"][2]["loss"] == pytest.approx(report["runs"][1]["loss"], abs=0.01)
    assert "codes found" in demo.render(report)
    monkeypatch.delattr("indexcache.convert._write")
    native_calls.clear()
    assert cli.json(*command)["model"] == report["model"]
    assert native_calls.count("pooled_scores") == (2 + 2) * (1 + 16)  # prompts and next tokens, but no second profile


def test_bench(cli, tmp_path):
    report = cli.json("bench", "--quick", "--dtype", "float32", "--plot", tmp_path / "context.svg")
    assert "keys in the context" in (tmp_path / "context.svg").read_text()
    errors = next(result["errors"] for result in report["results"] if result["work"] == "select")
    assert errors["indexcache"] == 0 < errors["indexcache, FP8 pages"] < 0.2
    works = {result["work"] for result in report["results"]}
    assert {"select", "topk", "sparse_attention", "GLM-5 layer decode", "V4-Flash attention prefill"} <= works
    assert "stock transformers" in bench.render(report)


def test_bench_of_grouped_models(cli, tmp_path):
    parts = [word for part in ("smollm2", "qwen3", "qwen-next") for word in ("--only", part)]
    results = cli.json("bench", "--quick", "--dtype", "float32", *parts, "--plot", tmp_path / "speed.svg")["results"]
    assert "seconds to the first token" in (tmp_path / "speed.svg").read_text()
    assert [len(result["seconds"]) for result in results] == [2, 4] * 3 + [1, 2, 1] * 2
    assert results[7]["figures"]["relative difference from stock"] < 0.1


@pytest.mark.parametrize(
    ("part", "count", "figure"),
    [
        ("certified", 2, "share of rows certified"),
        ("few-heads", 2, None),
        ("decode", 4, "ops dispatched in attention"),
        ("streaming", 2, "GiB read"),
        ("backward", 3, "forward passes"),
        ("training", 3, "relative difference of a gradient from stock's"),
    ],
)
@pytest.mark.slow
def test_bench_parts_on_request(cli, part, count, figure):
    results = cli.json("bench", "--quick", "--dtype", "float32", "--only", part)["results"]
    assert len(results) == count
    assert (results[0]["figures"][figure] if figure else results[0]["mm_rate"]) > 0
    assert all(error < 1e-4 for result in results for error in result["errors"].values())


def test_errors_take_one_line(cli, converted, source, text, tmp_path):
    (tmp_path / "empty.txt").write_text("\n")
    run = "eval", converted, "--text", text
    for arguments, cause in [
        ((), "COMMAND"),
        (("pattern", tmp_path), "config.json"),
        (("pattern", source), "--pattern auto"),
        (("pattern", converted, "--top-k", 4), "for a dense model"),
        (("llama", "--pattern", "auto"), "needs a GGUF"),
        ((*run, "--lengths", 100_000_000), "at most 1,048,576"),
        ((*run, "--min-answers", "95%", "--questions", 0), "above 0"),
        (("chat", converted), "chat template"),
        (("chat", converted, "--file", tmp_path / "empty.txt"), "no text"),
        (("pattern", converted, "--freq", 0), "at least 1"),
        ((*run, "--pattern", "FSX"), "position 2"),
        ((*run, "--pattern", "FS"), "position 2 is missing"),
        ((*run, "--pattern", "FSSS", "--freq", 2), "not allowed"),
        ((*run, "--backend", "abacus"), "abacus"),
        ((*run, "--device", "abacus"), "abacus"),
        (("eval", converted, "--text", tmp_path / "empty.txt"), "no text"),
        (("eval", converted, "--text", tmp_path / "absent.txt"), "absent.txt"),
        (("eval", converted, "--text", converted / "model.safetensors"), "UTF-8"),
        (("eval", source, "--text", text), "needs --top-k"),
        (("distill", source, tmp_path / "out", "--top-k", 8), "no indexer weights to train"),
        (("generate", tmp_path / "absent"), "does not exist"),
        (("generate", converted, "--chat"), "chat template"),
        (("generate", converted, "--temperature", "nan"), "temperature"),
        (("convert", converted, tmp_path / "out"), "cannot be converted"),
    ]:
        assert cause in cli.error(*arguments)


def test_pickled_weights_are_never_loaded(cli, source, tmp_path):
    (tmp_path / "config.json").write_bytes((source / "config.json").read_bytes())
    torch.save(AutoModelForCausalLM.from_pretrained(source).state_dict(), tmp_path / "pytorch_model.bin")
    assert "safetensors" in cli.error("convert", tmp_path, tmp_path / "out")
