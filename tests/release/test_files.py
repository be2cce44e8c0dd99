"""Files of version 1 open and resume. The release wrote v1/ from a small random model; it is never edited."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import tiny
from indexcache import Pattern, SearchResult, Trace, distill, patch, replay, search

V1 = Path(__file__).with_name("v1")
EXPECTED = json.loads((V1 / "expected.json").read_text())
BATCHES = list(torch.tensor(EXPECTED["batches"]))
DISTILLATION = {"pattern": "FSFS", "steps": 6, "warmup": 0.5}


@pytest.fixture
def model():
    return AutoModelForCausalLM.from_pretrained(V1 / "conversion", dtype=torch.float32)


@torch.no_grad()
def _loss(model):
    return float(model(BATCHES[0], labels=BATCHES[0]).loss)


def test_a_conversion(model):
    patch(model, "FSFS")
    assert _loss(model) == pytest.approx(EXPECTED["loss"], abs=1e-4)


def test_a_trace(model):
    patch(model, "FSFS")
    for indexer in tiny.indexers(model):
        indexer.wk.weight.data.normal_()
    assert _loss(model) != pytest.approx(EXPECTED["loss"], abs=1e-3)
    with replay(model, Trace.load(V1 / "trace.safetensors")):
        assert _loss(model) == pytest.approx(EXPECTED["loss"], abs=1e-4)


def test_a_finished_search():
    result = SearchResult.load(V1 / "finished-search.json")
    assert (result.pattern, len(result.path)) == (Pattern("FSSS"), 4)


def test_an_unfinished_search(model, tmp_path):
    saved = SearchResult.load(V1 / "search.json")
    result = search(model, BATCHES, save=shutil.copy(V1 / "search.json", tmp_path))
    assert [[str(pattern), pytest.approx(loss, abs=1e-4)] for pattern, loss in result.path] == EXPECTED["search_path"]
    assert result.path[:3] == saved.path
    assert result.layer_passes <= saved.layer_passes + 4


def test_a_distillation_checkpoint(model, tmp_path, native_calls):
    checkpoint = shutil.copy(V1 / "distillation.safetensors", tmp_path)
    losses = distill(model, BATCHES, **DISTILLATION, checkpoint=checkpoint).losses
    assert losses == pytest.approx(EXPECTED["distillation_losses"], rel=1e-2)
    assert native_calls.count("select") == 2 * 4  # two Full layers, in the four steps that were left


def test_the_older_fingerprints_still_refuse_another_model(model, tmp_path):
    tiny.indexers(model)[0].wk.weight.data *= 2
    with pytest.raises(ValueError, match="other weights"):
        search(model, BATCHES, save=shutil.copy(V1 / "search.json", tmp_path))
    with pytest.raises(ValueError, match="other trained weights"):
        distill(model, BATCHES, **DISTILLATION, checkpoint=shutil.copy(V1 / "distillation.safetensors", tmp_path))
