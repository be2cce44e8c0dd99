import contextlib
import copy
import itertools
import json

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import tiny
from indexcache import Pattern, SearchResult, patch, search
from indexcache.calibrate.search.evaluator import PatternEvaluator
from indexcache.calibrate.search.greedy import paper_passes
from indexcache.calibrate.sweep.stash import Stash

BATCHES = [tiny.make_tokens(seed=1), tiny.make_tokens(1, 33, seed=2)]


def _deep(layers=8, **overrides):
    return tiny.make_model("glm_moe_dsa", num_hidden_layers=layers, mlp_layer_types=["dense"] * layers, **overrides)


@torch.no_grad()
def _loss(model, pattern, batches=BATCHES):
    handle = patch(model, pattern)
    total = sum(model(ids, labels=ids).loss * ids[:, 1:].numel() for ids in batches)
    handle.remove()
    return float(total) / sum(ids[:, 1:].numel() for ids in batches)


@pytest.mark.parametrize("exact", [False, True])
def test_it_finds_a_planted_pattern(exact):
    """The samples are a model's own greedy output under the pattern, so every other pattern predicts them worse."""
    model, planted = _deep(), "FSSFSSFS"
    with torch.no_grad():
        for letter, layer in zip(planted, model.model.layers, strict=True):
            layer.self_attn.o_proj.weight *= 1 if letter == "F" else 0.01
    handle = patch(model, planted)
    samples = [model.generate(tiny.make_tokens(4, 10), max_new_tokens=40)]
    handle.remove()
    assert search(model, samples, keep=3 / 8, exact=exact).pattern == Pattern(planted)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_exact_search_is_the_papers(family, tmp_path):
    model, letters = tiny.make_model(family), "FFFF"
    expected = [(letters, _loss(model, letters))]
    while letters != "FSSS":
        options = [f"{letters[:i]}S{letters[i + 1 :]}" for i in range(1, 4) if letters[i] == "F"]
        expected.append(min(((option, _loss(model, option)) for option in options), key=lambda pair: pair[1]))
        letters = expected[-1][0]
    result = search(model, iter(BATCHES), exact=True, save=tmp_path / "search.json")
    assert [(str(pattern), pytest.approx(loss, abs=1e-5)) for pattern, loss in result.path] == expected

    keys = model.config.get_text_config().to_dict() | SearchResult.load(tmp_path / "search.json").pattern.to_config()
    assert Pattern.from_config(keys) == result.pattern
    if family == "glm5_next":  # stock reads a letter for every layer
        assert keys["indexer_types"] == ["full", "full", "shared", "shared", "shared"]


@torch.no_grad()
def test_answers_add_a_tenth_of_their_mean_loss():
    model, ids = tiny.make_model("glm_moe_dsa"), BATCHES[0]
    answers = torch.zeros_like(ids, dtype=torch.bool)
    answers[1, 35:38] = True
    expected = model(ids, labels=ids).loss + 0.1 * model(ids, labels=ids.where(answers, -100)).loss
    assert search(model, [ids], keep=1, answers=[answers]).loss == pytest.approx(float(expected), abs=1e-5)


def test_patterns_share_their_passes_and_memory_changes_no_result():
    model, ran = _deep(), []
    for layer in model.model.layers:
        layer.register_forward_hook(lambda *_: ran.append(1))
    results = [search(model, BATCHES, memory=memory) for memory in (0, 110_000, 1 << 30)]
    assert results[0].path == results[1].path == results[2].path
    assert paper_passes(results[0], 8) > results[0].layer_passes
    assert len(ran) == len(BATCHES) * sum(result.layer_passes for result in results)


def test_activations_on_disk_have_no_name_for_a_kill_to_leave_and_reuse_their_room(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    tensors = [{"hidden": torch.randn(3, 5).bfloat16(), "indices": torch.arange(n)} for n in (4, 6, 4)]
    with contextlib.closing(Stash(memory=0)) as stash:
        first, second = stash.put(tensors[0]), stash.put(tensors[1])
        places = dict(first)
        stash.release(first)
        third = stash.put(tensors[2])
        assert (third, list(tmp_path.iterdir())) == (places, [])
        torch.testing.assert_close([stash.get(x, torch.device("cpu")) for x in (second, third)], tensors[1:])


def test_the_model_is_left_as_it_was():
    model = tiny.make_model("glm_moe_dsa").train()
    search(model, BATCHES)
    assert model.model.layers[1].training
    assert not any("forward" in vars(module) for module in model.modules())
    handle = patch(model, "FFSF", "reference", int8=True)
    logits = model(BATCHES[0]).logits
    search(model, BATCHES[1:], keep=0.75)
    assert handle.pattern == Pattern("FFSF")
    assert torch.equal(model(BATCHES[0]).logits, logits)


@pytest.mark.parametrize(("keep", "count"), [(1, 5), (0.5, 3), (0.29, 1), (0.3, 2), (0.01, 1)])
def test_keep_is_rounded_to_the_nearest_count(keep, count):
    assert str(search(_deep(5), BATCHES[1:], keep).pattern).count("F") == count


def test_layers_without_weights_stay_shared_and_stages_start_full():
    model = _deep(index_topk_pattern="FFSFSFFF")
    result = search(model, BATCHES[1:], keep=3 / 8, stages=3)
    assert (result.path[0][0], result.pattern) == (Pattern("FFSFSFFF"), Pattern("FSSFSSFS"))
    assert search(model, BATCHES[1:], stages=[0, 5]).pattern == Pattern("FSSSSFSS")
    with pytest.raises(ValueError, match="layer 4 starts a stage"):
        search(model, BATCHES, stages=2)


def test_it_resumes_after_an_interruption(tmp_path, monkeypatch):
    model, path, loss, calls = _deep(), tmp_path / "search.json", PatternEvaluator.losses, itertools.count()
    whole = search(model, BATCHES)

    def interrupted(*arguments):
        if next(calls) % 5 == 4:
            raise KeyboardInterrupt
        return loss(*arguments)

    monkeypatch.setattr(PatternEvaluator, "losses", interrupted)
    with pytest.raises(KeyboardInterrupt):
        search(model, BATCHES, save=path)
    with pytest.raises(ValueError, match="not finished"):
        _ = SearchResult.load(path).pattern
    for _ in range(10):
        with contextlib.suppress(KeyboardInterrupt):
            search(model, BATCHES, save=path)
    assert SearchResult.load(path).path == whole.path
    assert not any("forward" in vars(module) for module in model.modules())
    assert search(model, BATCHES, keep=0.5, save=path).pattern == whole.path[4][0]


def test_saved_work_is_never_mixed_or_lost(tmp_path):
    model, path = tiny.make_model("glm_moe_dsa"), tmp_path / "search.json"
    search(model, BATCHES, keep=0.75, save=path)
    saved, other = path.read_text(), copy.deepcopy(model)
    other.lm_head.weight.data *= 2
    retuned = tiny.make_model("glm_moe_dsa", rope_parameters={"rope_type": "default", "rope_theta": 50.0})
    changes = {"samples": (model, BATCHES[1:]), "weights": (other, BATCHES), "rope_parameters": (retuned, BATCHES)}
    for cause, arguments in changes.items():
        with pytest.raises(ValueError, match=f"other {cause}"):
            search(*arguments, save=path)
    assert path.read_text() == saved
    for change, cause in (({"version": 2}, "version 2"), ({"path": 3}, "damaged"), ({"format": 0}, "not an index")):
        path.write_text(json.dumps(json.loads(saved) | change))
        with pytest.raises(ValueError, match=cause):
            search(model, BATCHES, save=path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"batches": [tiny.make_tokens(length=tiny.TOP_K)]}, "longer samples"),
        ({"batches": []}, "empty"),
        ({"batches": BATCHES[0]}, "iterable"),
        ({"batches": [BATCHES[0][0]]}, "B,T"),
        ({"batches": [BATCHES[0].float()]}, "integer"),
        ({"batches": [BATCHES[0] + tiny.VOCAB]}, "vocabulary"),
        ({"keep": 0}, "keep"),
        ({"keep": 8}, "keep"),
        ({"stages": 2}, "2 stages"),
        ({"stages": [0, 4]}, "stages"),
        ({"memory": -1}, "memory"),
        ({"answers": [BATCHES[0] > 50]}, "each batch"),
        ({"answers": [ids < 0 for ids in BATCHES]}, "no token"),
    ],
)
def test_bad_arguments(change, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        search(tiny.make_model("glm_moe_dsa"), **{"batches": BATCHES} | change)


def _offloaded(model, folder):
    model.save_pretrained(folder)
    places = {"model.embed_tokens": "disk", "model.layers": "disk", "model.norm": "cpu", "model.rotary_emb": "cpu"}
    return AutoModelForCausalLM.from_pretrained(
        folder, device_map=places | {"lm_head": "disk"}, offload_folder=folder / "offload"
    )


def test_a_saved_search_knows_every_weight_wherever_it_is_placed(tmp_path):
    model, path = tiny.make_model("glm_moe_dsa"), tmp_path / "search.json"
    search(_offloaded(model, tmp_path / "same"), BATCHES[1:], keep=0.75, save=path)
    assert len(search(model, BATCHES[1:], keep=0.5, save=path).path) == 3
    for name in ("model.layers.1.mlp.up_proj.weight", "model.layers.2.mlp.gate.e_score_correction_bias"):
        other = copy.deepcopy(model)
        other.state_dict()[name].view(-1)[1] += 1e-3
        with pytest.raises(ValueError, match="other weights"):
            search(_offloaded(other, tmp_path / name), BATCHES[1:], keep=0.75, save=path)


def test_a_saved_search_knows_an_adapters_scale(tmp_path):
    def adapted(alpha):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=2, lora_alpha=alpha, target_modules=["o_proj"], init_lora_weights=False)
        return peft.get_peft_model(tiny.make_model("glm_moe_dsa"), config)

    tiny.make_model("glm_moe_dsa")  # built once, and before the seed
    for _ in range(2):
        search(adapted(1), BATCHES[1:], keep=1, save=tmp_path / "search.json")
    with pytest.raises(ValueError, match="other adapters;"):
        search(adapted(64), BATCHES[1:], keep=1, save=tmp_path / "search.json")


def test_a_head_that_is_kept_in_fp32():
    model = tiny.make_model("hy_v4", torch.bfloat16)
    model.lm_head.float()
    assert search(model, BATCHES[1:], keep=1).loss == pytest.approx(_loss(model, "FFFF", BATCHES[1:]), abs=1e-4)


def test_disk_offload_and_logits_in_parts(tmp_path, monkeypatch):
    model, rows = _deep(4), []
    offloaded = _offloaded(model, tmp_path)
    expected = search(model, BATCHES)
    monkeypatch.setattr("indexcache.calibrate.calibration_model._MAX_LOGITS", 1)
    offloaded.lm_head.register_forward_hook(lambda module, args, out: rows.append(out.shape[-2]))
    found = search(offloaded, BATCHES)
    assert offloaded.lm_head.weight.is_meta
    assert dict(found.path) == pytest.approx(dict(expected.path))
    assert max(rows) == 16
