"""The `indexcache` command. Each subcommand's module imports torch only when it runs."""

import argparse
import importlib
import json
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from indexcache import __version__

# Each module has configure(parser), run(arguments) -> a report for --json, and render(report) -> text.
_COMMANDS = {
    "demo": "demo",
    "convert": "convert",
    "eval": "evaluate",
    "generate": "generate",
    "chat": "chat",
    "llama": "launch",
    "pattern": "pattern",
    "search": "search",
    "distill": "distill",
    "bench": "bench",
    "check": "check",
    "tune": "tune",
    "info": "info",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {_one_line(message)} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="indexcache", description="Fast, exact DeepSeek Sparse Attention with IndexCache.")
    parser.add_argument("--version", action="version", version=f"indexcache {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module_name in _COMMANDS.items():
        module = importlib.import_module(f"{__name__}.{module_name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.configure(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        command.set_defaults(module=module)
    arguments = parser.parse_args(argv)

    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            report = arguments.module.run(arguments)
        if report is None:  # a rank other than the first
            return 0
        print(json.dumps(report, indent=2, allow_nan=False) if arguments.json else arguments.module.render(report))
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("indexcache: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
        return 141
    except Exception as error:
        if os.environ.get("INDEXCACHE_DEBUG"):
            raise
        print(f"indexcache: error: {_describe(error)}", file=sys.stderr)
        return 1
    return 1 if report.get("failures") else 0


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return _one_line(f"{error.filename}: {error.strerror}")
    expected = isinstance(error, ValueError | TypeError | OSError | RuntimeError)
    return _one_line(str(error) if expected else f"{type(error).__name__}: {error}")


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    print(f"indexcache: warning: {_one_line(str(message))}", file=sys.stderr)


def _one_line(text: str) -> str:
    return " ".join(text.split())
