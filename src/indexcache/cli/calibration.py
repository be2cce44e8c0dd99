"""What `search` and `distill` share: their text, their model, and torchrun."""

import argparse
import contextlib
import datetime
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from indexcache.calibrate import data
from indexcache.calibrate.corpus import read_documents
from indexcache.cli import corpus, options
from indexcache.cli import model_options as models
from indexcache.sample import sample_text

_RANK_TIMEOUT = datetime.timedelta(days=7)  # a rank with one sample fewer waits for a whole sweep of a big model


@dataclass(frozen=True)
class Job:
    model: Any
    tokenizer: Any
    samples: list[Any]
    held_out: list[Any]
    report: dict[str, Any]
    is_first_rank: bool


def configure(parser: argparse.ArgumentParser) -> None:
    count = options.at_least(1)
    corpus.configure(parser, default="Python's help")
    parser.add_argument("--held-out-text", metavar="FILE", nargs="+", help="(default: the last fifth of the text)")
    parser.add_argument("--held-out", metavar="N", type=count, default=6, help="samples for the final figures")
    parser.add_argument("--tokens", metavar="N", type=options.at_least(2), help="in a sample (default: 8 times k)")


def sample_length(arguments: argparse.Namespace, described: models.Description) -> int:
    length = arguments.tokens or described.default_context
    if length <= described.dense_length:
        raise ValueError(
            f"--tokens must be over {described.dense_length}: "
            f"with k={described.top_k}, shorter samples select every key"
        )
    return length


@contextlib.contextmanager
def job(arguments: argparse.Namespace, samples: int) -> Iterator[Job]:
    """`samples` is the most that all the ranks together want."""
    documents = corpus.read(arguments)
    others = read_documents(arguments.held_out_text, arguments.text_column) if arguments.held_out_text else None
    if arguments.text_column is not None and documents is None and others is None:
        raise ValueError("--text-column needs --text or --dataset")

    import torch

    with _ranks(arguments) as rank:
        described = models.describe(arguments)
        length, tokenizer = sample_length(arguments, described), described.tokenizer
        described.warn_if_too_long("--tokens", length)
        content = sample_text() if documents is None else data.joined(documents, tokenizer)
        splits = [(content[:cut], content[cut:]) for cut in (len(content) * 4 // 5, len(content) // 2)]
        for first, rest in splits if others is None else [(content, data.joined(others, tokenizer))]:
            runs = data.windows(first, tokenizer, length, samples)
            if unseen := data.windows(rest, tokenizer, length, arguments.held_out):
                break
        if not (runs and unseen):
            raise ValueError(f"the text is too short for a sample of {length} tokens and one to hold out; see --tokens")

        model, report = models.load_patched(arguments, described)
        parts = data.spread(runs, samples), data.spread(unseen, arguments.held_out)
        seen, held_out = ([torch.tensor([run]) for run in part] for part in parts)
        yield Job(model, tokenizer, seen, held_out, report | _text_names(arguments), rank == 0)


def _text_names(arguments: argparse.Namespace) -> dict[str, str]:
    name = arguments.dataset or ", ".join(arguments.text or ["Python's built-in help"])
    return {"text": name, "held_out_text": ", ".join(arguments.held_out_text or [f"a later part of {name}"])}


@contextlib.contextmanager
def _ranks(arguments: argparse.Namespace) -> Iterator[int]:
    """Joins the group that torchrun describes, if there is one."""
    import torch
    import torch.distributed as dist

    if not dist.is_available() or int(os.environ.get("WORLD_SIZE", 1)) == 1 or "RANK" not in os.environ:
        yield 0
        return
    if on_cuda := options.chosen_device(arguments).type == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    dist.init_process_group("nccl" if on_cuda else "gloo", timeout=_RANK_TIMEOUT)
    try:
        yield dist.get_rank()
    finally:
        dist.destroy_process_group()
