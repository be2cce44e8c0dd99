"""Reading files as people save them, and writing them so that nothing is lost."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MAX_TEXT_BYTES = 256 << 20


def read_text(path: str | os.PathLike[str]) -> str:
    """A text file of up to 256 MiB, without a byte-order mark and with "\\n" line ends."""
    with Path(path).open("rb") as file:
        data = file.read(MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_TEXT_BYTES >> 20} MiB for a text file")
    return decode_text(data, str(path))


def decode_text(data: bytes, name: str) -> str:
    """UTF-8, or UTF-16 or UTF-32 with a byte-order mark. `name` says where the bytes came from."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{name} is not Unicode text (line {line}); save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{name} holds NUL bytes, so it is not text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json_object(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A JSON file whose top level is an object."""
    try:
        value = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(value).__name__}")
    return value


def safetensors_metadata(path: Path) -> dict[str, str]:
    """Empty for a file of another kind."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            return file.metadata() or {}
    except (SafetensorError, OSError):
        return {}


def require_new_folder(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(f"{path} already exists; choose a new or empty folder")


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a scratch folder that becomes `path` when the block succeeds. `path` must be absent or empty."""
    path = path.resolve()
    require_new_folder(path)
    scratch = _beside(path)
    scratch.mkdir(parents=True)
    try:
        yield scratch
        if path.exists():
            path.rmdir()  # fails if anything has appeared there meanwhile
        scratch.rename(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def replaced_file(path: Path) -> Iterator[Path]:
    """Yields a scratch path whose file replaces `path` when the block succeeds."""
    path = path.resolve()
    scratch = _beside(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def _beside(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
