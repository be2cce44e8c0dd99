"""A streamed model reads its shards long after they were opened."""

import errno
import io
import multiprocessing
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny
from indexcache import load
from indexcache.checkpoint import bulk, shards

IDS = tiny.make_tokens(1, 12)
SHARD = "model-00003-of-000007.safetensors"


@pytest.fixture
def folder(miniature, tmp_path):
    with torch.no_grad():
        yield shutil.copytree(miniature("glm-5.2", "fp8")[0], tmp_path / "copy")


def _read_in_bulk(model, monkeypatch, is_direct):
    model.lm_head.store.reader.is_direct = is_direct
    monkeypatch.setattr(bulk, "MIN_BYTES", 1)
    monkeypatch.delattr(shards.Entry, "read")


def test_a_failed_read_is_raised_and_tried_again(folder):
    model = load(folder, max_memory=0)
    expected = model(IDS).logits
    (folder / SHARD).rename(folder / "away")
    with pytest.raises(FileNotFoundError, match=SHARD):
        model(IDS)
    (folder / "away").rename(folder / SHARD)
    assert torch.equal(model(IDS).logits, expected)


def _lengthen_header(path):
    save_file({name: x.clone() for name, x in load_file(path).items()}, path, {"note": "long" * 20})


def _overwrite_values(path):
    path.write_bytes(path.read_bytes()[:-999] + bytes(999))


@pytest.mark.parametrize("in_bulk", [False, True])
@pytest.mark.parametrize("change", [_lengthen_header, _overwrite_values, lambda path: os.truncate(path, 1000)])
def test_a_shard_that_has_changed_is_named(folder, monkeypatch, change, in_bulk):
    model = load(folder, max_memory=0)
    if in_bulk:
        _read_in_bulk(model, monkeypatch, is_direct=False)
    change(folder / SHARD)
    with pytest.raises(ValueError, match=f"{SHARD} .*has changed since it was opened"):
        model(IDS)


@pytest.mark.parametrize("is_direct", [False, True])
def test_large_tensors_are_read_into_recycled_pages(folder, monkeypatch, is_direct):
    expected, model = load(folder)(IDS).logits, load(folder, max_memory=0)
    _read_in_bulk(model, monkeypatch, is_direct)
    for _ in range(2):
        assert torch.equal(model(IDS).logits, expected)


@pytest.mark.skipif(not hasattr(os, "O_DIRECT"), reason="there are no direct reads here")
def test_a_direct_read_that_fails_after_the_open_is_done_plainly(folder, monkeypatch):
    import fcntl

    class WithoutDirectReads(io.FileIO):
        def readinto(self, buffer):
            if fcntl.fcntl(self, fcntl.F_GETFL) & os.O_DIRECT:
                raise OSError(errno.EINVAL, "Invalid argument")
            return super().readinto(buffer)

    expected, model = load(folder)(IDS).logits, load(folder, max_memory=0)
    _read_in_bulk(model, monkeypatch, is_direct=True)
    monkeypatch.setattr(io, "FileIO", WithoutDirectReads)
    assert torch.equal(model(IDS).logits, expected)
    assert not model.lm_head.store.reader.is_direct


def test_a_forked_process_reads_for_itself(folder):
    model = load(folder, dtype=torch.float32, max_memory=0)
    expected = model(IDS).logits

    def compare():
        torch.set_num_threads(1)  # as in a DataLoader's workers, since OpenMP's threads do not survive a fork either
        tiny.assert_close(model(IDS).logits, expected)

    child = multiprocessing.get_context("fork").Process(target=compare)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
