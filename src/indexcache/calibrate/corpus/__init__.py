"""Text as users have it: documents from files, folders and datasets. docs/reference/text.md has the formats."""

import importlib
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from indexcache.calibrate.corpus import file_kinds
from indexcache.calibrate.corpus.records import Document, document_of
from indexcache.files import require_library, user_path

_DATASET_CHARACTERS = 32 << 20


def read_documents(paths: Sequence[str], column: str | None = None, *, strip: bool = True) -> list[Document]:
    """From files, and from those under folders: 256 MiB in all, once decompressed.

    `column` names the field of each record that has its text. Without `strip`, plain text keeps the space around it.
    """
    named = [user_path(path) for path in paths]
    files = [file for path in named for file in _files(path)]
    for file in files:
        file_kinds.require_reader(file)
    if column is not None and not any(map(file_kinds.holds_records, files)):
        warnings.warn(f"{', '.join(paths)} is read as plain text, to which --text-column does not apply", stacklevel=1)

    documents: list[Document] = []
    reader = file_kinds.Reader(column)
    for file in files:
        if file_kinds.holds_records(file):
            documents += _record_documents(reader, file, is_named=file in named)
        elif (text := reader.text(file)).strip():
            documents.append(text.strip() if strip else text)
    if not documents:
        raise ValueError(f"{', '.join(paths)} has no text")
    return documents


def read_dataset(name: str, column: str | None = None) -> list[Document]:
    """The start of the training split of a Hugging Face dataset, named as NAME or NAME:CONFIG."""
    require_library("datasets", "--dataset", file_kinds.EXTRA)
    source, *config = name.split(":", 1)
    source = str(user_path(source)) if source.startswith("~") else source
    rows = importlib.import_module("datasets").load_dataset(source, *config, split="train", streaming=True)
    documents, size = [], 0
    for number, row in enumerate(rows, 1):
        if document := document_of(row, f"{name}, row {number}", column):
            documents.append(document)
        size += len(str(document))
        if size > _DATASET_CHARACTERS:
            break
    if not documents:
        raise ValueError(f"{name} has no text")
    return documents


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = sorted(x for x in _visible_files(path) if file_kinds.suffix(x) in file_kinds.SUFFIXES and x.is_file())
    if not files:
        raise ValueError(f"{path} holds no {', '.join(file_kinds.SUFFIXES)} files")
    return files


def _visible_files(root: Path) -> Iterator[Path]:
    """Links to folders are followed, but each folder is read once, so a loop ends."""
    seen: set[Path] = set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        if (real := Path(folder).resolve()) in seen:
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        yield from (Path(folder, name) for name in names if not name.startswith("."))


def _record_documents(reader: file_kinds.Reader, file: Path, is_named: bool) -> list[Document]:
    documents = []
    try:
        for place, record in reader.records(file):
            documents.append(document_of(record, f"{file}, {place}", reader.column))
    except file_kinds.TooMuchText:
        raise
    except ValueError as error:
        if is_named or documents or file_kinds.suffix(file) != ".json":
            raise
        # Folders of text often have their metadata in .json files.
        warnings.warn(f"a .json file is left out: {error}", stacklevel=1)
    return [document for document in documents if document]
