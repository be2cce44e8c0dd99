"""The file in which `indexcache tune` stores the tiles that it chose for each architecture."""

import json
import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from indexcache import files
from indexcache.backends import triton
from indexcache.backends.triton.candidates import CANDIDATES, Tile

PATH_VARIABLE = "INDEXCACHE_TUNING"
VERSION = 1


class Tuning(NamedTuple):
    device: str  # the name of the GPU that was timed
    triton: str  # its release, such as "3.6": another compiler makes other code of the same tiles
    tiles: dict[str, Tile]


def path() -> Path:
    return files.user_path(os.environ.get(PATH_VARIABLE) or files.cache_folder() / "tuning.json")


def triton_release() -> str:
    release = triton.release()
    return "none" if release is None else f"{release.major}.{release.minor}"


def stored_tiles(architecture: str) -> dict[str, Tile]:
    """Those that apply here. A file that cannot be read must not stop a model, so it only warns."""
    try:
        tuning = read().get(architecture)
    except (ValueError, OSError) as error:
        warnings.warn(f"indexcache is using its default tiles: {error}", stacklevel=2)
        return {}
    return tuning.tiles if tuning is not None and tuning.triton == triton_release() else {}


def read() -> dict[str, Tuning]:
    """By architecture. Empty if there is no file."""
    file = path()
    if not file.exists():
        return {}
    if not file.is_file():
        raise ValueError(f"{file} is not a file, so it cannot hold tuned tiles")
    stored = files.read_json_object(file)
    if type(version := stored.get("version")) is not int or version != VERSION:
        raise ValueError(f"{file} has version {version!r}, and this indexcache reads tuning files of version {VERSION}")
    try:
        return {
            name: _parse(name, entry) for name, entry in _object("architectures", stored.get("architectures")).items()
        }
    except ValueError as error:
        raise ValueError(f"{file} is damaged: {error}; delete it, and run `indexcache tune` again") from None


def store(architecture: str, tuning: Tuning) -> None:
    """Keeps what the file holds for other architectures."""
    entries = {
        name: {**entry._asdict(), "tiles": {kind: tile._asdict() for kind, tile in entry.tiles.items()}}
        for name, entry in {**read(), architecture: tuning}.items()
    }
    with files.replaced_file(path()) as scratch:
        scratch.write_text(json.dumps({"version": VERSION, "architectures": entries}, indent=2) + "\n", "utf-8")


def _parse(architecture: str, entry: Any) -> Tuning:
    fields = _object(architecture, entry)
    for name in ("device", "triton"):
        if not isinstance(fields.get(name), str):
            raise ValueError(f"{architecture}.{name} must be text")
    tiles = {}
    for kind, sizes in _object(f"{architecture}.tiles", fields.get("tiles")).items():
        # Only the candidates are known to keep the contract.
        matches = [tile for tile in CANDIDATES.get(kind, ()) if tile._asdict() == sizes]
        if not matches:
            raise ValueError(f"{architecture}.tiles.{kind} is not one of the candidate tiles")
        tiles[kind] = matches[0]
    return Tuning(fields["device"], fields["triton"], tiles)


def _object(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be a JSON object")
    return value
