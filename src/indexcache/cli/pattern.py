"""Show a config's sharing pattern, and the flags that give it to vLLM and SGLang."""

import argparse
import json
import shlex
from pathlib import Path
from typing import Any

from indexcache import families
from indexcache.cli import options, text
from indexcache.files import read_json_object, replaced_file, user_path
from indexcache.pattern import Pattern, with_pattern
from indexcache.pattern.config import read_config, require_indexer
from indexcache.search_result import SearchResult, is_search_file


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a config.json, its model folder, or a search's result")
    options.add_pattern(parser)
    parser.add_argument(
        "--apply", metavar="FILE", type=user_path, help="write a copy of the config that has the pattern"
    )


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    source = user_path(arguments.config)
    if is_search_file(source):
        if arguments.apply or arguments.pattern or arguments.freq:
            raise ValueError(f"give the model as CONFIG, and the search as --pattern {arguments.config}")
        return _report(SearchResult.load(source).pattern, [])
    keys = read_config(source)
    require_indexer(keys)
    pattern = options.chosen_pattern(arguments, keys) or Pattern.from_config(keys)
    notes = [note] if (note := families.by_config(keys).note) else []
    if isinstance(stored := keys.get("indexer_types"), list) and len(stored) == len(pattern):
        absent = [str(i) for i, letter in enumerate(pattern) if letter == "F" and stored[i] == "shared"]
        if absent:
            raise ValueError(f"layer {absent[0]} is shared in this checkpoint and has no indexer weights to make it F")
    if arguments.apply is not None:
        _apply(source, pattern, arguments.apply)
        notes.append(f"Wrote {arguments.apply}.")
    return _report(pattern, notes)


def render(report: dict[str, Any]) -> str:
    return "\n".join(
        [report["pattern"], f"{text.kept(report['pattern'])} run", *report["notes"], "", *render_flags(report)]
    )


def engine_flags(pattern: Pattern) -> dict[str, str]:
    overrides = shlex.quote(json.dumps(pattern.to_config(), separators=(",", ":")))
    return {"vllm": f"--hf-overrides {overrides}", "sglang": f"--json-model-override-args {overrides}"}


def render_flags(report: dict[str, Any]) -> list[str]:
    return ["vLLM:", f"  {report['vllm']}", "", "SGLang:", f"  {report['sglang']}"]


def _report(pattern: Pattern, notes: list[str]) -> dict[str, Any]:
    counts = {"layers": len(pattern), "full": str(pattern).count("F")}
    return {"pattern": str(pattern), **counts, "config": pattern.to_config(), **engine_flags(pattern), "notes": notes}


def _apply(source: Path, pattern: Pattern, out: Path) -> None:
    out = out / "config.json" if out.is_dir() else out
    if out.exists():
        raise FileExistsError(f"{out} already exists; --apply writes a new file")
    config = with_pattern(read_json_object(source / "config.json" if source.is_dir() else source), pattern)
    with replaced_file(out) as scratch:
        scratch.write_text(json.dumps(config, indent=2) + "\n")
