"""Reads the public surface of the installed indexcache as plain data.

Run as a script under a release, it prints that release's file in surfaces/.
"""

import argparse
import contextlib
import importlib
import inspect
import io
import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch

import indexcache
import indexcache.testing
from indexcache.cli import main

DROP_INS = {
    "deep_gemm": ["fp8_mqa_logits", "fp8_paged_mqa_logits", "get_paged_mqa_logits_metadata"],
    "flash_mla": ["flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"],
}
OPS = ["causal_ends", "index_scores", "select", "sparse_attention", "topk", "write_cache"]
# Under these keys, a report's own keys are data, such as the names of contenders.
_OPEN_ENDED = {"seconds", "errors", "skipped", "figures", "peak_bytes", "costs", "kernels"}


def signatures():
    """For each public callable, its parameters as [name, kind, default]."""
    found = {name: getattr(indexcache, name) for name in indexcache.__all__}
    found |= {f"testing.{name}": getattr(indexcache.testing, name) for name in indexcache.testing.__all__}
    for name, value in list(found.items()):
        if inspect.isclass(value):
            methods = inspect.getmembers(value, inspect.isroutine)
            found |= {f"{name}.{key}": method for key, method in methods if not key.startswith("_")}
    del found["Trace"]  # only `record` and `Trace.load` make one
    for module, names in DROP_INS.items():
        engine = importlib.import_module(f"indexcache.engines.{module}")
        found |= {f"{module}.{name}": getattr(engine, name) for name in names}
    return {
        name: [[x.name, x.kind.name, None if x.default is x.empty else repr(x.default)] for x in parameters]
        for name, value in found.items()
        for parameters in [inspect.signature(value).parameters.values()]
    }


def schemas():
    """Exported graphs call the registered ops."""
    return {name: str(getattr(torch.ops.indexcache, name).default._schema) for name in OPS}


def flags():
    """For each command, each argument's count of values, default and choices."""
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit) as parse:
        with contextlib.suppress(SystemExit):
            main([])
        commands = parse.call_args.args[0]._subparsers._group_actions[0].choices
    return {
        name: {
            (action.option_strings or [action.metavar])[-1]: {
                "nargs": action.nargs,
                "required": action.required,
                "default": str(action.default),
                "choices": list(action.choices or ()),
            }
            for action in parser._actions
        }
        for name, parser in commands.items()
    }


def json_keys(source, model, folder):
    """For each command, the path of every key that it prints under --json."""
    text, small = Path(__file__), ["--dtype", "float32", "--tokens", 48, "--held-out", 1]
    commands = {
        "demo": ["--source", source, "--tokens", 300, "--dtype", "float32"],
        "convert": [source, folder / "converted"],
        "eval": [model, "--text", text, "--max-tokens", 100, "--questions", 1],
        "generate": [model, "--max-new-tokens", 2],
        "pattern": [model],
        "search": [model, *small, "--samples", 1, "--out", folder / "search.json"],
        "distill": [model, folder / "distilled", *small, "--steps", 1],
        "eval dense": [source, "--top-k", 16, "--text", text, "--max-tokens", 100, "--questions", 0],
        "generate dense": [source, "--top-k", 16, "--max-new-tokens", 2],
        "search dense": [source, "--top-k", 16, *small, "--samples", 1, "--out", folder / "dense.json"],
        "bench": ["--quick", "--only", "topk"],
        "check": ["--only", "left_padding"],
        "info": [],
    }
    found = {}
    with mock.patch.dict("os.environ", XDG_CACHE_HOME=str(folder)):
        for name, arguments in commands.items():
            with contextlib.redirect_stdout(io.StringIO()) as out:
                assert main([name.split()[0], *map(str, arguments), "--json"]) == 0
            found[name] = sorted(set(_paths(json.loads(out.getvalue()))))
    return found


def _paths(value, prefix=""):
    if isinstance(value, list):
        for item in value:
            yield from _paths(item, prefix)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield prefix + key
            if key not in _OPEN_ENDED:
                yield from _paths(item, f"{prefix}{key}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        keys = json_keys(*sys.argv[1:], Path(scratch))
    json.dump({"signatures": signatures(), "schemas": schemas(), "flags": flags(), "json": keys}, sys.stdout)
