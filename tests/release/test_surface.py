"""A program written against a release keeps working. Each printed its file in surfaces/, which is never edited."""

import json
from pathlib import Path

import pytest
import torch

import tiny
from release import surface

HERE = Path(__file__).parent
RELEASES = {path.stem: json.loads(path.read_text()) for path in sorted(HERE.glob("surfaces/*.json"))}
_BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def _each(kind):
    return [(release, name) for release, released in RELEASES.items() for name in released[kind]]


@pytest.mark.parametrize(("release", "name"), _each("signatures"))
def test_every_released_call_binds_as_it_did(release, name):
    released, current = RELEASES[release]["signatures"][name], surface.signatures()[name]
    positional = [parameter for parameter in released if parameter[1] in _BY_POSITION]
    assert current[: len(positional)] == positional
    assert [parameter for parameter in released if parameter not in current] == []
    added = [parameter for parameter in current if parameter not in released]
    assert [name for name, _, default in added if default is None] == []


@pytest.mark.parametrize(("release", "name"), _each("schemas"))
def test_exported_graphs_still_find_their_ops(release, name):
    released, current = (torch._C.parse_schema(x[name]) for x in (RELEASES[release]["schemas"], surface.schemas()))
    assert current.is_backward_compatible_with(released)


@pytest.mark.parametrize(("release", "command"), _each("flags"))
def test_every_released_flag_parses_as_it_did(release, command):
    current = surface.flags()[command]
    for flag, released in RELEASES[release]["flags"][command].items():
        now = current.pop(flag)
        assert (now["nargs"], now["default"]) == (released["nargs"], released["default"]), flag
        assert now["required"] <= released["required"], flag
        assert set(now["choices"]) >= set(released["choices"]), flag
    assert [flag for flag, added in current.items() if added["required"]] == []


def test_every_released_json_key_is_printed(tmp_path):
    current = surface.json_keys(tiny.save_llama(tmp_path / "llama"), HERE / "v1/conversion", tmp_path)
    for release, command in _each("json"):
        assert set(RELEASES[release]["json"][command]) <= set(current[command]), (release, command)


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
