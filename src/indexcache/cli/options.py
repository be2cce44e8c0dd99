"""Options that several commands share, and what they lead to."""

import argparse
import contextlib
import math
import sys
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import TYPE_CHECKING, Any

from indexcache.checkpoint.budget import parse_size
from indexcache.pattern import Pattern, placed
from indexcache.pattern.config import Layers
from indexcache.pattern.letters import is_auto
from indexcache.search_result import named_search

if TYPE_CHECKING:
    import torch


def at_least(minimum: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.strip().isdecimal() or int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be an integer of at least {minimum}, not {text!r}")
        return int(text)

    return parse


def amount(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number of at least 0, not {text!r}")


def share(text: str) -> Fraction:
    with contextlib.suppress(ValueError, ZeroDivisionError):
        value = Fraction(text.strip().removesuffix("%")) / (100 if text.strip().endswith("%") else 1)
        if 0 < value <= 1:
            return value
    raise argparse.ArgumentTypeError(f"must be a share above 0 and at most 1, such as 1/4, not {text!r}")


def size(text: str) -> int:
    try:
        return parse_size("it", text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be a size such as 512MiB or 20GiB, not {text!r}") from None


def add_pattern(parser: argparse.ArgumentParser, kinds: str = "letters, auto,") -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--pattern", metavar="P", help=f"{kinds} or a search's .json file (default: the config's)")
    group.add_argument("--freq", metavar="N", type=at_least(1), help="keep every Nth indexer, as index_topk_freq does")


def chosen_pattern(arguments: argparse.Namespace, keys: Mapping[str, Any]) -> Pattern | None:
    """The pattern that the options give for a config, if they give one. "auto" needs more than a config."""
    layers = Layers.of(keys)
    if search := named_search(arguments.pattern):
        return placed(layers.long(str(search.pattern)), layers)
    if arguments.pattern is not None and not is_auto(arguments.pattern):
        return Pattern(layers.long(str(Pattern(arguments.pattern))))
    if arguments.freq is not None:
        return Pattern.uniform(len(layers.lettered), arguments.freq, keys.get("index_skip_topk_offset", 2))
    return None


def add_questions(parser: argparse.ArgumentParser, default: int) -> None:
    parser.add_argument(
        "--questions",
        metavar="N",
        type=at_least(0),
        default=default,
        help="of the retrieval test, for each kind and length; 0 leaves it out (default: %(default)s)",
    )


def add_memory(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--memory", metavar="SIZE", type=size, default="2GiB", help="for activations; more go to disk (default: 2GiB)"
    )


def add_dtype(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dtype",
        choices=("auto", "bfloat16", "float32"),
        type=str.lower,
        default="auto",
        help="auto is bfloat16, but float32 on a CPU with no bfloat16 instructions",
    )


def chosen_dtype(arguments: argparse.Namespace, device: str = "cpu") -> "torch.dtype":
    import torch

    from indexcache.checkpoint.pretrained import fastest_dtype

    return fastest_dtype(torch.device(device)) if arguments.dtype == "auto" else getattr(torch, arguments.dtype)


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=str.lower, help="a torch device (default: the accelerator, if there is one)")


def add_backend(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", type=str.lower, help="cpu, triton, metal or reference (default: the fastest)")


def chosen_device(arguments: argparse.Namespace) -> "torch.device":
    import torch

    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = torch.device(arguments.device or accelerator or "cpu")
    if device.type not in ("cpu", accelerator and accelerator.type):
        raise ValueError(f"device {device} is not available to this torch")
    return device


def dtype_name(dtype: "torch.dtype") -> str:
    return str(dtype).removeprefix("torch.")


def quiet_transformers() -> None:
    """Leaves standard error to our own messages, and to progress bars on a terminal."""
    from indexcache.hf.compat import require_transformers

    require_transformers()
    from huggingface_hub.utils import logging as hub_logging
    from transformers.utils import logging

    logging.set_verbosity_error()
    hub_logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
