import json

import pytest
from transformers import AutoTokenizer

import tiny
from indexcache.calibrate import data

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]
RECORDS = [
    {"Text": "one\u2028line"},
    "bare",
    {"text": None},
    {"messages": [CHAT[0], {"role": "Assistant ", "content": [{"type": "text", "text": "Yo"}]}]},
    {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]},
]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return AutoTokenizer.from_pretrained(tiny.save_llama(tmp_path_factory.mktemp("llama")))


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n\r\n"), ("utf-16", "\r\n")])
def test_a_folder_as_people_save_it(tmp_path, encoding, end):
    (tmp_path / "sub").mkdir()
    lines = end.join(json.dumps(record, ensure_ascii=False) for record in RECORDS)
    files = {"a.TXT": f"a{end}", "b.jsonl": lines, "sub/c.md": "c", "d.png": "skipped", ".e.txt": "skipped"}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content.encode(encoding))
    assert data.read_documents([str(tmp_path)]) == ["a", "one\u2028line", "bare", CHAT, CHAT, "c"]


@pytest.mark.parametrize(("line", "cause"), [("{", "not valid JSON"), ('{"a": 1}', '"text"'), ("[3]", '"role"')])
def test_a_bad_line_is_named(tmp_path, line, cause):
    (tmp_path / "a.jsonl").write_text(f'"good"\n\n{line}')
    with pytest.raises(ValueError, match=f"a.jsonl, line 3.*{cause}"):
        data.read_documents([str(tmp_path / "a.jsonl")])


def test_a_dataset(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    (tmp_path / "corpus").mkdir()
    (tmp_path / "corpus/train.jsonl").write_text('{"text": "a"}\n{"text": ""}\n{"text": "b"}\n')
    assert data.read_dataset(str(tmp_path / "corpus")) == ["a", "b"]


def test_windows(tokenizer, monkeypatch):
    assert [tokenizer.decode(run) for run in data.windows(data.joined(["abc", CHAT], tokenizer), tokenizer, 9, 5)] == [
        "abc\n\nuser",
        ": Hi\n\nass",
        "istant: Y",
    ]
    monkeypatch.setattr(tokenizer, "chat_template", "{% for m in messages %}<{{ m.content }}>{% endfor %}")
    assert [tokenizer.decode(run) for run in data.windows(data.joined([CHAT], tokenizer), tokenizer, 4, 5)] == [
        "<Hi>",
        "<Yo>",
    ]
    assert len(data.windows("a" * 10**6, tokenizer, 4, 5)) == 5 * 16
