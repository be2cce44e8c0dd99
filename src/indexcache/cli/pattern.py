"""Show a model's sharing pattern, and what gives it to vLLM, SGLang or llama.cpp."""

import argparse
import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from indexcache import families
from indexcache.cli import model_options as models
from indexcache.cli import options, text
from indexcache.engines.llama_cpp import PlugInOptions
from indexcache.families.base_family import Family
from indexcache.files import read_json_object, replaced_file, require_writable_file, user_path
from indexcache.pattern import Pattern, with_pattern
from indexcache.pattern.config import Layers, read_config, read_letters
from indexcache.pattern.gguf_file import ARCHITECTURES, GgufModel, is_gguf
from indexcache.pattern.letters import is_auto
from indexcache.search_result import SearchResult, is_search_file, named_search

_USES = {"python": "Python", "vllm": "vLLM", "sglang": "SGLang", "llama_cpp": "llama.cpp on a CPU"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config", metavar="CONFIG", help="a config.json, its folder, a name on the Hub, a GGUF, or a search's result"
    )
    options.add_pattern(parser)
    parser.add_argument("--top-k", metavar="K", type=options.at_least(1), help="keys for a query, in a dense model")
    parser.add_argument("--apply", metavar="FILE", type=user_path, help="write a copy of CONFIG that has the pattern")
    parser.set_defaults(device=None, dtype="auto")  # for a profile


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    source = models.config_file(arguments.config)
    if is_gguf(source):
        return _run_on_gguf(GgufModel.read(source), arguments)
    if not is_search_file(source):
        return _run_on_config(source, arguments)
    if arguments.apply or arguments.pattern or arguments.freq or arguments.top_k:
        raise ValueError(f"give the model as CONFIG, and the search as --pattern {arguments.config}")
    search = SearchResult.load(source)
    family = families.by_config({"model_type": search.identity.get("model_type")})
    stated = {family.top_k_key: search.identity["k"]} if family.is_dense else {}
    return _report(family, search.pattern, stated | search.identity.get("config", {}), [])


def render(report: dict[str, Any]) -> str:
    uses = [f"\n{name}:\n  {report[key]}" for key, name in _USES.items() if report.get(key)]
    return "\n".join([report["pattern"], f"{text.kept(report['pattern'])} run", *report["notes"], *uses])


def engines_for(family: Family) -> list[str]:
    """Those that follow its pattern. A dense model's needs a plugin, and we have none for SGLang."""
    if not family.engines_share:
        return []
    return ["vLLM"] if family.is_dense else ["vLLM", "SGLang"]


def engine_flags(family: Family, config: dict[str, Any]) -> dict[str, str | None]:
    """None for an engine that would ignore them."""
    overrides = shlex.quote(json.dumps(config, separators=(",", ":")))
    flags = {"vLLM": f"--hf-overrides {overrides}", "SGLang": f"--json-model-override-args {overrides}"}
    return {name.lower(): flag if name in engines_for(family) else None for name, flag in flags.items()}


def _run_on_config(source: Path, arguments: argparse.Namespace) -> dict[str, Any]:
    keys, out = read_config(source), arguments.apply and _new_file(arguments.apply)
    family = families.by_config(keys)
    if family.is_dense:  # only transformers knows which of its layers see the whole context
        options.quiet_transformers()
        keys = read_config(models.config_in(source))
    pattern, option_keys = (_for_dense if family.is_dense else _for_dsa)(arguments, keys)

    notes = [family.note] if family.note else []
    if out:
        config = with_pattern(read_json_object(source), pattern, Layers.of(keys))
        (config.get("text_config") or config).update(option_keys)
        with replaced_file(out) as scratch:
            scratch.write_text(json.dumps(config, indent=2) + "\n")
        notes.append(f"Wrote {arguments.apply}.")
    return _report(family, pattern, option_keys, notes)


def _for_dense(arguments: argparse.Namespace, keys: Mapping[str, Any]) -> tuple[Pattern, dict[str, Any]]:
    """The pattern, and the other keys that go with it. Those always state k."""
    from indexcache.calibrate.auto import DENSE_TOP_K

    searched = {} if arguments.top_k else _option_keys(named_search(arguments.pattern), keys)
    top_k = arguments.top_k or searched.get(Family.top_k_key) or keys.get(Family.top_k_key)
    if top_k is None and not is_auto(arguments.pattern):
        raise ValueError(f"{keys['model_type']} is a dense model, so give --pattern auto, a search's file or --top-k")
    pattern = _given(arguments, keys) or Pattern(read_letters(keys))
    return pattern, searched | {Family.top_k_key: top_k or DENSE_TOP_K}


def _for_dsa(arguments: argparse.Namespace, keys: Mapping[str, Any]) -> tuple[Pattern, dict[str, Any]]:
    if arguments.top_k:
        raise ValueError("--top-k is for a dense model, and this config states its indexer's own")
    pattern = _given(arguments, keys) or Pattern.from_config(keys)
    if isinstance(stored := keys.get("indexer_types"), list) and len(stored) == len(pattern):
        absent = [str(i) for i, letter in enumerate(pattern) if letter == "F" and stored[i] == "shared"]
        if absent:
            raise ValueError(f"layer {absent[0]} is shared in this checkpoint and has no indexer weights to make it F")
    return pattern, _option_keys(named_search(arguments.pattern), keys)


def _given(arguments: argparse.Namespace, keys: Mapping[str, Any]) -> Pattern | None:
    return _profiled(arguments) if is_auto(arguments.pattern) else options.chosen_pattern(arguments, keys)


def _profiled(arguments: argparse.Namespace) -> Pattern:
    from indexcache.calibrate.auto import recall_or_profile
    from indexcache.checkpoint.loader import open_model

    options.quiet_transformers()
    device = options.chosen_device(arguments)
    model = open_model(arguments.config, options.chosen_dtype(arguments, device.type), device, None)
    return recall_or_profile(model, top_k=arguments.top_k)


def _run_on_gguf(model: GgufModel, arguments: argparse.Namespace) -> dict[str, Any]:
    given = _profiled(arguments) if is_auto(arguments.pattern) else arguments.pattern
    path, notes = model.parts[0], []
    if not model.stored and given is None:
        raise ValueError(
            f"{path} is a {model.architecture!r} model, not one of {', '.join(ARCHITECTURES)}. If it is dense, give "
            "--pattern auto, or the name of the model that it was made from"
        )
    chosen = PlugInOptions.of(given, arguments.freq, arguments.top_k)
    chosen = chosen.for_model(None if arguments.apply else str(path))
    letters = chosen.letters_for(model)
    if arguments.apply is not None:
        path = model.write_copy(letters, arguments.apply)
        notes.append(f"Wrote {path}, which stock llama.cpp runs with this pattern on any device.")
    flags = ["--pattern", letters] if letters != model.stored and arguments.apply is None else []
    flags += ["--top-k", str(chosen.top_k)] if chosen.top_k else []
    command = shlex.join(["indexcache", "llama", *flags, "--", "llama-server", "-m", str(path)])
    return {
        "pattern": letters,
        "layers": len(letters),
        "full": letters.count("F"),
        "llama_cpp": command,
        "notes": notes,
    }


def _option_keys(search: SearchResult | None, keys: Mapping[str, Any]) -> dict[str, Any]:
    """What a search was measured with, such as its k, where the config says otherwise."""
    if search is None:
        return {}
    measured = search.identity.get("config", {})
    if (key := families.by_config(keys).top_k_key) in keys and "k" in search.identity:
        measured = {key: search.identity["k"]} | measured
    return {key: value for key, value in measured.items() if keys.get(key) != value}


def _report(family: Family, pattern: Pattern, option_keys: dict[str, Any], notes: list[str]) -> dict[str, Any]:
    config = pattern.to_config() | option_keys
    return {
        "pattern": str(pattern),
        "layers": len(pattern),
        "full": str(pattern).count("F"),
        "config": config,
        "python": f'indexcache.patch(model, "{pattern}", top_k={config[family.top_k_key]})'
        if family.is_dense
        else None,
        **engine_flags(family, config),
        "notes": notes,
    }


def _new_file(out: Path) -> Path:
    out = out / "config.json" if out.is_dir() else out
    if out.exists():
        raise FileExistsError(f"{out} already exists; --apply writes a new file")
    return require_writable_file(out)
