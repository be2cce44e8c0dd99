"""Outputs: where they can go, and what is said when they cannot."""

import contextlib
import errno
import os
import resource
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from indexcache import SearchResult, Trace, files

V1 = Path(__file__).with_name("release") / "v1"
SAVED = [(SearchResult, "search.json"), (Trace, "trace.safetensors")]


@contextlib.contextmanager
def no_file_over(size):
    """Writes fail in the kernel, as they do on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(("kind", "name"), SAVED)
def test_a_tilde_is_the_home_folder(kind, name, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    for path in ("~/saved", "~no such user", "n" * 255):
        kind.load(V1 / name).save(path)
        assert repr(kind.load(path)) == repr(kind.load(V1 / name))
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["home", "n" * 255, "saved", "~no such user"]


@pytest.mark.parametrize(("kind", "name"), SAVED)
def test_a_pipe_is_neither_replaced_nor_waited_for(kind, name, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("pipe")
    for path in ("pipe", "link"):
        with pytest.raises(FileExistsError, match="a device or a pipe"):
            kind.load(V1 / name).save(tmp_path / path)
    assert (tmp_path / "link").is_fifo()


@pytest.mark.parametrize(("kind", "name"), SAVED)
def test_a_failed_write_names_the_file_and_keeps_the_old_one(kind, name, tmp_path):
    saved, path = kind.load(V1 / name), tmp_path / name
    saved.save(path)
    before = path.read_bytes()
    with pytest.raises(OSError, match="File too large") as raised, no_file_over(100):
        saved.save(path)
    assert (raised.value.filename, path.read_bytes(), list(tmp_path.iterdir())) == (str(path), before, [path])


def test_a_failed_write_in_a_folder_names_it_but_a_failed_read_does_not(tmp_path):
    out = tmp_path / "out"
    with pytest.raises(OSError, match="File too large") as raised, no_file_over(100), files.new_folder(out) as folder:
        save_file({"x": torch.zeros(100)}, folder / "model.safetensors")
    assert raised.value.filename == str(out)
    with pytest.raises(FileNotFoundError, match="absent"), files.new_folder(out):
        (tmp_path / "absent").read_text()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("check", [files.require_writable_file, files.require_new_folder])
def test_a_check_really_writes_and_leaves_nothing(check, tmp_path):
    path = tmp_path / "new/out"
    assert check(str(path)) == path
    with pytest.raises(OSError, match="File too large") as raised, no_file_over(0):
        check(path)
    assert (raised.value.filename, list(tmp_path.iterdir())) == (str(path), [])
    (tmp_path / "new").touch()
    with pytest.raises(NotADirectoryError, match="new/out"):
        check(path)


def test_a_read_only_file_is_kept(tmp_path, monkeypatch):
    (tmp_path / "mine").touch()
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anything
    with pytest.raises(PermissionError, match="mine is read-only"):
        files.require_writable_file(tmp_path / "mine")


def test_an_empty_mount_point_is_filled(tmp_path, monkeypatch):
    out, rename = tmp_path / "volume", Path.rename
    for leftover in ("lost+found", ".volume.0123abcd.partial"):
        (out / leftover).mkdir(parents=True)

    def rename_within_the_volume(source, target):
        if out not in source.parents or out not in target.parents:
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", rename_within_the_volume)
    with files.new_folder(out) as folder:
        (folder / "config.json").write_text("{}")
    assert (out / "config.json").read_text() == "{}"
    assert len(list(out.iterdir())) == 3


def test_a_file_that_appears_meanwhile_is_kept(tmp_path):
    def write_both():
        with files.new_folder(tmp_path) as folder:
            (folder / "a").write_text("ours")
            (tmp_path / "a").write_text("theirs")

    with pytest.raises(FileExistsError):
        write_both()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["theirs"]


def test_a_trace_without_safetensors_says_what_to_install(tmp_path, monkeypatch):
    trace = Trace.load(V1 / "trace.safetensors")
    monkeypatch.setitem(sys.modules, "safetensors", None)
    for call in (trace.save, Trace.load):
        with pytest.raises(RuntimeError, match="pip install safetensors"):
            call(tmp_path / "trace")
