"""A checkpoint's safetensors files: where each tensor lies, and reading one without mapping or copying the rest."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from indexcache.files import read_json_object

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"

_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu},
    **{"F4": torch.float4_e2m1fn_x2, "BOOL": torch.bool},
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_METADATA = "__metadata__"

Stamp = tuple[int, int]  # a file's size and the time of its last change


@dataclass(frozen=True, slots=True)
class Entry:
    """One tensor in a file."""

    name: str
    path: Path
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    stamp: Stamp | None = field(default=None, kw_only=True)  # when its header was read

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def at(self, index: int) -> "Entry":
        """The part that `tensor[index]` would give."""
        return replace(self, offset=self.offset + index * (self.nbytes // self.shape[0]), shape=self.shape[1:])

    def read(self) -> Tensor:
        return self._read([self.offset], self.nbytes).view(self.shape)

    def read_rows(self, rows: list[int]) -> Tensor:
        row_bytes = self.nbytes // self.shape[0]
        return self._read([self.offset + row * row_bytes for row in rows], row_bytes).view(len(rows), *self.shape[1:])

    def cut_short(self) -> ValueError:
        return ValueError(f"{self.path} ends before {self.name} does; it has changed since it was opened")

    def require_unchanged(self, file: IO[bytes]) -> None:
        """Call it after the read, so that a write during the read shows too."""
        if self.stamp not in (None, _stamp_of(file)):
            raise ValueError(f"{self.path} has changed since it was opened; load the model again")

    def _read(self, offsets: list[int], size: int) -> Tensor:
        pieces = torch.empty(len(offsets), size, dtype=torch.uint8, device="cpu")
        with self.path.open("rb") as file:
            for offset, piece in zip(offsets, pieces.numpy(), strict=True):
                file.seek(offset)
                if file.readinto(piece) != size:
                    raise self.cut_short()
            self.require_unchanged(file)
        return pieces.flatten().view(self.dtype)


def read_entries(folder: Path) -> dict[str, Entry]:
    """Every tensor of the checkpoint, by name. Only the files' headers are read."""
    if (folder / SINGLE_FILE).is_file():
        return _read_header(folder / SINGLE_FILE)[0]
    listed = read_weight_map(folder)
    headers = {file: _read_header(folder / file)[0] for file in sorted(set(listed.values()))}
    if missing := [name for name, file in listed.items() if name not in headers[file]]:
        raise ValueError(f"{folder / listed[missing[0]]} lacks {missing[0]}, which {INDEX_FILE} puts there")
    # Like transformers, this also finds tensors that the index leaves out.
    unlisted = {name: entry for header in headers.values() for name, entry in header.items()}
    return unlisted | {name: headers[file][name] for name, file in listed.items()}


def read_weight_map(folder: Path) -> dict[str, str]:
    """The file of each tensor."""
    index = folder / INDEX_FILE
    if not index.is_file():
        raise FileNotFoundError(f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}; only safetensors are loaded")
    listed = read_json_object(index).get("weight_map")
    if not listed or not isinstance(listed, dict) or not all(isinstance(file, str) for file in listed.values()):
        raise ValueError(f"{index} has no weight_map from tensors to files")
    for file in set(listed.values()):
        if Path(file).is_absolute() or ".." in Path(file).parts:
            raise ValueError(f"{index} names {file}, which lies outside its folder")
    return listed


def write_shard(path: Path, tensors: Mapping[str, Entry | Tensor], like: Path | None = None) -> None:
    """With the metadata of the file `like`. Unlike safetensors' own writer, it holds one tensor at a time."""
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)  # which keeps each one aligned
    header: dict[str, object] = {_METADATA: (like and _read_header(like)[1]) or {"format": "pt"}}
    end = 0
    for name, tensor in ordered:
        shape = list(tensor.shape)
        if tensor.dtype == torch.float4_e2m1fn_x2:
            shape[-1] *= 2
        header[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": shape, "data_offsets": [end, end + tensor.nbytes]}
        end += tensor.nbytes
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for _, tensor in ordered:
            file.write(as_bytes(tensor.read() if isinstance(tensor, Entry) else tensor).numpy().data)


def as_bytes(tensor: Tensor) -> Tensor:
    """Flat, and on the CPU."""
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8)


def _read_header(path: Path) -> tuple[dict[str, Entry], dict[str, str] | None]:
    """The entries and the metadata. safetensors checks the file, but does not tell where its tensors lie."""
    from safetensors import SafetensorError, safe_open

    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing from the checkpoint; is the download complete?")
    try:
        safe_open(path, "numpy")
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged or incomplete ({error})") from None
    with path.open("rb") as file:
        stamp, size = _stamp_of(file), int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    metadata, entries = header.pop(_METADATA, None), {}
    for name, fields in header.items():
        if fields["dtype"] not in _DTYPES:
            raise ValueError(f"{path} stores {name} as {fields['dtype']}, which is not supported")
        shape = fields["shape"]
        if fields["dtype"] == "F4":  # torch counts pairs
            shape[-1] //= 2
        offset = 8 + size + fields["data_offsets"][0]
        entries[name] = Entry(name, path, offset, _DTYPES[fields["dtype"]], tuple(shape), stamp=stamp)
    return entries, metadata


def _stamp_of(file: IO[bytes]) -> Stamp:
    """The inode is no part of it, since some network file systems renumber them."""
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns
