"""A program written against the release keeps working. surface.json was printed by it; entries are never edited."""

import json
from pathlib import Path

import pytest
import torch

import tiny
from release import surface

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "surface.json").read_text())
_BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_every_released_call_binds_as_it_did(name):
    released, current = RELEASED["signatures"][name], surface.signatures()[name]
    positional = [parameter for parameter in released if parameter[1] in _BY_POSITION]
    assert current[: len(positional)] == positional
    assert [parameter for parameter in released if parameter not in current] == []
    added = [parameter for parameter in current if parameter not in released]
    assert [name for name, _, default in added if default is None] == []


@pytest.mark.parametrize("name", RELEASED["schemas"])
def test_exported_graphs_still_find_their_ops(name):
    released, current = (torch._C.parse_schema(x[name]) for x in (RELEASED["schemas"], surface.schemas()))
    assert current.is_backward_compatible_with(released)


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_every_released_flag_parses_as_it_did(command):
    current = surface.flags()[command]
    for flag, released in RELEASED["flags"][command].items():
        now = current.pop(flag)
        assert (now["nargs"], now["default"]) == (released["nargs"], released["default"]), flag
        assert now["required"] <= released["required"], flag
        assert set(now["choices"]) >= set(released["choices"]), flag
    assert [flag for flag, added in current.items() if added["required"]] == []


def test_every_released_json_key_is_printed(tmp_path):
    current = surface.json_keys(tiny.save_llama(tmp_path / "llama"), HERE / "v1/conversion", tmp_path)
    missing = {command: sorted(set(keys) - set(current[command])) for command, keys in RELEASED["json"].items()}
    assert missing == {command: [] for command in RELEASED["json"]}


def test_the_environment_variables_keep_their_names(monkeypatch):
    from indexcache.cli import main
    from indexcache.engines import vllm

    monkeypatch.setenv("INDEXCACHE_DEBUG", "1")
    for variable in ("INDEXCACHE_CPU_ISA", "INDEXCACHE_DISABLE"):
        with monkeypatch.context() as patched:
            patched.setenv(variable, "abacus")
            with pytest.raises(ValueError, match=variable):
                main(["info"])
    monkeypatch.setenv("INDEXCACHE_VLLM", "off")
    assert "switched off" in vllm.refusal(None)
