"""Show a model's sharing pattern, and what gives it to vLLM, SGLang or llama.cpp."""

import argparse
import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from indexcache import families
from indexcache.cli import options, text
from indexcache.engines.llama_cpp import PlugInOptions
from indexcache.files import read_json_object, replaced_file, user_path
from indexcache.pattern import Pattern, with_pattern
from indexcache.pattern.config import read_config, require_indexer
from indexcache.pattern.gguf_file import ARCHITECTURES, GgufModel, is_gguf
from indexcache.search_result import SearchResult, is_search_file, named_search

_ENGINES = {"vllm": "vLLM", "sglang": "SGLang", "llama_cpp": "llama.cpp on a CPU"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a config.json, its folder, a GGUF, or a search's result")
    options.add_pattern(parser)
    parser.add_argument("--apply", metavar="FILE", type=user_path, help="write a copy of CONFIG that has the pattern")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    source = user_path(arguments.config)
    if is_gguf(source):
        return _run_on_gguf(GgufModel.read(source), arguments)
    if is_search_file(source):
        if arguments.apply or arguments.pattern or arguments.freq:
            raise ValueError(f"give the model as CONFIG, and the search as --pattern {arguments.config}")
        search = SearchResult.load(source)
        return _report(search.pattern, search.identity.get("config", {}), [])
    keys = read_config(source)
    require_indexer(keys)
    pattern = options.chosen_pattern(arguments, keys) or Pattern.from_config(keys)
    notes = [note] if (note := families.by_config(keys).note) else []
    if isinstance(stored := keys.get("indexer_types"), list) and len(stored) == len(pattern):
        absent = [str(i) for i, letter in enumerate(pattern) if letter == "F" and stored[i] == "shared"]
        if absent:
            raise ValueError(f"layer {absent[0]} is shared in this checkpoint and has no indexer weights to make it F")
    option_keys = _option_keys(named_search(arguments.pattern), keys)
    if arguments.apply is not None:
        _apply(source, pattern, option_keys, arguments.apply)
        notes.append(f"Wrote {arguments.apply}.")
    return _report(pattern, option_keys, notes)


def render(report: dict[str, Any]) -> str:
    uses = [f"\n{name}:\n  {report[key]}" for key, name in _ENGINES.items() if key in report]
    return "\n".join([report["pattern"], f"{text.kept(report['pattern'])} run", *report["notes"], *uses])


def engine_flags(config: dict[str, Any]) -> dict[str, str]:
    overrides = shlex.quote(json.dumps(config, separators=(",", ":")))
    return {"vllm": f"--hf-overrides {overrides}", "sglang": f"--json-model-override-args {overrides}"}


def _run_on_gguf(model: GgufModel, arguments: argparse.Namespace) -> dict[str, Any]:
    if not model.stored:
        raise ValueError(f"{model.parts[0]} is a {model.architecture!r} model, not one of {', '.join(ARCHITECTURES)}")
    chosen = PlugInOptions.of(arguments.pattern, arguments.freq, None)
    letters, path, notes = chosen.letters_for(model), model.parts[0], []
    if arguments.apply is None:
        model.require_served(letters)
    else:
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


def _report(pattern: Pattern, option_keys: dict[str, Any], notes: list[str]) -> dict[str, Any]:
    config = pattern.to_config() | option_keys
    counts = {"layers": len(pattern), "full": str(pattern).count("F")}
    return {"pattern": str(pattern), **counts, "config": config, **engine_flags(config), "notes": notes}


def _apply(source: Path, pattern: Pattern, option_keys: dict[str, Any], out: Path) -> None:
    out = out / "config.json" if out.is_dir() else out
    if out.exists():
        raise FileExistsError(f"{out} already exists; --apply writes a new file")
    config = with_pattern(read_json_object(source / "config.json" if source.is_dir() else source), pattern)
    (config.get("text_config") or config).update(option_keys)
    with replaced_file(out) as scratch:
        scratch.write_text(json.dumps(config, indent=2) + "\n")
