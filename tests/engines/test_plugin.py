"""When the plugin steps in, on described platforms. vLLM itself is not needed."""

import importlib.metadata
import sys
from types import SimpleNamespace

import pytest
import transformers

from indexcache import families
from indexcache.engines import vllm as plugin
from indexcache.engines.vllm import settings
from indexcache.hf.patch_options import checked_options

EVERYTHING = {"patched", *plugin.MODELS}


def _platform(kind, major=0):
    capability = SimpleNamespace(major=major)
    return SimpleNamespace(
        is_cpu=lambda: kind == "cpu", is_cuda=lambda: kind == "cuda", get_device_capability=lambda: capability
    )


def _config(architecture, model_type, **keys):
    model = SimpleNamespace(architecture=architecture, hf_config=SimpleNamespace(model_type=model_type, **keys))
    return SimpleNamespace(model_config=model)


@pytest.fixture
def register(monkeypatch):
    def register(platform, release="0.32.0+cpu"):
        models = {}
        registry = SimpleNamespace(register_model=models.__setitem__)
        config = type("VllmConfig", (), {"try_verify_and_update_config": lambda self: None})
        monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=release, ModelRegistry=registry))
        monkeypatch.setitem(sys.modules, "vllm.config", SimpleNamespace(VllmConfig=config))
        monkeypatch.setitem(sys.modules, "vllm.platforms", SimpleNamespace(current_platform=platform))
        monkeypatch.setattr("indexcache.engines.vllm.patches.apply", lambda platform: models.update(patched=True))
        importlib.metadata.entry_points(group="vllm.general_plugins")["indexcache"].load()()
        return set(models)

    return register


@pytest.mark.parametrize(("mode", "served"), [("", [("cpu", 0)]), (" GPU", [("cpu", 0), ("cuda", 8)]), ("off", [])])
def test_where_it_steps_in(mode, served, register, monkeypatch):
    monkeypatch.setenv(plugin.SWITCH, mode)
    for described in [("cpu", 0), ("cuda", 7), ("cuda", 8), ("cuda", 9), ("cuda", 10), ("cuda", 12), ("rocm", 9)]:
        assert register(_platform(*described)) == (EVERYTHING if described in served else set())


@pytest.mark.parametrize("release", ["0.32.0", "0.33.0"])
def test_a_gpu_is_not_queried_without_leave(release, register, caplog):
    platform = _platform("cuda")
    platform.get_device_capability = lambda: pytest.fail("the GPU was queried")
    assert not register(platform, release)
    assert not caplog.text


@pytest.mark.parametrize(
    ("release", "mode", "is_served"),
    [("0.35.0", "", True), ("0.36.1.dev3+cpu", "", True), ("0.34.0", "", False), ("0.34.0", "untested", True)],
)
def test_an_untested_release_is_opt_in(release, mode, is_served, register, monkeypatch):
    monkeypatch.setenv(plugin.SWITCH, mode)
    assert register(_platform("cpu"), release) == (EVERYTHING if is_served else set())


def test_an_untested_release_is_named_only_for_a_model_that_would_be_served(register, caplog):
    register(_platform("cpu"), "0.33.0")
    check = sys.modules["vllm.config"].VllmConfig.try_verify_and_update_config
    for config in (
        _config("LlamaForCausalLM", "llama"),
        _config("Other", "deepseek_v4", index_topk=8),
        SimpleNamespace(),
    ):
        check(config)
    assert not caplog.text
    check(_config("GlmMoeDsaForCausalLM", "glm_moe_dsa"))
    check(_config("LlamaForCausalLM", "llama", index_topk=8))
    assert caplog.text.count("not 0.33.0") == 2


@pytest.mark.parametrize(
    ("model_type", "keys", "is_dense"),
    [("phi3", {}, True), ("deepseek_v4", {}, False), ("another_dsa", {"index_head_dim": 128}, False)],
)
def test_a_k_makes_only_a_model_with_no_indexer_a_dense_one(model_type, keys, is_dense):
    assert settings.is_dense(_config("Other", model_type, index_topk=8, **keys)) == is_dense


def test_overrides_around_a_text_config_reach_it():
    wrapper = transformers.Gemma3Config(text_config={"num_hidden_layers": 12})
    wrapper.update({"index_topk": 64, "index_topk_pattern": "FS"})
    config = SimpleNamespace(model_config=SimpleNamespace(architecture="Other", hf_config=wrapper, hf_overrides={}))
    assert settings.is_dense(config)
    assert settings.dense_options(wrapper).top_k == 64
    assert settings.dense_letters(config) == {5: "F", 11: "S"}


@pytest.mark.parametrize("top_k", [1, 8, 256, 2048])
def test_a_dense_model_keeps_the_tokens_that_patch_keeps(top_k):
    ours, patched = settings.dense_options({"index_topk": top_k}), checked_options(_dense_layout(), top_k=top_k)
    assert ours == patched


def _dense_layout():
    return SimpleNamespace(
        config=SimpleNamespace(model_type="llama"), family=families.by_config({"model_type": "llama"})
    )
