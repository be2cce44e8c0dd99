import bz2
import gzip
import json
import lzma
import sys

import pyarrow
import pytest
from pyarrow import parquet

from indexcache.calibrate.corpus import read_dataset, read_documents

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]
RECORDS = [
    {"Text": "one\u2028line"},
    "bare",
    {"text": None},
    {"messages": [CHAT[0], {"role": "Assistant ", "content": [{"type": "text", "text": "Yo"}]}]},
    {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]},
]


COMPRESSORS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
}


def as_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def write(path, content):
    if path.suffix == ".parquet":
        parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(content)), path)
    else:
        text = content if isinstance(content, str) else as_lines(content)
        path.write_bytes(COMPRESSORS.get(path.suffix, bytes)(text.encode()))
    return [str(path)]


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n\r\n"), ("utf-16", "\r\n")])
def test_a_folder_as_people_save_it(tmp_path, encoding, end):
    (tmp_path / "sub").mkdir()
    lines = end.join(json.dumps(record, ensure_ascii=False) for record in RECORDS)
    files = {"a.TXT": f"a{end}", "b.jsonl": lines, "sub/c.md": "c", "d.png": "skipped", ".e.txt": "skipped"}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content.encode(encoding))
    assert read_documents([str(tmp_path)]) == ["a", "one\u2028line", "bare", CHAT, CHAT, "c"]


@pytest.mark.parametrize(("line", "cause"), [("{", "not valid JSON"), ('{"a": 1}', '"text"'), ("[3]", '"role"')])
def test_a_bad_line_is_named(tmp_path, line, cause):
    (tmp_path / "a.jsonl").write_text(f'"good"\n\n{line}')
    with pytest.raises(ValueError, match=f"a.jsonl, line 3.*{cause}"):
        read_documents([str(tmp_path / "a.jsonl")])


def test_a_dataset(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    (tmp_path / "corpus").mkdir()
    write(tmp_path / "corpus/train.jsonl", [{"text": text, "body": CHAT} for text in ("a", "", "b")])
    assert read_dataset(str(tmp_path / "corpus")) == ["a", "b"]
    monkeypatch.setenv("HOME", str(tmp_path))
    assert read_dataset("~/corpus", "body") == [CHAT] * 3


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("suffix", [".json", ".JSONL"])
def test_every_layout_of_json_gives_the_same_documents(tmp_path, suffix, compression):
    indented = "".join(json.dumps(record, indent=2) for record in RECORDS)
    for content in (as_lines(RECORDS), json.dumps(RECORDS), json.dumps(RECORDS, indent=2), indented):
        paths = write(tmp_path / f"a{suffix}{compression}", content)
        assert read_documents(paths) == read_documents([str(tmp_path)]) == ["one\u2028line", "bare", CHAT, CHAT]


def test_an_array_of_messages_is_one_chat(tmp_path):
    paths = write(tmp_path / "a.json", json.dumps(CHAT))
    assert (read_documents(paths), read_documents(paths, "content")) == ([CHAT], ["Hi", "Yo"])


SCHEMAS = [
    ({"instruction": "Hi", "input": "", "output": "Yo"}, CHAT),
    ({"instruction": "Hi", "input": "you", "output": "Yo"}, [{"role": "user", "content": "Hi\n\nyou"}, CHAT[1]]),
    ({"system": "Be", "conversations": CHAT}, [{"role": "system", "content": "Be"}, *CHAT]),
    ({"system": None, "conversations": CHAT}, CHAT),
    ({"system": "Be", "question": "Hi", "response": "Yo"}, [{"role": "system", "content": "Be"}, *CHAT]),
    ({"Question": "Hi", "Answer": 0}, [CHAT[0], {"role": "assistant", "content": "0"}]),
    ({"input": "Hi", "output": "Yo"}, CHAT),
    ({"prompt": "The sky", "completion": " is blue"}, "The sky is blue"),
    ({"prompt": CHAT[:1], "completion": CHAT[1:]}, CHAT),
    ({"conversations": [{"from": "human", "text": "Hi"}, {"from": "gpt", "value": "Yo"}]}, CHAT),
    ({"messages": [{"role": "user", "content": ["H", "i"]}, {"role": "assistant", "content": ["Yo"]}]}, CHAT),
    ({"text": "", "messages": CHAT}, CHAT),
    ({"text": "whole", "instruction": "Hi", "output": "Yo"}, "whole"),
    ({"text": ["a", "b"]}, "a\nb"),
]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize(("record", "document"), SCHEMAS)
def test_schemas(tmp_path, name, record, document):
    assert read_documents(write(tmp_path / name, [record])) == [document]


def test_half_an_emoji_becomes_the_replacement_character(tmp_path):
    half = "\U0001f600\ud83d"
    records = [{"text": half}, {"question": half, "context": half, "answer": half}, [{"from": half, "text": half}]]
    text = json.dumps(read_documents(write(tmp_path / "a.jsonl", records)), ensure_ascii=False)
    assert (text.count("\U0001f600\ufffd"), "\ud83d" in text) == (6, False)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_column_by_name(tmp_path, name):
    paths = write(tmp_path / name, [{"text": "no", "Body": "a", "id": 1}, {"text": "no", "Body": None, "id": 2}])
    assert read_documents(paths, "Body") == read_documents(paths, "body") == ["a"]
    with pytest.raises(ValueError, match=r"no \"story\" field.*'text', 'Body', 'id'"):
        read_documents(paths, "story")
    with pytest.raises(ValueError, match='1 has no "id" field with text'):
        read_documents(paths, "id")
    with pytest.warns(UserWarning, match="plain text"):
        read_documents(write(tmp_path / "a.csv", "body\na"), "body")


def test_a_message_whose_text_is_not_found_is_refused(tmp_path):
    with pytest.raises(ValueError, match="record 2 has a message without"):
        read_documents(write(tmp_path / "a.json", json.dumps(["a", {"messages": [{"from": "human", "says": "Hi"}]}])))


@pytest.mark.parametrize("content", ['{"licence": "MIT"}', "[[1, 2]]", "// settings"])
def test_metadata_in_a_folder_is_left_out_with_a_warning(tmp_path, content):
    write(tmp_path / "a.txt.gz", "a")
    metadata = write(tmp_path / "info.json", content)
    with pytest.warns(UserWarning, match=r"left out.*info\.json"):
        assert read_documents([str(tmp_path)]) == ["a"]
    with pytest.raises(ValueError, match=r"info\.json, (line|record) 1"):
        read_documents(metadata)


@pytest.mark.parametrize("suffix", [*(f".jsonl{x}" for x in COMPRESSORS if x), ".parquet"])
def test_the_limit_holds_after_decompression_and_damage_is_named(tmp_path, suffix, monkeypatch):
    monkeypatch.setattr("indexcache.calibrate.corpus.file_kinds.MAX_TEXT_BYTES", 100_000)
    path = tmp_path / f"a{suffix}"
    paths = write(path, [{"text": "a" * 1000}] * 60)
    assert path.stat().st_size < 10_000
    assert len(read_documents(paths)) == 60
    with pytest.raises(ValueError, match="over the limit"):
        read_documents(paths * 2)
    for damaged in (path.read_bytes()[:-9], b"not what its name says"):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=f"a{suffix} cannot be read"):
            read_documents(paths)


def test_what_needs_the_extra_says_so_before_anything_is_read(tmp_path, monkeypatch):
    paths = write(tmp_path / "a.json.gz", ["a"])
    for library in ("datasets", "pyarrow"):
        monkeypatch.setitem(sys.modules, library, None)
    assert read_documents(paths) == ["a"]
    for name in ("b.parquet", "b.jsonl.zst"):
        with pytest.raises(RuntimeError, match=rf"{name} needs pyarrow.*indexcache\[datasets\]"):
            read_documents([str(tmp_path / "absent.txt"), name])
    with pytest.raises(RuntimeError, match=r"indexcache\[datasets\]"):
        read_dataset(str(tmp_path))


def test_a_linked_subfolder_is_read_once_and_a_loop_ends(tmp_path):
    for name in ("root/a.txt", "elsewhere/b.txt"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(name)
    for link, target in {"root/link": "elsewhere", "root/twin": "elsewhere", "elsewhere/back": "root"}.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    assert read_documents([str(tmp_path / "root")]) == ["root/a.txt", "elsewhere/b.txt"]
