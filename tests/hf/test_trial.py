"""A release of transformers that we have not tested is judged by what it does, once."""

import warnings

import pytest
import torch
import transformers
from transformers import cache_utils, core_model_loading
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa
from transformers.models.llama import modeling_llama

import tiny
from indexcache import load, patch
from indexcache.hf import miniature, trial


@pytest.fixture(autouse=True)
def _a_later_release(monkeypatch, tmp_path):
    monkeypatch.setattr("transformers.__version__", "5.99.0")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(trial, "_passed", set())


@pytest.fixture
def trials(monkeypatch):
    """One entry for each trial that runs."""
    entered, aside = [], miniature.aside
    monkeypatch.setattr(miniature, "aside", lambda: entered.append(1) or aside())
    return entered


@pytest.mark.parametrize("family", [*tiny.FAMILIES, *tiny.VARIANTS, "llama"])
def test_one_that_behaves_is_accepted(family, trials):
    model = tiny.make_model(family)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*could not be made tiny")
        patch(model, top_k=12)
    assert len(trials) == 1


def test_the_answer_is_remembered_for_the_release(trials, monkeypatch):
    model, state = tiny.make_model("glm_moe_dsa"), torch.get_rng_state()
    with torch.inference_mode(), torch.device("meta"):
        patch(model)
    assert torch.equal(torch.get_rng_state(), state)
    trial._passed.clear()  # as in another process
    patch(model, "FSSF")
    assert len(trials) == 1
    monkeypatch.setattr("transformers.__version__", "5.99.1")
    patch(model)
    assert len(trials) == 2
    monkeypatch.setattr("transformers.__version__", trial.TESTED[-1] + ".9")
    patch(model)
    assert len(trials) == 2


def test_a_cache_folder_that_cannot_be_written(trials, tmp_path):
    (tmp_path / "cache").write_text("a file")
    for _ in range(2):
        patch(tiny.make_model("llama"), top_k=12)
    assert len(trials) == 1


def _halved_output(forward):
    def changed(*args, **kwargs):
        output, *rest = forward(*args, **kwargs)
        return output / 2, *rest

    return changed


def _later_indices(forward):
    return lambda *args, **kwargs: (forward(*args, **kwargs) - 1).clamp_min(0)


def _negating_code(code):
    return (lambda x: -x).__code__


def _halved_results(function):
    return lambda *args, **kwargs: tuple(x / 2 for x in function(*args, **kwargs))


PLANTED = {
    "attention": ("glm_moe_dsa", modeling_glm_moe_dsa.GlmMoeDsaAttention, "forward", _halved_output, "a prompt"),
    "an indexer": ("glm_moe_dsa", modeling_glm_moe_dsa.GlmMoeDsaIndexer, "forward", _later_indices, "a prompt"),
    "the cache": ("llama", cache_utils.DynamicLayer, "update", _halved_results, "its continuation"),
    "RoPE, which the decode step repeats": (
        "llama",
        modeling_llama.rotate_half,
        "__code__",
        _negating_code,
        "one token",
    ),
}


@pytest.mark.parametrize("part", PLANTED)
def test_a_planted_change_is_refused_with_what_differed(part, monkeypatch):
    family, owner, name, change, step = PLANTED[part]
    model = tiny.make_model(family)
    before = [sorted(vars(module)) for module in model.modules()]
    with monkeypatch.context() as planted:
        planted.setattr(owner, name, change(getattr(owner, name)))
        with pytest.raises(ValueError, match=rf"transformers 5\.99\.0 .* layer 0's output for {step} differed"):
            patch(model, top_k=12)
    assert [sorted(vars(module)) for module in model.modules()] == before
    patch(model, top_k=12)


def test_a_missing_helper_is_named(monkeypatch):
    model = tiny.make_model("glm_moe_dsa")
    monkeypatch.delattr(transformers.masking_utils, "create_compression_mask")
    with pytest.raises(ValueError, match=r"not supported.*create_compression_mask"):
        patch(model)


@torch.no_grad()
@pytest.mark.parametrize("family", ["glm_moe_dsa", "qwen4", "llama"])
def test_load(family, trials, monkeypatch, tmp_path):
    model, ids, convert = (
        tiny.make_model(family),
        tiny.make_tokens(),
        core_model_loading.convert_and_load_state_dict_in_model,
    )
    model.save_pretrained(tmp_path / "model")

    def misreading(model, *args, **kwargs):
        report = convert(model, *args, **kwargs)
        next(weight for name, weight in model.named_parameters() if "layers.0" in name and "norm" in name).neg_()
        return report

    with monkeypatch.context() as planted:
        planted.setattr(core_model_loading, "convert_and_load_state_dict_in_model", misreading)
        with pytest.raises(ValueError, match=r"trial of load.* logits differed"):
            load(tmp_path / "model", max_memory=0)
    for _ in range(2):
        tiny.assert_close(load(tmp_path / "model", max_memory=0)(ids).logits, model(ids).logits)
    assert len(trials) == 2
