"""Searching, distilling and saving models that are quantised and streamed."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

import published
import tiny
from indexcache import distill, load, patch, search
from indexcache.calibrate.calibration_model import CalibrationModel
from indexcache.calibrate.sweep.run import sweep
from indexcache.checkpoint import shards
from indexcache.checkpoint.stand_ins import stored_modules
from indexcache.cli import main

BATCHES = [tiny.make_tokens(seed=1), tiny.make_tokens(1, 33, seed=2)]


@pytest.fixture
def reads(monkeypatch):
    """The entries that are read from a checkpoint's shards."""
    entries, read = [], shards.Entry.read

    def noted(entry):
        if entry.path.suffix == ".safetensors":
            entries.append(entry)
        return read(entry)

    monkeypatch.setattr(shards.Entry, "read", noted)
    return entries


def _json(capsys, *arguments):
    status, output = main([*map(str, arguments), "--json"]), capsys.readouterr()
    assert status == 0, output.err
    return json.loads(output.out)


@pytest.mark.parametrize(("model", "scheme"), [("v3.2", "fp8"), ("v4", "fp8+fp4")])
def test_a_streamed_search_is_the_resident_one(miniature, model, scheme, tmp_path):
    folder, twin = miniature(model, scheme)
    resident, streamed = (load(folder, dtype=torch.float32, max_memory=limit) for limit in (None, 0))
    expected = search(resident, BATCHES, exact=True)
    assert search(streamed, BATCHES, exact=True).path == expected.path
    assert search(streamed, BATCHES, exact=True, memory=0).path == expected.path
    by_twin = search(load(twin, dtype=torch.float32), BATCHES, exact=True)
    assert dict(by_twin.path) == pytest.approx(dict(expected.path), abs=1e-4)

    search(streamed, BATCHES, keep=0.7, exact=True, save=tmp_path / "search.json")
    assert search(resident, BATCHES, exact=True, save=tmp_path / "search.json").path == expected.path


@pytest.mark.parametrize(("max_memory", "memory"), [(0, 1 << 30), (200_000, 0)], ids=["together", "held"])
def test_a_sweep_reads_each_weight_once(miniature, reads, max_memory, memory):
    model = load(miniature("v3.2", "fp8")[0], max_memory=max_memory)
    assert model.model.layers[3].mlp.experts.is_streamed
    reads.clear()
    search(model, BATCHES, keep=0.75, memory=memory)
    names = [entry.name for entry in reads if entry.name.startswith("model.layers.3.mlp.experts")]
    assert {names.count(name) for name in names} == {2}  # for the fingerprint, and for the one sweep


@pytest.mark.slow
def test_a_default_search_of_78_layers_reads_at_most_60_checkpoints(tmp_path, reads, capsys):
    sizes = {"num_hidden_layers": 78, "indexer_types": ["full"] * 78, "n_routed_experts": 2, "index_topk": 4}
    folder, _ = published.write(tmp_path, "glm-5.2", "fp8", block=128, num_experts_per_tok=1, **sizes)
    options = [folder, "--max-memory", "0", "--samples", "1", "--held-out", "1", "--out", tmp_path / "search.json"]
    plan = _json(capsys, "search", *options, "--dry-run")
    report = _json(capsys, "search", *options)
    read = sum(entry.nbytes for entry in reads)
    assert report["pattern"].count("F") == plan["keep"] == 20
    assert read < 60 * published.size(folder)
    assert report["layer_passes"] < report["paper_passes"] / 5
    assert plan["layer_passes"] == pytest.approx(report["layer_passes"], rel=0.25)
    assert plan["read_bytes"] == pytest.approx(read, rel=0.35)


def test_a_rank_may_have_no_samples(miniature):
    model = CalibrationModel(load(miniature("v3.2", "fp8")[0], max_memory=0))
    assert sweep(model, [], ["FFFF"], print) == {"FFFF": []}


def test_too_little_disk_is_found_before_any_weight_is_read(miniature, tmp_path, capsys, monkeypatch, reads):
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=1000))
    assert main(["search", str(miniature("v3.2", "fp8")[0]), "--memory", "0", "--out", str(tmp_path / "s.json")]) == 1
    assert "TMPDIR" in capsys.readouterr().err
    assert not reads


def test_the_streaming_benchmark(capsys):
    results = _json(capsys, "bench", "--quick", "--only", "streaming")["results"]
    assert [result["moved_bytes"] > 10**6 for result in results] == [True, True]


def test_a_dry_run_needs_only_the_config(miniature, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = miniature("v4", "fp8+fp4")[0]
    shutil.copy(folder / "config.json", tmp_path)
    plan = _json(capsys, "search", tmp_path, "--dry-run", "--max-memory", "0", "--memory", "0")
    assert (plan["full"], plan["keep"], plan["sweeps"], plan["resident_bytes"]) == (3, 1, 2, 0)
    assert 0.5 < plan["weight_bytes"] / published.size(folder) < 1  # which also holds an MTP layer and the scales
    assert min(plan["disk_bytes"], plan["seconds"], plan["expert_layer_bytes"]) > 0
    assert [path.name for path in tmp_path.iterdir()] == ["config.json"]


def test_eval_and_generate_stream(miniature, tmp_path, capsys, reads):
    folder, twin = miniature("glm-5.2", "fp8")
    (text := tmp_path / "text.txt").write_text("A layer is read once for all of the windows. " * 8)
    options = ["--dtype", "float32", "--pattern", "FSSF"]
    loss_only = ["--text", text, "--questions", "0", *options]
    expected = _json(capsys, "eval", twin, *loss_only)
    found = _json(capsys, "eval", folder, "--max-memory", "0", *loss_only)
    assert (found["loss"], found["baseline"]["loss"]) == pytest.approx((expected["loss"], expected["baseline"]["loss"]))
    assert sum(entry.name == "model.layers.3.mlp.experts.0.up_proj.weight" for entry in reads) == 2

    options += ["--max-new-tokens", "5"]
    expected = _json(capsys, "generate", twin, *options)
    assert _json(capsys, "generate", folder, "--max-memory", "0", *options)["text"] == expected["text"]


def _bytes(tensor):
    return tensor.dtype, tensor.flatten().view(torch.uint8).tolist()


@pytest.mark.parametrize(
    ("model", "scheme", "pattern", "max_memory"),
    [
        ("glm-5.2", "fp8", "FSSF", 0),
        ("glm-5.2", "bf16", "FSSF", None),
        ("v3.2", "w4a16", "FSSS", None),
        ("v4", "fp8+fp4", "FSS", 0),
    ],
)
def test_distillation_changes_only_the_indexers(miniature, tmp_path, model, scheme, pattern, max_memory):
    folder, out = miniature(model, scheme)[0], tmp_path / "out"
    student = load(folder, dtype=torch.float32, max_memory=max_memory)
    stored = set(stored_modules(student))
    distill(student, BATCHES, pattern, steps=2).save(out)
    assert all(".indexer." in name for name in stored - set(stored_modules(student)))

    before, after = published.read(folder), published.read(out)
    changed = {name for name in before if name not in after or _bytes(after[name]) != _bytes(before[name])}
    changed |= after.keys() - before.keys()
    assert changed & after.keys()
    assert all(".indexer." in name and "layers.4." not in name for name in changed)
    assert any((out / file.name).samefile(file) for file in folder.glob("*.safetensors"))
    assert (out / "tokenizer.json").exists()

    reloaded = load(out, dtype=torch.float32)
    assert patch(reloaded).pattern == patch(student, pattern).pattern
    with torch.no_grad():
        tiny.assert_close(reloaded(BATCHES[0]).logits, student(BATCHES[0]).logits)


@torch.no_grad()
def test_stock_transformers_loads_a_distilled_fp8_checkpoint(tmp_path):
    sizes = {"qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "index_head_dim": 32}  # stock needs whole blocks
    folder, _ = published.write(tmp_path, "glm-5.2", "fp8", **sizes)
    student = load(folder, dtype=torch.float32)
    distill(student, BATCHES, "FSSF", steps=2).save(tmp_path / "out")
    exempt = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["modules_to_not_convert"]
    assert {"model.layers.3.self_attn.indexer.wq_b", "lm_head"} <= set(exempt)
    patch(student, "FSSF")
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32)
    tiny.assert_close(stock(BATCHES[0]).logits, student(BATCHES[0]).logits)


@pytest.mark.parametrize("family", ["glm_moe_dsa", "glm5_next"])
def test_changes_that_were_made_in_memory_are_saved_too(tmp_path, family):
    tiny.make_model(family).save_pretrained(tmp_path / "source", max_shard_size="100KB")
    model = load(tmp_path / "source")
    for weight in model.parameters():
        weight.data[-1] += 0.01
    model.config.get_text_config().max_position_embeddings = 999
    distill(model, BATCHES, "FFFF", steps=1).save(tmp_path / "out")
    reloaded = load(tmp_path / "out")
    assert reloaded.config.get_text_config().max_position_embeddings == 999
    torch.testing.assert_close(reloaded.state_dict(), model.state_dict(), atol=0, rtol=0)


@torch.no_grad()
def test_save_pretrained_loses_no_stored_weight(miniature, tmp_path):
    folder = miniature("v3.2", "fp8")[0]
    model = load(folder, dtype=torch.float32, max_memory=0)
    model.model.norm.weight *= 2
    model.config.rope_parameters["factor"] = 9.0
    model.save_pretrained(tmp_path / "edited")
    assert load(tmp_path / "edited").config.rope_parameters["factor"] == 9
    model.config.rope_parameters["factor"] = 4
    model.save_pretrained(tmp_path / "plain")
    patch(model, "FSSF")
    model.save_pretrained(tmp_path / "patched")
    assert published.read(tmp_path / "plain").keys() == published.read(folder).keys()
    reloaded = load(tmp_path / "patched", dtype=torch.float32)
    patch(reloaded)
    tiny.assert_close(reloaded(BATCHES[0]).logits, model(BATCHES[0]).logits)
    with pytest.raises(FileExistsError):
        model.save_pretrained(folder)
    with pytest.raises(ValueError, match="quantised or streamed"):
        distill(model, BATCHES, train_model=True)
