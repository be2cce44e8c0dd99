"""Loading by name, from a stand-in for the Hub's client that fills a real cache."""

import copy
import fnmatch
import json
import shutil

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants, errors

import tiny
from indexcache import load, patch
from indexcache.checkpoint import pretrained, shards

NAME, OLD, NEW = "maker/model", "a" * 40, "b" * 40


class Hub:
    def __init__(self, cache):
        self.snapshots = cache / "models--maker--model/snapshots"
        self.commits, self.main, self.is_reachable = {}, OLD, True

    def snapshot_download(self, name, *, revision, allow_patterns, ignore_patterns=None, local_files_only=False):
        assert name == NAME
        commit = revision or self.main
        self.main = max(self.commits)  # somebody pushes as soon as we have looked
        folder = self.snapshots / commit
        folder.mkdir(parents=True, exist_ok=True)
        for file in self.commits[commit].iterdir():
            if any(fnmatch.fnmatch(file.name, x) for x in allow_patterns) and not (folder / file.name).exists():
                if local_files_only or not self.is_reachable:
                    raise errors.LocalEntryNotFoundError(f"{file.name} is not cached")
                shutil.copy(file, folder)
        return str(folder)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path / "cache")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.snapshot_download)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)  # so transformers finds only what the stand-in fetched
    return hub


@pytest.mark.parametrize("max_memory", [None, 0])
def test_every_file_comes_from_one_commit(hub, tmp_path, max_memory):
    hub.commits = {OLD: tiny.save_llama(tmp_path / "old"), NEW: tiny.save_llama(tmp_path / "new", vocab_size=300)}
    model = load(NAME, max_memory=max_memory)
    assert len(pretrained.load_tokenizer(NAME, model.config)) == 256
    assert (model.name_or_path, model.config.vocab_size) == (NAME, 256)
    assert [path.name for path in hub.snapshots.iterdir()] == [OLD]
    assert [load(NAME, revision=x, max_memory=max_memory).config.vocab_size for x in (None, OLD)] == [300, 256]
    with pytest.raises(ValueError, match="is a folder"):
        load(tmp_path / "old", revision=OLD)


@torch.no_grad()
def test_a_cache_without_the_licence_loads_offline(hub, miniature, tmp_path):
    folder = hub.commits[OLD] = shutil.copytree(miniature("glm-5.2", "modelopt")[0], tmp_path / "repository")
    hub.is_reachable, ids = False, tiny.make_tokens(1, 5)
    with pytest.raises(errors.LocalEntryNotFoundError):
        load(NAME)
    shutil.copytree(folder, hub.snapshots / OLD, dirs_exist_ok=True)
    (folder / "LICENSE").touch()
    assert torch.equal(load(NAME)(ids).logits, load(folder)(ids).logits)


def test_patch_looks_for_indexers_in_the_commit_that_was_loaded(hub, miniature):
    hub.commits[OLD] = miniature("glm-5.2", "fp8")[0]
    all_full = {"indexer_types": ["full"] * 4}
    model = pretrained.load_model(NAME, None, pretrained.load_config(NAME, revision=OLD, **all_full))
    with pytest.raises(ValueError, match="layer 2 cannot be Full"):
        patch(copy.deepcopy(model))  # which loses the marks that transformers puts on loaded weights


def _edit_index(change):
    def edit(folder):
        index = json.loads((folder / shards.INDEX_FILE).read_text())
        change(index["weight_map"])
        (folder / shards.INDEX_FILE).write_text(json.dumps(index))

    return edit


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: (x / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "W8A16"}}'), "W8A16"),
        (lambda x: (x / "hf_quant_config.json").unlink(), "weight_scale, for which"),
        (lambda x: (x / "config.json").unlink(), "GGUF"),
        (_edit_index(lambda x: x.update({"lm_head.pre_quant_scale": x["lm_head.weight"]})), "pre_quant_scale"),
        (_edit_index(lambda x: x.pop("lm_head.weight")), "lacks 1 of its weights"),
        (_edit_index(lambda x: x.pop("model.layers.2.mlp.experts.3.up_proj.weight")), "7 of the 8"),
    ],
)
def test_what_the_small_files_show_is_refused_before_any_shard(hub, miniature, tmp_path, change, cause):
    hub.commits[OLD] = shutil.copytree(miniature("v3.2", "modelopt-file")[0], tmp_path / "repository")
    change(hub.commits[OLD])
    with pytest.raises((ValueError, FileNotFoundError), match=cause):
        load(NAME)
    assert not list(hub.snapshots.rglob("*.safetensors"))
