"""What b9fcbe0 wrote for a small random dense model still opens. Its folder is never edited."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from indexcache import Pattern, SearchResult, Trace, patch, record, replay, search
from indexcache.backends.triton import tuning
from indexcache.cli import main

FILES = Path(__file__).with_name("b9fcbe0")
EXPECTED = json.loads((FILES / "expected.json").read_text())
TOKENS = torch.tensor(EXPECTED["tokens"])


@pytest.fixture
def model():
    return AutoModelForCausalLM.from_pretrained(FILES / "dense")


@torch.no_grad()
def test_a_saved_config_gives_its_pattern_k_and_kept_tokens(model):
    assert patch(model).pattern == Pattern("FSFS")
    with record(model) as trace:
        model(TOKENS)
    for layer in (0, 2):
        rows = trace.indices(layer)[0][12:]
        assert rows.shape[1] == 12
        assert rows[:, :2].tolist() == [[0, 1]] * len(rows)
        assert rows[:, -4:].tolist() == [list(range(token - 3, token + 1)) for token in range(12, 40)]


@torch.no_grad()
def test_a_trace_gives_the_loss_that_it_gave(model):
    patch(model)
    with replay(model, Trace.load(FILES / "trace.safetensors")):
        assert float(model(TOKENS, labels=TOKENS).loss) == pytest.approx(EXPECTED["loss"], abs=1e-4)


def test_a_search_opens_and_goes_on(model, tmp_path):
    saved = SearchResult.load(FILES / "search.json")
    assert saved.pattern == Pattern(EXPECTED["searched"])
    patch(model)
    result = search(model, [TOKENS], keep=0.25, save=shutil.copy(FILES / "search.json", tmp_path))
    assert (result.path[:3], result.pattern) == (saved.path, Pattern("FSSS"))


def test_a_command_takes_the_search(capsys):
    assert main(["pattern", str(FILES / "search.json"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["pattern"] == EXPECTED["searched"]


def test_a_tuning_file(monkeypatch):
    monkeypatch.setenv("INDEXCACHE_TUNING", str(FILES / "tuning.json"))
    written = json.loads((FILES / "tuning.json").read_text())["architectures"]["sm_80"]["tiles"]
    assert {kind: tile._asdict() for kind, tile in tuning.read()["sm_80"].tiles.items()} == written != {}
