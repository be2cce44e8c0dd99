import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import tiny
from indexcache import Pattern, SearchResult
from indexcache.calibrate.distill import trainer
from indexcache.calibrate.search import held_out
from indexcache.cli import distill, search

SMALL = "--dtype", "float32", "--tokens", 48, "--held-out", 2


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_from_a_search_to_a_distilled_checkpoint(cli, converted, tmp_path):
    model = shutil.copytree(converted, tmp_path / "<b>&model")
    report = cli.json("search", model, "--keep", "50%", *SMALL)
    pattern = report["pattern"]
    assert [step["pattern"].count("F") for step in report["path"]] == [4, 3, 2]
    assert [point["pattern"] for point in report["held_out"]["uniform"]] == ["FFFF", "FFFS", "FSFS"]
    overlap = report["held_out"]["overlap"]["shares"]
    assert overlap[0][1] == overlap[1][0] < overlap[1][1] == 1
    assert SearchResult.load("search.json").held_out == report["held_out"]
    assert pattern in search.render(report)
    page = (tmp_path / "search.html").read_text()
    assert (page.count("<svg"), "&lt;b&gt;&amp;model" in page, "<b>&" in page) == (2, True, False)

    assert cli.json("pattern", "search.json")["vllm"] == report["vllm"]
    cli.text("pattern", model, "--pattern", "search.json", "--apply", "copy.json")
    assert Pattern.from_config("copy.json") == Pattern(pattern)
    assert "already exists" in cli.error("pattern", model, "--pattern", "search.json", "--apply", model)

    trained = cli.json("distill", model, "out", "--pattern", "search.json", "--steps", 3, *SMALL)
    assert trained["held_out"]["before"] == report["held_out"]["searched"][-1]["loss"] != trained["held_out"]["after"]
    assert "3 steps" in distill.render(trained)
    layers = AutoModelForCausalLM.from_pretrained("out").model.layers
    assert "".join("S" if layer.self_attn.indexer is None else "F" for layer in layers) == pattern
    assert not list(tmp_path.glob("*.safetensors"))


def test_a_dense_model_is_searched_with_hidden_codes(cli, source, tmp_path):
    (tmp_path / "<mine>.txt").write_text("Some text that is held out. " * 30)
    options = "--dtype", "float32", "--tokens", 400, "--samples", 1, "--held-out", 2, "--questions", 2
    report = cli.json("search", source, "--top-k", 16, *options, "--held-out-text", "<mine>.txt")
    assert "answers" in report["identity"]
    assert list(report["held_out"]["retrieval"]["found"]) == ["baseline", "searched", "uniform"]
    assert "the unpatched model's loss by" in search.render(report)
    page = (tmp_path / "search.html").read_text()
    assert all(words in page for words in ("&lt;mine&gt;.txt", "<small>3</small>", "95% interval", "approximation"))
    assert "SGLang" not in page + search.render(report)
    assert '"index_topk":16' in search.render(report)
    shown = cli.json("pattern", "search.json")
    assert (shown["vllm"], shown["sglang"]) == (report["vllm"], None)
    assert "SGLang" not in cli.text("pattern", source, "--pattern", "search.json", "--apply", "new.json")
    assert json.loads(Path("new.json").read_text()).items() >= shown["config"].items()
    assert cli.json("generate", source, "--pattern", "search.json", "--max-new-tokens", 1)["top_k"] == 16

    # A search that began on loss alone goes on so.
    alone = "search", source, "--top-k", 16, *options, "--out", "alone.json"
    first = cli.json(*alone, "--codes", 0, "--keep", "3/4")
    assert cli.json(*alone)["path"][:2] == first["path"]


def test_a_layer_whose_indexer_the_checkpoint_lacks_stays_shared(cli, converted, tmp_path):
    weights = shutil.copytree(converted, tmp_path / "model") / "model.safetensors"
    save_file({name: x for name, x in load_file(weights).items() if "2.self_attn.indexer" not in name}, weights)
    assert cli.json("search", weights.parent, *SMALL)["path"][0]["pattern"] == "FFSF"


def test_weights_beyond_a_memory_limit_are_streamed(cli, converted, monkeypatch):
    expected, streamed, assess = cli.json("search", converted, *SMALL, "--out", "resident.json"), [], held_out.assess
    monkeypatch.setattr(held_out, "assess", lambda x, *rest: (streamed.append(x.is_streamed), assess(x, *rest))[1])
    assert cli.json("search", converted, *SMALL, "--max-memory", "200KiB")["path"] == expected["path"]
    assert streamed == [True]


def test_the_k_that_was_measured_is_the_one_that_is_exported(cli, converted):
    report = cli.json("search", converted, *SMALL, "--top-k", "6")
    assert '"index_topk":6' in report["vllm"]
    assert cli.json("pattern", "search.json")["sglang"] == report["sglang"]
    assert cli.json("pattern", converted, "--pattern", "search.json", "--apply", "new.json")["vllm"] == report["vllm"]
    assert json.loads(Path("new.json").read_text())["index_topk"] == 6
    cli.json("distill", converted, "out", "--pattern", "search.json", "--steps", "1", "--held-out", "1")
    assert json.loads(Path("out/config.json").read_text())["index_topk"] == 6


@pytest.mark.slow
def test_two_ranks_find_what_one_finds_and_distil_together(cli, converted, monkeypatch):
    def on_two_ranks(*arguments):
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
        command = [sys.executable, "-m", "indexcache", *map(str, arguments), "--json"]
        ranks = [
            subprocess.Popen(
                command, stdout=subprocess.PIPE, env=os.environ | group | {"RANK": rank, "OMP_NUM_THREADS": "1"}
            )
            for rank in "01"
        ]
        first, second = (rank.communicate(timeout=200)[0] for rank in ranks)
        assert ([rank.returncode for rank in ranks], second) == ([0, 0], b"")
        return json.loads(first)

    command = "search", converted, "--samples", 3, *SMALL
    one, two = cli.json(*command), on_two_ranks(*command, "--out", "two.json")
    assert two["path"] == [{**step, "loss": pytest.approx(step["loss"], abs=1e-5)} for step in one["path"]]

    # Two ranks with a sample each take the step that one rank takes with both in its batch.
    options = "--freq", 2, "--steps", 1, "--warmup", 1, *SMALL
    together, train = on_two_ranks("distill", converted, "two", *options), trainer.distill
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(trainer, "distill", lambda model, x, *a, **k: train(model, [torch.cat(x)], *a, **k))
    assert cli.json("distill", converted, "one", *options)["kl"] == pytest.approx(together["kl"], rel=1e-4)
    name = "model.layers.1.self_attn.indexer.weights_proj.weight"
    start, one, two = (load_file(f"{folder}/model.safetensors")[name] for folder in (converted, "one", "two"))
    assert (one - two).norm() < 0.05 * (one - start).norm()


def test_errors_take_one_line(cli, converted, tmp_path):
    (tmp_path / "short.txt").write_text("Too short.")
    for arguments, cause in [
        (("--keep", "1/0"), "share"),
        (("--keep", "8"), "share"),
        (("--tokens", 8), "select every key"),
        (("--text", "short.txt"), "too short"),
        (("--text", "absent.txt"), "absent.txt"),
        (("--memory", "lots"), "512MiB"),
        (("--report", "short.txt"), "not replaced"),
        (("--out", converted / "config.json", "--report", "a.html"), "not an indexcache search"),
    ]:
        assert cause in cli.error("search", converted, *arguments)
    assert "already exists" in cli.error("distill", converted, converted)


def test_the_plan_for_heads_that_vary_by_layer_and_a_deep_vision_tower(cli, tmp_path):
    config = tiny.make_config("gemma4", wrapped=True)
    config.vision_config.num_hidden_layers = config.text_config.num_hidden_layers + 2
    config.save_pretrained(tmp_path / "model")
    plan = cli.json("search", tmp_path / "model", "--top-k", 12, "--keep", "1/2", "--dry-run")
    assert (plan["full"], plan["keep"]) == (4, 2)


def test_a_profile_is_a_search_that_the_greedy_method_refines(cli, converted):
    command = "search", converted, "--keep", "1/2", "--samples", 1, *SMALL
    plan, report = cli.json(*command, "--method", "profile", "--dry-run"), cli.json(*command, "--method", "profile")
    assert plan["layer_passes"] == report["layer_passes"] == 12
    assert (
        report["held_out"]["searched"][-1]["pattern"]
        == report["pattern"]
        == cli.json("pattern", "search.json")["pattern"]
    )
    plan, refined = cli.json(*command, "--dry-run"), cli.json(*command)
    assert refined["identity"]["profiled"] == [step["pattern"] for step in report["path"]]
    assert plan["method"] == "greedy"


def test_a_plan_from_a_config_file_says_what_will_not_fit_and_what_a_profile_costs(cli, tmp_path):
    sizes = {"num_hidden_layers": 30, "hidden_size": 1 << 16, "intermediate_size": 1 << 20, "num_attention_heads": 8}
    keys = tiny.make_config("llama", **sizes).to_json_string()
    (tmp_path / "big.json").write_bytes(keys.replace("\n", "\r\n").encode("utf-8-sig"))
    status, out, _ = cli.run("search", "big.json", "--top-k", 16, "--dry-run")
    assert (status, "give a --max-memory" in out, "With --method profile" in out) == (1, True, True)
    streamed = "search", "big.json", "--top-k", 16, "--dry-run", "--max-memory", "1GiB"
    plan, profile = cli.json(*streamed), cli.json(*streamed, "--method", "profile")
    assert plan["layer_passes"] > 10 * profile["layer_passes"]
    (tmp_path / "big.json").write_text("{")
    assert "big.json is not valid JSON" in cli.error("search", "big.json", "--dry-run")


def test_pattern_reads_a_dense_models_layers_as_transformers_does_and_takes_a_hub_name(cli, tmp_path, monkeypatch):
    keys = {"model_type": "gemma3_text", "num_hidden_layers": 6, "sliding_window": 8, "sliding_window_pattern": 2}
    (tmp_path / "gemma.json").write_text(json.dumps(keys))
    files = {("maker/model-1.5", "config.json"): tmp_path / "gemma.json"}
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *name: files[name])
    report = cli.json("pattern", "maker/model-1.5", "--pattern", "FSF", "--top-k", 64, "--apply", "new.json")
    assert (report["python"], report["sglang"]) == ('indexcache.patch(model, "FSF", top_k=64)', None)
    assert '"index_topk":64' in report["vllm"]
    assert cli.json("pattern", "new.json")["python"] == report["python"]
