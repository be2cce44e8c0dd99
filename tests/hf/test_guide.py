import torch
from safetensors.torch import load_file

import tiny
from indexcache import load
from manual import code_blocks


def test_the_training_guide_runs_and_trains_the_indexers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"model": tiny.make_model("glm_moe_dsa"), "input_ids": tiny.make_tokens(1)}
    names["dense_model"] = load(tiny.save_llama(tmp_path / "dense", max_position_embeddings=256))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("indexcache.calibrate.auto.DENSE_TOP_K", 16)
    for block in code_blocks("docs/guide/training.md"):
        exec(block, names)

    assert all(x.grad.any() for name, x in names["dense_model"].named_parameters() if "lora_B" in name)
    first, second = (entry for entry in names["trainer"].state.log_history if "loss" in entry)
    assert second["indexer_loss"] < first["indexer_loss"]
    assert second["lm_loss"] < first["lm_loss"]
    assert abs(first["loss"] - first["lm_loss"] - first["indexer_loss"]) < 1e-3
    before, after = tiny.make_model("glm_moe_dsa").state_dict(), load_file("tuned/model.safetensors")
    changed = {name for name in after if ".indexer." in name and not torch.equal(after[name], before[name])}
    parts = "wq_b", "wk", "weights_proj"
    assert changed == {f"model.layers.{layer}.self_attn.indexer.{part}.weight" for layer in (0, 3) for part in parts}
