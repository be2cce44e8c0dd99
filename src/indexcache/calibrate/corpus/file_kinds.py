"""The kinds of file that hold text: plain, JSON, JSON Lines and Parquet, and their compression."""

import importlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from indexcache.calibrate.corpus.records import is_message, wanted_fields
from indexcache.files import MAX_TEXT_BYTES, decode_text, require_library

EXTRA = '"indexcache[datasets]"'

_RECORD_SUFFIXES = (".json", ".jsonl", ".ndjson", ".parquet")
SUFFIXES = (".txt", ".md", *_RECORD_SUFFIXES)
_DECOMPRESSORS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": "pyarrow", ".zstd": "pyarrow"}
_VALUE_START = re.compile(r"[^\s\ufeff]")  # joined files have a byte-order mark in the middle
_BATCH_ROWS = 16  # few, since one long value may stand for every row of a Parquet column


class TooMuchText(ValueError):
    """The files come to more than the limit on size."""


def suffix(file: Path) -> str:
    """In lower case, and without that of any compression."""
    return (Path(file.stem) if file.suffix.lower() in _DECOMPRESSORS else file).suffix.lower()


def holds_records(file: Path) -> bool:
    return suffix(file) in _RECORD_SUFFIXES


def require_reader(file: Path) -> None:
    if suffix(file) == ".parquet" or _DECOMPRESSORS.get(file.suffix.lower()) == "pyarrow":
        require_library("pyarrow", f"reading {file}", EXTRA)


class Reader:
    """Reads files until they come to the limit on size, which counts their bytes after decompression."""

    def __init__(self, column: str | None) -> None:
        self.column = column
        self._bytes_left = MAX_TEXT_BYTES

    def text(self, file: Path) -> str:
        with file.open("rb") as stream:
            try:
                data = _decompressed(stream, file).read(self._bytes_left + 1)
            except Exception as error:  # each decompressor has errors of its own
                raise ValueError(f"{file} cannot be read as a {file.suffix} file: {error}") from None
        self._count(len(data), file)
        return decode_text(data, str(file))

    def records(self, file: Path) -> Iterator[tuple[str, Any]]:
        """Each record, after its place in the file, such as "line 3"."""
        if suffix(file) == ".parquet":
            return _numbered("row", self._parquet_rows(file))
        values = _json_values(self.text(file), file)
        if len(values) == 1 and isinstance(array := values[0][1], list):
            is_one_chat = self.column is None and all(map(is_message, array))
            if not is_one_chat:
                return _numbered("record", iter(array))
        return ((f"line {line}", value) for line, value in values)

    def _parquet_rows(self, file: Path) -> Iterator[dict[str, Any]]:
        arrow, parquet = map(importlib.import_module, ("pyarrow", "pyarrow.parquet"))
        with file.open("rb") as stream:
            try:
                table = parquet.ParquetFile(stream)
                columns = wanted_fields(table.schema_arrow.names, self.column, str(file))
                # Pages are decompressed whole, so their stated size is checked before any is read.
                self._require_room(_stated_bytes(table.metadata, columns), file)
                for batch in table.iter_batches(batch_size=_BATCH_ROWS, columns=columns):
                    self._count(batch.nbytes, file)
                    yield from batch.to_pylist()
            except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
                raise ValueError(f"{file} cannot be read as a Parquet file: {error}") from None

    def _count(self, size: int, file: Path) -> None:
        self._require_room(size, file)
        self._bytes_left -= size

    def _require_room(self, size: int, file: Path) -> None:
        if size > self._bytes_left:
            raise TooMuchText(
                f"{file} takes the text over the limit of {MAX_TEXT_BYTES >> 20} MiB, uncompressed; "
                "name fewer files, or give their folder as --dataset, which reads only the start"
            )


def _decompressed(stream: IO[bytes], file: Path) -> IO[bytes]:
    module = _DECOMPRESSORS.get(file.suffix.lower())
    if module is None:
        return stream
    library = importlib.import_module(module)
    return library.CompressedInputStream(stream, "zstd") if module == "pyarrow" else library.open(stream)


def _json_values(text: str, file: Path) -> list[tuple[int, Any]]:
    """The values that follow one another in a text, each after the number of its first line."""
    decoder, values = json.JSONDecoder(), []
    line, start, end = 1, 0, 0
    while match := _VALUE_START.search(text, end):
        line += text.count("\n", start, match.start())
        start = match.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{file}, line {line} starts what is not valid JSON: {error}") from None
        values.append((line, value))
    return values


def _stated_bytes(metadata: Any, columns: list[str]) -> int:
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = (group.column(i) for group in groups for i in range(group.num_columns))
    return sum(chunk.total_uncompressed_size for chunk in chunks if chunk.path_in_schema.split(".")[0] in columns)


def _numbered(word: str, records: Iterator[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"{word} {number}", record) for number, record in enumerate(records, 1))
