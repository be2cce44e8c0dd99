"""A saved model is the one in memory, or the save is refused."""

import copy
import json
import shutil

import peft
import pytest
import torch
import transformers
from torch import nn

import published
import tiny
from indexcache import load, patch
from indexcache.checkpoint.stand_ins import make_trainable

IDS = tiny.make_tokens(1, 12)


@pytest.fixture
def folder(miniature, tmp_path):
    return shutil.copytree(miniature("glm-5.2", "fp8")[0], tmp_path / "source")


def _swap(model, folder):
    first, second = model.model.layers[1:3]
    first.mlp, second.mlp = second.mlp, first.mlp


def _graft(model, folder):
    other = load(shutil.copytree(folder, folder.parent / "other"))
    model.model.layers[0].mlp = other.model.layers[0].mlp


def _replace_source(model, folder):
    for file in folder.glob("*.safetensors"):
        file.write_bytes(file.read_bytes()[:-8] + bytes(8))


@pytest.mark.parametrize(("change", "max_memory"), [(_swap, 0), (_graft, 0), (_replace_source, None)])
def test_stored_weights_that_are_not_the_sources_are_refused(folder, tmp_path, change, max_memory):
    model = load(folder, max_memory=max_memory)
    change(model, folder)
    with pytest.raises(ValueError, match=r"its model.layers.\d.* is not the one in"):
        model.save_pretrained(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_one_half_of_a_tie_is_not_saved_for_both(tmp_path):
    model = load(tiny.save_llama(tmp_path / "source", tie_word_embeddings=True), max_memory=0)
    model.tie_weights()
    model.save_pretrained(tmp_path / "tied")
    model.set_input_embeddings(nn.Embedding(256, 32))
    with pytest.raises(ValueError, match="only one of them has"):
        model.save_pretrained(tmp_path / "out")


def test_settings_and_code_go_with_the_weights(folder, tmp_path):
    (folder / "modeling_own.py").write_text("raise SystemExit('it was run')")
    keys = json.loads((folder / "config.json").read_text()) | {"auto_map": {"AutoModel": "modeling_own.Model"}}
    (folder / "config.json").write_text(json.dumps(keys))
    model = load(folder)
    model.generation_config.do_sample, model.generation_config.max_new_tokens = False, 7
    copy.deepcopy(model).save_pretrained(tmp_path / "out")
    saved = load(tmp_path / "out").generation_config
    assert (saved.do_sample, saved.top_p, saved.max_new_tokens) == (False, 0.95, 7)
    assert (tmp_path / "out/modeling_own.py").read_text() == (folder / "modeling_own.py").read_text()

    for _ in range(2):
        with pytest.raises(ValueError, match="save the whole model"):
            model.model.save_pretrained(tmp_path / "inner")
        patch(model)


@torch.no_grad()
def test_a_trainer_saves_beside_its_other_files(folder, tmp_path):
    model, out = load(folder, dtype=torch.float32), tmp_path / "out"
    patch(model)
    (out / "checkpoint-1").mkdir(parents=True)
    (out / "tokenizer.json").write_text("the user's")
    model.model.norm.weight *= 2
    trainer = transformers.Trainer(model, transformers.TrainingArguments(out, use_cpu=True, report_to=[]))
    trainer.save_model()
    assert (out / "tokenizer.json").read_text() == "the user's"
    tiny.assert_close(load(out, dtype=torch.float32)(IDS).logits, model(IDS).logits)
    with pytest.raises(FileExistsError):
        trainer.save_model()

    state = model.state_dict() | {"model.norm.weight": torch.ones(64)}
    model.save_pretrained(tmp_path / "given", state_dict=state)
    assert published.read(tmp_path / "given")["model.norm.weight"].eq(1).all()
    model.save_pretrained(tmp_path / "other rank", is_main_process=False)
    assert not (tmp_path / "other rank").exists()


@pytest.mark.parametrize("scheme", ["modelopt-file", "modelopt-mixed"])
@torch.no_grad()
def test_modelopts_files_list_a_layer_that_was_trained(miniature, tmp_path, scheme):
    model = load(miniature("v3.2" if scheme == "modelopt-file" else "glm-5.2", scheme)[0], dtype=torch.float32)
    make_trainable(model.model.layers[0].mlp)
    model.model.layers[0].mlp.up_proj.weight += 0.01
    model.save_pretrained(tmp_path)
    lists = [json.loads((tmp_path / "hf_quant_config.json").read_text())["quantization"]["exclude_modules"]]
    if scheme != "modelopt-file":
        lists.append(json.loads((tmp_path / "config.json").read_text())["quantization_config"]["ignore"])
    assert all("model.layers.0.mlp.up_proj" in names for names in lists)
    tiny.assert_close(load(tmp_path, dtype=torch.float32)(IDS).logits, model(IDS).logits)


def test_what_would_edit_a_frozen_weight_says_so(folder, tmp_path):
    with pytest.raises(ValueError, match="streamed, so it cannot be resized"):
        load(folder, max_memory=0).resize_token_embeddings(300)
    model, lora = load(folder), peft.LoraConfig(r=2, target_modules=["o_proj"])
    assert copy.deepcopy(model).resize_token_embeddings(300, mean_resizing=False).num_embeddings == 300
    with pytest.raises(ValueError, match="frozen, so it cannot be replaced"):
        model.model.layers[0].self_attn.o_proj.weight = nn.Parameter(torch.zeros(64, 64))
    with pytest.raises(ValueError, match="an adapter cannot be merged"):
        peft.get_peft_model(copy.deepcopy(model), lora).merge_and_unload()
    model.add_adapter(lora)
    model.save_pretrained(tmp_path / "adapter")
    assert all("lora_" in name for name in published.read(tmp_path / "adapter"))
