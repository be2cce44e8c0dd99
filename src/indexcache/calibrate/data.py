"""Calibration text as users have it, cut into samples of tokens."""

import importlib
import importlib.util
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from indexcache.files import MAX_TEXT_BYTES, read_text

if TYPE_CHECKING:
    from indexcache.protocols import Tokenizer

Document = str | list[dict[str, str]]  # text, or chat messages

_LINES = (".jsonl", ".ndjson")
_SUFFIXES = (".txt", ".md", *_LINES)
_SPEAKERS = {"human": "user", "gpt": "assistant"}
_CHARACTERS_PER_TOKEN = 16  # above any tokenizer's average
_DATASET_CHARACTERS = 32 << 20
_T = TypeVar("_T")


def read_documents(paths: Sequence[str]) -> list[Document]:
    """From files, and from the .txt, .md and JSON Lines files under folders: 256 MiB in all."""
    files = [file for path in paths for file in _files(Path(path).expanduser())]
    if sum(file.stat().st_size for file in files) > MAX_TEXT_BYTES:
        raise ValueError(f"the text is over the limit of {MAX_TEXT_BYTES >> 20} MiB; name fewer files")
    documents = [document for file in files for document in _documents(file) if document]
    if not documents:
        raise ValueError(f"{', '.join(paths)}: no text")
    return documents


def read_dataset(name: str) -> list[Document]:
    """The start of the training split of a Hugging Face dataset, named as NAME or NAME:CONFIG."""
    if not importlib.util.find_spec("datasets"):
        raise RuntimeError('a dataset needs the datasets extra: pip install "indexcache[datasets]"')
    documents, size = [], 0
    rows = importlib.import_module("datasets").load_dataset(*name.split(":", 1), split="train", streaming=True)
    for number, row in enumerate(rows):
        if document := _record(row, f"{name}, row {number}"):
            documents.append(document)
        if (size := size + len(str(document))) > _DATASET_CHARACTERS:
            break
    return documents


def joined(documents: list[Document], tokenizer: "Tokenizer") -> str:
    return (tokenizer.eos_token or "\n\n").join(_rendered(document, tokenizer) for document in documents)


def windows(text: str, tokenizer: "Tokenizer", length: int, count: int) -> list[list[int]]:
    """Runs of `length` tokens, in order. From a long text, only about enough for `count` runs is tokenised."""
    size = length * _CHARACTERS_PER_TOKEN
    pieces = (
        [text] if len(text) <= count * size else [text[i : i + size] for i in spread(range(len(text) - size), count)]
    )
    lead = [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]
    runs, step = [], length - len(lead)
    for piece in pieces:
        tokens = tokenizer(piece, add_special_tokens=False, verbose=False).input_ids
        runs += [lead + tokens[start : start + step] for start in range(0, len(tokens) - step + 1, step)]
    return runs


def spread(items: Sequence[_T], count: int) -> list[_T]:
    """Up to `count` items, evenly spaced from the first."""
    count = min(count, len(items))
    return [items[i * len(items) // count] for i in range(count)]


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    visible = (file for file in path.rglob("*") if not any(part[0] == "." for part in file.relative_to(path).parts))
    files = sorted(file for file in visible if file.suffix.lower() in _SUFFIXES and file.is_file())
    if not files:
        raise ValueError(f"{path} holds no {', '.join(_SUFFIXES)} files")
    return files


def _documents(file: Path) -> Iterator[Document]:
    text = read_text(file)
    if file.suffix.lower() not in _LINES:
        yield text.strip()
        return
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.lstrip("\ufeff").strip():  # joined files have a byte-order mark in the middle
            try:
                record = json.loads(line)
            except (json.JSONDecodeError, RecursionError) as error:
                raise ValueError(f"{file}, line {number} is not valid JSON: {error}") from None
            yield _record(record, f"{file}, line {number}")


def _record(record: Any, place: str) -> Document:
    fields = _folded(record)
    for value in (record, *map(fields.get, ("text", "content", "messages", "conversations", "conversation"))):
        if isinstance(value, str):
            return value.strip()
        if isinstance(value, list):
            return [_message(message, place) for message in value]
    if fields.get("text", "") is None:
        return ""
    raise ValueError(f'{place} has no "text" field and no "messages" list')


def _message(message: Any, place: str) -> dict[str, str]:
    fields = _folded(message)
    role, content = fields.get("role", fields.get("from")), fields.get("content", fields.get("value")) or ""
    if isinstance(content, list):
        content = "".join(str(_folded(part).get("text") or "") for part in content)
    if not isinstance(role, str) or not isinstance(content, str):
        raise ValueError(f'{place} has a message without a "role" and a "content"')
    role = role.strip().lower()
    return {"role": _SPEAKERS.get(role, role), "content": content}


def _folded(record: Any) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in record.items()} if isinstance(record, dict) else {}


def _rendered(document: Document, tokenizer: "Tokenizer") -> str:
    if isinstance(document, str):
        return document
    if tokenizer.chat_template:
        return tokenizer.apply_chat_template(document, tokenize=False)
    return "\n\n".join(f"{message['role']}: {message['content']}" for message in document)
