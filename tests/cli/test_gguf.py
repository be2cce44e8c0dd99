"""`indexcache pattern` on a GGUF, and what `indexcache llama` does before its program runs. tests/llama runs them."""

import json
import os
import subprocess
import sys

import gguf
import numpy as np
import pytest

from indexcache.engines import llama_cpp
from llama import ggufs


def contents(parts):
    readers = [gguf.GGUFReader(part) for part in parts]
    keys = {name: field.contents() for name, field in readers[0].fields.items() if name != "GGUF.kv_count"}
    return keys, {tensor.name: tensor.data for reader in readers for tensor in reader.tensors}


@pytest.mark.parametrize(
    ("architecture", "keys", "pattern"),
    [
        ("glm-dsa", {}, "FFFFFF"),
        ("glm-dsa", {"context_length": 1 << 20}, "FFFSSS"),
        ("glm-dsa", ggufs.with_types("FSFSSF"), "FSFSSF"),
        ("glm-dsa", {"nextn_predict_layers": 1}, "FFFFF"),
        ("deepseek32", {"nextn_predict_layers": 1}, "FFFFF"),
        ("deepseek4", {}, "FFFFFF"),
        ("qwen4exp", {}, "FFFFFF"),
    ],
)
def test_the_pattern_is_the_one_that_llama_cpp_reads(cli, tmp_path, architecture, keys, pattern):
    assert cli.json("pattern", ggufs.write(tmp_path / "m.GGUF", architecture, 6, keys))["pattern"] == pattern


@pytest.mark.parametrize("stored", [{}, ggufs.with_types("FSSS")])
def test_apply_changes_one_key_and_nothing_else(cli, tmp_path, stored):
    source = ggufs.write(tmp_path / "model.gguf", "glm-dsa", 4, stored)
    before = source.read_bytes()
    cli.text("pattern", source, "--pattern", "FSFS", "--apply", tmp_path / "new.gguf")
    (old_keys, old), (new_keys, new) = contents([source]), contents([tmp_path / "new.gguf"])
    assert new_keys == old_keys | {"glm-dsa.attention.indexer.types": [True, False, True, False]}
    assert list(new) == list(old)
    assert all(np.array_equal(new[name], old[name]) for name in old)
    for taken in (source, tmp_path / "new.gguf", tmp_path):
        assert "already exists" in cli.error("pattern", source, "--freq", 2, "--apply", taken)
    assert source.read_bytes() == before


@pytest.mark.parametrize(("out", "stem"), [("folder", "folder/model"), ("new/shared.gguf", "new/shared")])
def test_a_split_model_is_read_from_any_part_and_its_later_parts_are_linked(cli, tmp_path, out, stem):
    ggufs.write(tmp_path / "model.gguf", "glm-dsa", 4, split_max_tensors=40)
    parts = sorted(tmp_path.iterdir())
    (tmp_path / "folder").mkdir()
    cli.text("pattern", parts[1], "--freq", 2, "--apply", tmp_path / out)
    copies = [tmp_path / f"{stem}-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
    assert [copy.resolve() for copy in copies] == [copies[0], *parts[1:]]
    assert contents(copies)[1].keys() == contents(parts)[1].keys()
    assert cli.json("pattern", copies[0])["pattern"] == "FFSF"
    parts[2].unlink()
    assert parts[2].name in cli.error("pattern", parts[0])


def test_what_a_file_cannot_take_is_refused(cli, tmp_path):
    def error(architecture, *options, **changes):
        return cli.error("pattern", ggufs.write(tmp_path / "m.gguf", architecture, 2, **changes), *options)

    apply = ("--apply", tmp_path / "new.gguf")
    assert "length 3" in error("glm-dsa", "--pattern", "FSS", *apply)
    assert "no indexer weights" in error("glm-dsa", "--pattern", "FF", *apply, without=["blk.1.indexer"])
    assert "shares that layer" in error("glm-dsa", "--pattern", "FF", keys=ggufs.with_types("FS"))
    assert "reads no pattern" in error("deepseek32", "--pattern", "FS", *apply)
    assert "'llama' model" in error("llama")
    assert [path.name for path in tmp_path.iterdir()] == ["m.gguf"]


@pytest.mark.parametrize("size", [0, 3, 30, 2000, -1000])
def test_a_cut_file_is_named(cli, tmp_path, size):
    path = ggufs.write(tmp_path / "m.gguf", "glm-dsa")
    path.write_bytes(path.read_bytes()[:size])
    assert "m.gguf is not a whole GGUF" in cli.error("pattern", path)


def launch(*arguments, **variables):
    command = [sys.executable, "-X", "importtime", "-m", "indexcache", "llama", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def test_the_program_gets_its_own_arguments_and_gives_its_status():
    script = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)])); sys.exit(7)"
    own = ["--json", "--", "--top-k", "a b; $c"]
    done = launch("--freq", 4, "--", sys.executable, "-c", script, *own, GGML_BACKEND_PATH="theirs.so")
    arguments, variables = json.loads(done.stdout)
    assert (done.returncode, arguments) == (7, own)
    assert (variables["INDEXCACHE_LLAMA_FREQ"], variables["GGML_BACKEND_PATH"]) == ("4", "theirs.so")
    assert " torch\n" not in done.stderr


def test_a_wrong_pattern_stops_the_program_from_starting(cli, tmp_path):
    path = ggufs.write(tmp_path / "m.gguf", "deepseek4", 2)
    assert "length 3" in cli.error("llama", "--pattern", "FSS", "--", "false", "-m", path)
    assert "not a program" in cli.error("llama", "--", "no-such-llama-server")


def test_a_program_with_ggml_linked_in_gets_a_warning(tmp_path):
    program = tmp_path / "llama-server"
    program.write_text("#!/bin/sh\n# %s: failed to find ggml_backend_init in %s\n")
    program.chmod(0o755)
    assert "BUILD_SHARED_LIBS=ON" in launch("--", program).stderr
    assert "BUILD_SHARED_LIBS" not in launch("--", "true").stderr


@pytest.mark.skipif(sys.platform != "linux", reason="it preloads only on Linux")
def test_the_printed_variables_load_the_plug_in_from_a_folder_with_a_space(cli, tmp_path, monkeypatch):
    built, folder = llama_cpp.plug_in_path(), tmp_path / "my libraries"
    folder.symlink_to(built.parent)
    monkeypatch.setattr(llama_cpp, "plug_in_path", lambda: folder / built.name)
    done = subprocess.run(["sh", "-c", f"{cli.text('llama')}cat /proc/self/maps"], capture_output=True, text=True)
    assert (built.name in done.stdout, done.stderr) == (True, "")
