import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import tiny
from indexcache import patch
from indexcache.convert import convert

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}


@torch.no_grad()
@pytest.mark.parametrize(
    "options",
    [
        {"tie_word_embeddings": True, "dtype": torch.bfloat16},
        {"attention_bias": True, "num_key_value_heads": 4, "head_dim": 12},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}, "num_key_value_heads": 1},
        {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}, "dtype": torch.float16},
        {"kind": "mistral", "sliding_window": None},
        {"kind": "qwen2"},
    ],
)
def test_stock_transformers_computes_the_sources_logits(options, tmp_path):
    source = tiny.save_llama(tmp_path / "source", **options)
    convert(str(source), tmp_path / "out", top_k=300)
    dense, dsa = (
        AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32) for path in (source, tmp_path / "out")
    )
    ids = tiny.make_tokens(length=300)
    assert type(dsa).__name__ == "GlmMoeDsaForCausalLM"
    assert (dsa(ids).logits - dense(ids).logits).abs().max() < 1e-3
    patch(dsa)
    assert (dsa(ids).logits - dense(ids).logits).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kind": "qwen3"}, "architectures"),
        ({"kind": "mistral", "sliding_window": 16}, "sliding window"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, "dynamic RoPE"),
    ],
)
def test_what_would_be_inexact_is_refused(options, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        convert(str(tiny.save_llama(tmp_path / "source", **options)), tmp_path / "out", top_k=8)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@pytest.mark.parametrize("cause", ["does not convert exactly", "lacks 1 of its weights"])
def test_a_failure_leaves_nothing_behind(cause, tmp_path):
    source = tiny.save_llama(tmp_path / "source")
    weights = {name: x.clone() for name, x in load_file(source / "model.safetensors").items()}
    weights["model.layers.0.self_attn.v_proj.weight"] *= 1e5  # too large beside the latent's constant
    if "lacks" in cause:
        del weights["model.norm.weight"]
    save_file(weights, source / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=cause):
        convert(str(source), tmp_path / "out", top_k=8)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_no_model_is_overwritten(tmp_path):
    source = tiny.save_llama(tmp_path)
    with pytest.raises(FileExistsError):
        convert(str(source), source, top_k=8)
    assert json.loads((source / "config.json").read_text())["model_type"] == "llama"


@pytest.mark.real_model
@torch.no_grad()
def test_smollm2(tmp_path):
    from transformers import AutoTokenizer

    from indexcache.sample import DEMO_MODEL, sample_text

    convert(DEMO_MODEL, tmp_path / "out", top_k=256)
    ids = AutoTokenizer.from_pretrained(DEMO_MODEL)(sample_text()[:20_000], return_tensors="pt").input_ids[:, :2048]
    dense, dsa = (
        AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32) for path in (DEMO_MODEL, tmp_path / "out")
    )
    assert (dsa(ids[:, :256]).logits - dense(ids[:, :256]).logits).abs().max() < 1e-3
    stock = dsa(ids, labels=ids).loss
    patch(dsa)
    assert abs(dsa(ids, labels=ids).loss - stock) < 0.002
    assert stock < dense(ids, labels=ids).loss + 0.05
