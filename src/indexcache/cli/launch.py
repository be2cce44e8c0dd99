"""Run a llama.cpp program, such as llama-server, with our kernels and IndexCache."""

import argparse
import itertools
import mmap
import os
import shlex
import shutil
import signal
import sys
import warnings
from pathlib import Path
from typing import Any

from indexcache.cli import options
from indexcache.engines import llama_cpp
from indexcache.pattern.gguf_file import is_gguf

_LOADER_VARIABLE = "GGML_BACKEND_PATH"


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_pattern(parser, "letters, auto, the original model's name,")
    parser.add_argument(
        "--top-k",
        metavar="K",
        type=options.at_least(1),
        help="keys for a query (default: the file's). A dense model needs it or a pattern, and is then approximated",
    )
    parser.add_argument(
        "command",
        metavar="-- PROGRAM ...",
        nargs=argparse.REMAINDER,
        help="the program and its own arguments; with none, prints the variables that load the plug-in",
    )


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    chosen = llama_cpp.PlugInOptions.of(arguments.pattern, arguments.freq, arguments.top_k)
    loading = _loading(llama_cpp.plug_in_path())
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        return {"environment": loading | chosen.for_model(None).variables()}

    if (program := shutil.which(command[0])) is None:
        raise ValueError(f"{command[0]} is not a program on the PATH")
    if _has_ggml_inside(Path(program)):
        warnings.warn(
            f"{program} has ggml linked in, where no plug-in reaches; build it with -DBUILD_SHARED_LIBS=ON",
            stacklevel=1,
        )
    model = _model_in(command)
    variables = loading | chosen.for_model(model if model and is_gguf(Path(model)) else None).variables()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that
    os.execve(program, command, os.environ | variables)


def render(report: dict[str, Any]) -> str:
    return "\n".join(f"export {name}={shlex.quote(value)}" for name, value in report["environment"].items())


def _loading(plug_in: Path) -> dict[str, str]:
    """Many builds never read ggml's own variable, and it may be taken. So the plug-in is also preloaded."""
    variables = {} if os.environ.get(_LOADER_VARIABLE) else {_LOADER_VARIABLE: str(plug_in)}
    if sys.platform != "linux":
        return variables

    def with_entry(name: str, entry: object) -> dict[str, str]:
        return {name: ":".join(filter(None, [os.environ.get(name), str(entry)]))}

    if " " in str(plug_in):  # which would end an entry of LD_PRELOAD
        return variables | with_entry("LD_PRELOAD", plug_in.name) | with_entry("LD_LIBRARY_PATH", plug_in.parent)
    return variables | with_entry("LD_PRELOAD", plug_in)


def _has_ggml_inside(program: Path) -> bool:
    """ggml's loader has this message, which a program that is linked to a shared ggml does not."""
    if not os.access(program, os.R_OK) or not program.stat().st_size:
        return False
    with program.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        return contents.find(b"failed to find ggml_backend_init") >= 0


def _model_in(command: list[str]) -> str | None:
    named = [value for flag, value in itertools.pairwise(command) if flag in ("-m", "--model")]
    return named[-1] if named else os.environ.get("LLAMA_ARG_MODEL")
