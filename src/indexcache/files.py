"""Reading files as people save them, and writing them so that nothing is lost."""

import contextlib
import errno
import importlib.util
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

MAX_TEXT_BYTES = 256 << 20

_SCRATCH_NAME = re.compile(r"\..*\.[0-9a-f]{8}\.partial")
_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def user_path(path: str | os.PathLike[str]) -> Path:
    """With `~` as the home folder. A name such as `~draft.txt`, which is no user's, stays as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111  (pathlib raises for that name)


def cache_folder() -> Path:
    return user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "indexcache"


def require_library(module: str, purpose: str, install: str | None = None) -> None:
    """Says what to install, if the library for some kind of file is missing. It imports nothing."""
    if importlib.util.find_spec(module) is None:
        raise RuntimeError(f"{purpose} needs {module}: pip install {install or module}")


def read_text(path: str | os.PathLike[str]) -> str:
    """A text file of up to 256 MiB, without a byte-order mark and with "\\n" line ends."""
    with user_path(path).open("rb") as file:
        return read_stream(file, str(path))


def read_stream(file: IO[bytes], name: str) -> str:
    """As `read_text`, for a file that is open."""
    data = file.read(MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES:
        raise ValueError(f"{name} is over the limit of {MAX_TEXT_BYTES >> 20} MiB for a text file")
    return decode_text(data, name)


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


def require_writable_file(path: str | os.PathLike[str]) -> Path:
    """Raises unless `replaced_file` can write there, and leaves nothing behind. Returns the path with `~` expanded."""
    path = user_path(path)
    _require_replaceable(path)
    _try_writing(path.resolve().parent, path)
    return path


def require_new_folder(path: str | os.PathLike[str], may_stay: Callable[[Path], bool] | None = None) -> Path:
    """Raises unless `new_folder` can write there, and leaves nothing behind. Returns the path with `~` expanded."""
    path = user_path(path)
    _require_vacant(path, may_stay)
    _try_writing(path.resolve(), path)
    return path


@contextlib.contextmanager
def replaced_file(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a scratch path whose file replaces `path` when the block succeeds."""
    path = user_path(path)
    _require_replaceable(path)
    target = path.resolve()
    scratch = _scratch(target.parent, target.name)
    target.parent.mkdir(parents=True, exist_ok=True)
    with _errors_naming(path, scratch):
        try:
            yield scratch
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)


@contextlib.contextmanager
def new_folder(path: str | os.PathLike[str], may_stay: Callable[[Path], bool] | None = None) -> Iterator[Path]:
    """Yields a scratch folder whose files become those of `path` when the block succeeds.

    `path` must be absent or empty. One that exists is filled, not replaced: it may be a mount point, or a shell's.
    It may hold entries of which `may_stay` is true, and these are kept in place of new ones with the same names.
    """
    path = require_new_folder(path, may_stay)
    target = path.resolve()
    scratch = _scratch(target if target.exists() else target.parent, target.name)
    with _errors_naming(path, scratch):
        try:
            scratch.mkdir(parents=True)
            yield scratch
            _require_vacant(path, may_stay)  # something may have appeared there meanwhile
            if target.exists():
                # Without its config, a folder that a kill left half filled is not taken for a model.
                for entry in sorted(scratch.iterdir(), key=lambda entry: entry.name == "config.json"):
                    if not (target / entry.name).exists():
                        entry.rename(target / entry.name)
            else:
                scratch.rename(target)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _require_replaceable(path: Path) -> None:
    if not path.exists():
        return
    if path.is_dir():
        raise FileExistsError(f"{path} is a folder; name a file")
    if not path.is_file():
        raise FileExistsError(f"{path} is a device or a pipe; name an ordinary file")
    if not os.access(path, os.W_OK):
        raise PermissionError(f"{path} is read-only, so it is not replaced")


def _require_vacant(path: Path, may_stay: Callable[[Path], bool] | None) -> None:
    def is_content(entry: Path) -> bool:
        if may_stay and may_stay(entry):
            return False
        # A newly made file system has a lost+found, and a killed run leaves its scratch folder.
        return entry.name != "lost+found" and not _SCRATCH_NAME.fullmatch(entry.name)

    if path.exists() and (not path.is_dir() or any(map(is_content, path.iterdir()))):
        raise FileExistsError(f"{path} already exists; choose a new or empty folder")


def _try_writing(folder: Path, path: Path) -> None:
    """Writes a byte in `folder`, or the nearest one above it that exists. Permissions alone do not tell."""
    nearest = next(place for place in (folder, *folder.parents) if place.exists())
    probe = _scratch(nearest, path.name)
    with _errors_naming(path, probe):
        try:
            probe.write_bytes(b"\0")
        finally:
            probe.unlink(missing_ok=True)


def _scratch(folder: Path, name: str) -> Path:
    return folder / f".{name[:50]}.{uuid.uuid4().hex[:8]}.partial"  # cut, to fit wherever the name itself does


@contextlib.contextmanager
def _errors_naming(path: Path, scratch: Path) -> Iterator[None]:
    """A failure to write `scratch` becomes an OSError that names the user's `path`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            code, names = error.errno, [str(name) for name in (error.filename, error.filename2) if name]
        elif match := re.search(r"\(os error (\d+)\)", str(error)):  # as safetensors and tokenizers report one
            code, names = int(match[1]), []
        else:
            raise
        is_about_scratch = any(scratch.name in text for text in (*names, str(error)))
        if is_about_scratch or (not names and code in _WRITE_ERRORS):
            raise OSError(code, os.strerror(code), str(path)) from error
        raise
