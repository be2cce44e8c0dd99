"""The text that commands read, and the places that they write to."""

import errno
import gzip
import json
import os
import sys
from pathlib import Path

import pytest

SMALL = "--dtype", "float32", "--tokens", 24, "--held-out", 1
TEXT = "Sparse attention reads a few keys. The indexer says which. " * 3


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture
def jobs(converted, source, monkeypatch):
    """Each long job's command, up to the name of an output. Starting the work fails the test."""
    for work in ("cli.model_options.describe", "checkpoint.pretrained.load_config", "bench.harness.Setting"):
        monkeypatch.setattr(f"indexcache.{work}", lambda *_: pytest.fail("the job started"))
    return [
        ("search", converted, "--out"),
        ("search", converted, "--report"),
        ("distill", converted),
        ("distill", converted, "out", "--checkpoint"),
        ("convert", source),
        ("bench", "--plot"),
    ]


def test_a_pipe_is_refused_at_the_start(cli, jobs):
    os.mkfifo("pipe.svg")
    for job in jobs:
        assert "pipe.svg" in cli.error(*job, "pipe.svg")
    assert [path.is_fifo() for path in Path().iterdir()] == [True]


def test_a_read_only_place_is_refused_at_the_start(cli, jobs, converted, monkeypatch):
    locked, write = Path("locked").resolve(), Path.write_bytes
    (locked / "volume").mkdir(parents=True)

    def write_elsewhere(path, data):
        if path.parent == locked:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))
        return write(path, data)

    monkeypatch.setattr(Path, "write_bytes", write_elsewhere)
    for job in jobs:
        assert "locked/a.svg: Read-only file system" in cli.error(*job, "locked/a.svg")
    assert "give --checkpoint" in cli.error("distill", converted, "locked/volume")


def test_a_missing_library_is_named_at_the_start(cli, jobs, converted, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in cli.error("search", converted)
    assert "pip install matplotlib" in cli.error("bench", "--plot", "a.svg")


def test_out_may_be_the_shells_own_folder(cli, source):
    cli.text("convert", source, ".")
    assert Path("config.json").is_file()


def test_every_command_takes_a_tilde_and_a_text_column(cli, converted, tmp_path):
    (tmp_path / "a.txt").write_text(TEXT.strip())
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(json.dumps([{"text": "no", "body": TEXT}]).encode()))
    (tmp_path / "model").symlink_to(converted)
    records = "--text=~/a.json.gz", "--text-column=body"

    cli.text("search", "~/model", *records, *SMALL, "--samples=1", "--out=~/s", "--report=~/r.html")
    cli.text("pattern", "~/model", "--pattern=~/s", "--apply=~/c.json")
    options = "--held-out-text=~/a.json.gz", "--steps=1", "--checkpoint=~/k"
    cli.text("distill", "~/model", "~/out", *records, *SMALL, *options)
    assert cli.json("generate", "~/model", "--prompt-file=~/a.txt", "--max-new-tokens=1")["prompt"] == TEXT.strip()
    command = "eval", "~/model", "--questions=0"
    assert cli.json(*command, *records)["loss"] == cli.json(*command, "--text=~/a.txt")["loss"]
    assert all((tmp_path / name).is_file() for name in ("s", "r.html", "c.json", "k", "out/config.json"))
    assert list(Path().iterdir()) == []
    assert "needs --text" in cli.error("search", converted, "--text-column=body")


def test_a_prompt_with_a_stray_byte(cli, converted):
    assert cli.json("generate", converted, "--prompt=a\udcff", "--max-new-tokens=1")["prompt"] == "a\ufffd"
