import json
import warnings

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tiny
from indexcache import Pattern, patch
from indexcache.calibrate import auto
from indexcache.calibrate.search import profile
from indexcache.checkpoint.pretrained import fastest_dtype
from indexcache.cli import main

pytestmark = pytest.mark.filterwarnings("error:.*uniform pattern")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model in which only layers 0 and 3 attend to any effect."""
    folder = tiny.save_llama(tmp_path_factory.mktemp("llama"), num_hidden_layers=6, max_position_embeddings=256)
    model = AutoModelForCausalLM.from_pretrained(folder)
    for number in (1, 2, 4, 5):
        model.model.layers[number].self_attn.o_proj.weight.data *= 0.01
    for layer in model.model.layers:
        layer.self_attn.q_proj.weight.data *= 10  # so that a few keys matter
    model.save_pretrained(folder / "planted")
    AutoTokenizer.from_pretrained(folder).save_pretrained(folder / "planted")
    return folder / "planted"


@pytest.fixture
def profiles(tmp_path, monkeypatch):
    """Grows by one with each profile that is made."""
    made, cost_table = [], profile.cost_table
    monkeypatch.setattr(auto, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(profile, "cost_table", lambda *arguments: made.append(1) or cost_table(*arguments))
    return made


def test_it_profiles_once_for_a_models_weights(folder, profiles, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(auto, "DENSE_KEEP", 2 / 6)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=fastest_dtype(torch.device("cpu")))  # as the commands do
    assert repr(patch(model, "auto")) == "<Patch with pattern FSSFSS and top_k=2048>"
    assert repr(patch(model, " Auto", top_k=400, local_tokens=300)) == "<Patch with pattern FSSFSS and top_k=400>"
    for command in (["generate", "--max-new-tokens=1"], ["pattern"]):
        assert main([*command, str(folder), "--pattern=auto", "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["pattern"] == "FSSFSS"
    assert len(profiles) == 1

    (remembered,) = tmp_path.glob("*/*.json")
    remembered.write_text("{")
    assert [patch(model, "auto").pattern for _ in range(2)] == [Pattern("FSSFSS")] * 2
    assert len(profiles) == 2
    for number, factor in ((3, 0.01), (4, 100)):
        model.model.layers[number].self_attn.o_proj.weight.data *= factor
    assert patch(model, "auto").pattern == Pattern("FSSSFS")


def test_a_dsa_model_keeps_its_k_and_one_made_in_memory_needs_a_tokenizer(folder, profiles, tmp_path):
    model = tiny.make_model("glm_moe_dsa", torch.bfloat16, vocab_size=256, max_position_embeddings=64)
    with pytest.raises(ValueError, match="pass it to patch as `tokenizer`"):
        patch(model, "auto")
    assert not any("forward" in vars(module) for module in model.modules())
    (tmp_path / "profiles-v1").touch()  # so that nothing can be written there
    with pytest.warns(UserWarning, match="cannot be remembered"):
        handle = patch(model, "auto", tokenizer=AutoTokenizer.from_pretrained(folder))
    assert repr(handle) == "<Patch with pattern FSSS and top_k=8>"


def test_only_a_dense_model_is_warned_of_a_uniform_pattern(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    for pattern in (Pattern.uniform(6, 3), "fsssfs"):
        with pytest.warns(UserWarning, match='uniform pattern.*"auto"'):
            patch(model, pattern, top_k=8)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for pattern in (None, "FFFFFF", "FSFFSS"):
            patch(model, pattern, top_k=8)
        patch(tiny.make_model("glm_moe_dsa"), "FSFS")
    assert caught == []
