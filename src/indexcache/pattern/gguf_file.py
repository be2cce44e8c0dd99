"""The indexer layers of a GGUF model, and writing a pattern into a copy of it."""

import contextlib
import os
import re
import shutil
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from indexcache.files import replaced_file, require_writable_file, user_path
from indexcache.pattern import letters as spelling

ARCHITECTURES = ("glm-dsa", "deepseek32", "deepseek4", "qwen4exp")
_STORES_PATTERN = "glm-dsa"  # llama.cpp reads none from the others
_PATTERN_KEY = f"{_STORES_PATTERN}.attention.indexer.types"
_GLM_5_2_CONTEXT = 1 << 20  # by which llama.cpp knows a GLM-5.2 that lacks the key
_PART = re.compile(r"(?P<stem>.*?)(-\d{5}-of-(?P<count>\d{5}))?\.gguf", re.IGNORECASE)
_INDEXER_TENSOR = re.compile(r"blk\.(\d+)\.indexer\.")


def is_gguf(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF" or path.suffix.lower() == ".gguf"


@dataclass(frozen=True)
class GgufModel:
    """`stored` and `possible` have a letter for each indexer layer, and none unless it is one of `ARCHITECTURES`."""

    parts: list[Path]
    header: Any  # the GGUFReader of the first part, which has the keys
    architecture: str
    stored: str  # how stock llama.cpp runs it
    possible: str  # F wherever the file has an indexer's weights

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "GgufModel":
        """`path` may be any part of a split model."""
        parts = _parts(user_path(path))
        readers = [_reader(part) for part in parts]
        fields = readers[0].fields
        if "general.architecture" not in fields:
            raise ValueError(f"{parts[0]} names no architecture, so it is not a model or its first part")
        architecture = fields["general.architecture"].contents()
        if architecture not in ARCHITECTURES:
            return cls(parts, readers[0], architecture, "", "")

        def value(key: str, default: Any = 0) -> Any:
            return fields[name].contents() if (name := f"{architecture}.{key}") in fields else default

        layers = range(min(value("block_count") - value("nextn_predict_layers"), spelling.MAX_LAYERS))
        names = (tensor.name for reader in readers for tensor in reader.tensors)
        weighted = {int(match[1]) for name in names if (match := _INDEXER_TENSOR.match(name))}
        possible = "".join("F" if layer in weighted else "S" for layer in layers)
        if "F" not in possible:
            raise ValueError(f"{parts[0]} has no indexer weights; convert the model again with a newer llama.cpp")
        if architecture != _STORES_PATTERN:
            return cls(parts, readers[0], architecture, possible.replace("S", ""), possible.replace("S", ""))
        stored = spelling.uniform(len(layers), 4 if value("context_length") >= _GLM_5_2_CONTEXT else 1, 3)
        if (types := value("attention.indexer.types", None)) is not None:
            stored = "".join(
                "F" if is_full else "S" for is_full in (types if isinstance(types, list) else [types] * len(layers))
            )
        return cls(parts, readers[0], architecture, stored, possible)

    def require_served(self, letters: str) -> None:
        """Raises unless the plug-in can run the file with this pattern. It can only take indexers away."""
        self._require_weights(letters)
        if (layer := _first_gained(letters, self.stored)) is not None:
            raise ValueError(
                f"pattern has F at position {layer}, but {self.parts[0].name} shares that layer's indices; "
                "`indexcache pattern --apply` writes a copy that does not"
            )

    def _require_weights(self, letters: str) -> None:
        spelling.check_length(letters, len(self.possible))
        if (layer := _first_gained(letters, self.possible)) is not None:
            raise ValueError(f"layer {layer} is shared in this file and has no indexer weights to make it F")

    def write_copy(self, letters: str, out: Path) -> Path:
        """Writes a model that has this pattern, and returns its first part. The other parts are links to the old."""
        if self.architecture != _STORES_PATTERN:
            raise ValueError(f"llama.cpp reads no pattern from a {self.architecture} file; use `indexcache llama`")
        self._require_weights(letters)
        if out.is_dir():
            targets = [out / part.name for part in self.parts]
        else:
            targets = _named_like(out, len(self.parts)) if len(self.parts) > 1 else [out]
        for target in targets:
            if os.path.lexists(target):
                raise FileExistsError(f"{target} already exists; --apply writes a new file")

        with contextlib.ExitStack() as undo, replaced_file(require_writable_file(targets[0])) as scratch:
            with self.parts[0].open("rb") as source, scratch.open("wb") as copy:
                copy.write(self._header_with(letters))
                source.seek(int(self.header.data_offset))
                shutil.copyfileobj(source, copy, 16 << 20)
            for target, part in zip(targets[1:], self.parts[1:], strict=True):
                target.symlink_to(part.resolve())
                undo.callback(target.unlink)
            undo.pop_all()
        return targets[0]

    def _header_with(self, letters: str) -> bytes:
        """All that comes before the tensors' data. Every other key keeps its bytes, whatever its type or encoding."""
        from gguf import GGUFValueType

        def stored(field: Any) -> bytes:
            return self.header.data[field.offset : field.offset + sum(part.nbytes for part in field.parts)].tobytes()

        fields = self.header.fields.values()
        keys = [stored(field) for field in fields if not field.name.startswith("GGUF.") and field.name != _PATTERN_KEY]
        kinds = struct.pack("<IIQ", GGUFValueType.ARRAY, GGUFValueType.BOOL, len(letters))
        flags = bytes(letter == "F" for letter in letters)
        keys.append(struct.pack("<Q", len(_PATTERN_KEY)) + _PATTERN_KEY.encode() + kinds + flags)
        start = self.header.data[:16].tobytes()  # the magic number, the version and the count of tensors
        tensors = [stored(tensor.field) for tensor in self.header.tensors]
        header = b"".join([start, struct.pack("<Q", len(keys)), *keys, *tensors])
        return header + bytes(-len(header) % int(self.header.alignment))


def _first_gained(letters: str, before: str) -> int | None:
    return next((i for i, pair in enumerate(zip(letters, before, strict=False)) if pair == ("F", "S")), None)


def _parts(path: Path) -> list[Path]:
    match = _PART.fullmatch(path.name)
    return _named_like(path, int(match["count"])) if match and int(match["count"] or 0) else [path]


def _named_like(path: Path, count: int) -> list[Path]:
    """The names by which llama.cpp finds a model's parts."""
    stem = match["stem"] if (match := _PART.fullmatch(path.name)) else path.name
    return [path.with_name(f"{stem}-{number + 1:05}-of-{count:05}.gguf") for number in range(count)]


def _reader(path: Path) -> Any:
    from gguf import GGUFEndian, GGUFReader

    try:
        reader = GGUFReader(path)
    except (ValueError, IndexError, KeyError) as error:
        raise ValueError(f"{path} is not a whole GGUF file that the gguf package reads ({error})") from None
    if reader.endianess != GGUFEndian.LITTLE:
        raise ValueError(f"{path} is big-endian")
    return reader
