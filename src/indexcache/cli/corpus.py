"""The text that a command measures or trains on: its options, and reading it."""

import argparse

from indexcache.calibrate import corpus
from indexcache.calibrate.corpus.records import Document

_FORMATS = "plain text, JSON, JSON Lines or Parquet"


def configure(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    """With a `default`, which describes the text that is otherwise used, --text takes any number of files."""
    source = parser.add_mutually_exclusive_group(required=default is None)
    if default is None:
        source.add_argument("--text", metavar="FILE", help=f"a file or folder of {_FORMATS}")
    else:
        source.add_argument(
            "--text", metavar="FILE", nargs="+", help=f"files or folders of {_FORMATS} (default: {default})"
        )
    source.add_argument("--dataset", metavar="NAME[:CONFIG]", help="a Hugging Face dataset; needs the datasets extra")
    parser.add_argument("--text-column", metavar="NAME", help="the field that has each record's text or messages")


def read(arguments: argparse.Namespace, *, strip: bool = True) -> list[Document] | None:
    """The documents that --text or --dataset names, if either is given."""
    if arguments.dataset is not None:
        return corpus.read_dataset(arguments.dataset, arguments.text_column)
    if arguments.text is None:
        return None
    paths = [arguments.text] if isinstance(arguments.text, str) else arguments.text
    return corpus.read_documents(paths, arguments.text_column, strip=strip)
