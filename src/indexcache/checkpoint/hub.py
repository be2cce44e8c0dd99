"""Finding a model's files: in a folder, or at one commit of a repository on the Hugging Face Hub."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path

from indexcache.checkpoint.shards import SINGLE_FILE, read_weight_map

CONFIG_FILE = "config.json"
MODELOPT_FILE = "hf_quant_config.json"
GENERATION_FILE = "generation_config.json"
# What a saved copy should have besides its shards. Code that a config's `auto_map` names is copied, and never run.
SMALL_FILES = ("*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt", "*.py", "LICENSE*")

_FOR_GGUF = (
    "load does not read GGUF. Run it with `indexcache llama`, or load it with transformers' "
    "from_pretrained(..., gguf_file=...) and then call indexcache.patch(model)"
)


def is_local(source: str) -> bool:
    return Path(checked(source)).is_dir()


def small_files(source: str, revision: str | None, wanted: Sequence[str], *, offline: bool = False) -> Path:
    """The model's folder, with those of the `wanted` files that it has. The Hub's is named after its commit."""
    from huggingface_hub import errors, snapshot_download

    if is_local(source):
        return Path(checked(source)).absolute()
    fetch = functools.partial(snapshot_download, source, revision=revision, ignore_patterns="*/*")
    try:
        folder = fetch(allow_patterns=list(wanted), local_files_only=offline)
    except errors.LocalEntryNotFoundError as error:
        # With no connection, what `from_pretrained` cached must do, though it leaves out the licence and the like.
        try:
            folder = fetch(allow_patterns=[CONFIG_FILE], local_files_only=True)
        except errors.LocalEntryNotFoundError:
            raise error from None
    if not Path(folder, CONFIG_FILE).is_file():
        raise FileNotFoundError(f"{source} has no {CONFIG_FILE}. If it holds GGUF files: {_FOR_GGUF}")
    return Path(folder)


def download_shards(source: str, folder: Path) -> None:
    """Into the folder that `small_files` gave for a name on the Hub."""
    from huggingface_hub import snapshot_download

    snapshot_download(source, revision=folder.name, allow_patterns=[SINGLE_FILE, CONFIG_FILE])  # no match would warn
    if not (folder / SINGLE_FILE).is_file():
        snapshot_download(source, revision=folder.name, allow_patterns=sorted(set(read_weight_map(folder).values())))


def checked(source: str) -> str:
    """A model folder, or something that can be a name on the Hub."""
    path = Path(source).expanduser()
    if path.is_dir() and (path / CONFIG_FILE).is_file():
        return str(path)
    if path.suffix.lower() == ".gguf" or any(path.glob("*.gguf")):
        raise ValueError(f"{source}: {_FOR_GGUF}")
    if path.is_dir():
        raise FileNotFoundError(f"{source} has no {CONFIG_FILE}, so it is not a model folder")
    if path.exists():
        raise NotADirectoryError(f"{source} is a file; give the model's folder")
    if path.is_absolute() or source.startswith((".", "~")) or source.count("/") > 1 or source.endswith(os.sep):
        raise FileNotFoundError(f"{source} does not exist")
    return source
