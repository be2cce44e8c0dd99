"""Saving a model as its source checkpoint with the changes, so that every other tensor keeps its bytes."""

import contextlib
import json
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from indexcache.checkpoint import hub, pretrained
from indexcache.checkpoint.accounting import Sources, find_sources
from indexcache.checkpoint.names import Place, find_places
from indexcache.checkpoint.schemes import scheme_of
from indexcache.checkpoint.shards import INDEX_FILE, SINGLE_FILE, Entry, read_entries, write_shard
from indexcache.checkpoint.stand_ins import StoredModule, stored_modules
from indexcache.checkpoint.stored_weights import StoredWeight
from indexcache.files import read_json_object

_COPIED_SUFFIXES = (".json", ".jinja", ".model", ".tiktoken", ".txt", ".md", ".py", "")  # "" for the licence
_OWN_KEYS = ("dtype", "quantization_config", "transformers_version", "architectures")  # which stay the source's


@dataclass
class Rewrite:
    """How a model differs from its source. Weights have the names that they have there."""

    source: Path
    entries: dict[str, Entry]
    weights: dict[str, StoredWeight]
    files: dict[str, dict[str, Any]]  # the JSON files that are not simply copied
    changed: dict[str, Tensor] = field(default_factory=dict)
    dropped: set[str] = field(default_factory=set)

    def write(self, folder: Path) -> None:
        """Fills an empty folder."""
        replaced = self.changed.keys() | self.dropped
        gone = _entry_names(self.weights[name] for name in replaced)
        gone -= _entry_names(weight for name, weight in self.weights.items() if name not in replaced)  # a shared scale
        shards: dict[Path, dict[str, Entry | Tensor]] = defaultdict(dict)
        for name, entry in self.entries.items():
            if name not in gone:
                shards[entry.path][name] = entry
        for name, tensor in self.changed.items():
            shards[self.weights[name].main.path][name] = tensor

        for path in self.source.iterdir():
            if path.is_file() and path.suffix.lower() in _COPIED_SUFFIXES and path.name != INDEX_FILE:
                shutil.copyfile(path, folder / path.name)
        touched = {self.entries[name].path for name in gone}
        files = {path: path.relative_to(self.source) for path in shards}
        for path, tensors in shards.items():
            (folder / files[path]).parent.mkdir(parents=True, exist_ok=True)
            if path in touched:
                write_shard(folder / files[path], tensors, like=path)
            else:
                _link_or_copy(path, folder / files[path])

        if not (folder / SINGLE_FILE).exists():
            weight_map = {name: files[path].as_posix() for path, tensors in shards.items() for name in tensors}
            size = sum(tensor.nbytes for tensors in shards.values() for tensor in tensors.values())
            write_json(folder / INDEX_FILE, {"metadata": {"total_size": size}, "weight_map": weight_map})
        for name, keys in self.files.items():
            write_json(folder / name, keys)


def plan_rewrite(
    model: Any, without: Collection[nn.Module] = (), state_dict: dict[str, Tensor] | None = None
) -> Rewrite | None:
    """None if the model has no source on this machine, or holds tensors for which that has no place.

    The weights of the modules in `without` are left out. `state_dict` stands in for the model's own.
    """
    if (source := _source_of(model)) is None:
        return None
    source_config = pretrained.load_config(str(source))
    scheme, entries = scheme_of(pretrained.quantization_keys(source_config)), read_entries(source)
    stock = pretrained.empty_model(source_config, torch.float32)
    rewrite = Rewrite(source, entries, scheme.weights(entries), _json_files(model, stock, source))

    left_out = tuple(f"{name}." for name, module in model.named_modules() if module in without)
    places, stored = find_places(stock, rewrite.weights), stored_modules(model)
    rewrite.dropped = {name for name, place in places.items() if place.target.startswith(left_out)}
    untouched = _still_as_stored(stored, find_sources(stock, places, rewrite.weights), source) if stored else set()
    compared = {name: x for name, x in places.items() if name not in rewrite.dropped and x.target not in untouched}
    state = {name: x for name, x in (state_dict or model.state_dict()).items() if not name.startswith(left_out)}

    tensors = _under_stored_names(model, state, compared)
    if tensors.keys() != compared.keys():
        if stored:
            name = min(tensors.keys() ^ compared.keys())
            raise ValueError(f"the model cannot be saved over {source}, since only one of them has {name}")
        return None
    rewrite.changed = {name: x for name, x in tensors.items() if not _is_same(x, rewrite.weights[name])}
    if any(rewrite.weights[name].is_quantized for name in rewrite.changed):
        _exempt_plain_layers(rewrite, stock, places)
    return rewrite


def require_room_for_indexers(model: Any, out: Path) -> None:
    """Raises if `out`'s disk could not hold the model once its indexers have changed."""
    if (source := _source_of(model)) is None:
        return
    place, entries = next(x for x in (out.absolute(), *out.absolute().parents) if x.exists()), read_entries(source)
    can_link = {path: path.stat().st_dev == place.stat().st_dev for path in {x.path for x in entries.values()}}
    written = {x.path for name, x in entries.items() if "indexer" in name or not can_link[x.path]}
    needed, free = sum(path.stat().st_size for path in written), shutil.disk_usage(place).free
    if needed > free:
        raise OSError(f"{out} will need {needed / 2**30:,.1f} GiB, but its disk has {free / 2**30:,.1f} GiB free")


def write_json(path: Path, keys: dict[str, Any]) -> None:
    path.write_text(json.dumps(keys, indent=2) + "\n")


def _source_of(model: Any) -> Path | None:
    if "source_folder" in vars(model):
        return model.source_folder
    with contextlib.suppress(OSError, ValueError):  # it has gone, or was never in a form that we read
        if name := vars(model).get("name_or_path"):
            folder = hub.small_files(name, pretrained.commit_of(model.config), hub.SMALL_FILES, offline=True)
            scheme_of(pretrained.quantization_keys(pretrained.load_config(str(folder)))).weights(read_entries(folder))
            return folder
    return None


def _json_files(model: Any, stock: Any, source: Path) -> dict[str, dict[str, Any]]:
    keys = read_json_object(source / hub.CONFIG_FILE)
    files = {hub.CONFIG_FILE: _with_changes(keys, stock.config.to_dict(), model.config.to_dict())}
    if model.can_generate():
        # Its `save_pretrained` would refuse some published settings, such as a top_p without do_sample.
        files[hub.GENERATION_FILE] = json.loads(model.generation_config.to_json_string(keys_to_pop=["compile_config"]))
    return files


def _still_as_stored(stored: dict[str, StoredModule], sources: Sources, source: Path) -> set[str]:
    """The model's names for what its stored modules hold. Raises unless the source has just that under those names."""

    def origins(weights: Iterable[StoredWeight]) -> list[object]:
        # One matrix of a stack has the name of the whole.
        return list(dict.fromkeys((x.name, x.path, x.stamp) for weight in weights for x in weight.entries.values()))

    held = {f"{name}.{role}": weights for name, module in stored.items() for role, weights in module.stored().items()}
    for name, weights in held.items():
        if origins(weights) != origins(weight for _, weight in sources.get(name, ())):
            raise ValueError(
                f"the model cannot be saved, since its {name} is not the one in {source}: "
                "a quantised or streamed module has been moved or replaced, or the files have changed since loading"
            )
    in_use = {weight for name in held for _, weight in sources[name]}
    return {name for name, found in sources.items() if found[0][1] in in_use}  # a tie joins what is held to its twin


def _entry_names(weights: Iterable[StoredWeight]) -> set[str]:
    return {entry.name for weight in weights for entry in weight.entries.values()}


def _with_changes(keys: dict[str, Any], before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    """The keys of a config.json, with what has changed in memory since transformers read it."""
    changed = {key: value for key, value in keys.items() if key in after or key not in before or key in _OWN_KEYS}
    for key, value in after.items():
        if key in _OWN_KEYS or key.startswith("_") or (key in before and before[key] == value):
            continue
        is_nested = key.endswith("_config") and all(isinstance(x.get(key), dict) for x in (keys, before, after))
        changed[key] = _with_changes(keys[key], before[key], value) if is_nested else value
    if before.get("rope_parameters") != after.get("rope_parameters"):  # its former names would win
        return {key: value for key, value in changed.items() if key not in ("rope_scaling", "rope_theta")}
    return changed


def _under_stored_names(model: Any, state: dict[str, Tensor], places: dict[str, Place]) -> dict[str, Tensor]:
    from transformers.core_model_loading import revert_weight_conversion

    direct = {name: x for name, x in places.items() if not x.is_converted and x.target in state}
    tensors = {name: place.within(state[place.target]) for name, place in direct.items()}
    identities = {name: id(tensor) for name, tensor in model.state_dict(keep_vars=True).items()}
    known = {
        identities.get(place.target) for place in direct.values()
    }  # by identity, since a tied weight is stored once
    others = {name: tensor for name, tensor in state.items() if identities.get(name, 0) not in known}
    return tensors | (revert_weight_conversion(model, others) if others else {})


def _is_same(tensor: Tensor, stored: StoredWeight) -> bool:
    if tensor.is_meta:  # it is offloaded, and so has not been trained
        return True
    return torch.equal(tensor.detach().cpu(), stored.read_values(tensor.dtype))


def _exempt_plain_layers(rewrite: Rewrite, stock: nn.Module, places: dict[str, Place]) -> None:
    """Rounding would undo most of what a weight has learnt, so it is saved in floating point, and the config says so.

    Engines know a layer by its stored name, and transformers by its own.
    """
    linear = {f"{name}.weight" for name, module in stock.named_modules() if isinstance(module, nn.Linear)}
    modules = []
    for name, place in places.items():
        is_quantized = rewrite.weights[name].is_quantized
        if (is_quantized and name in rewrite.changed) or (not is_quantized and place.target in linear):
            modules += [name.removesuffix(".weight"), place.target.removesuffix(".weight")]
    config = rewrite.files[hub.CONFIG_FILE]
    for holder in (config, config.get("text_config") or {}):
        if holder.get("quantization_config"):
            holder["quantization_config"] = scheme_of(holder["quantization_config"]).leaving_out(modules)
    if (rewrite.source / hub.MODELOPT_FILE).is_file():
        keys = read_json_object(rewrite.source / hub.MODELOPT_FILE)
        rewrite.files[hub.MODELOPT_FILE] = keys | {"quantization": scheme_of(keys).leaving_out(modules)}


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source.resolve())
    except OSError:  # another file system, or one without links
        shutil.copyfile(source, target)
