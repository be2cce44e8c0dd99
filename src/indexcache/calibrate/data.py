"""Documents as tokens, and samples of those."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from indexcache.calibrate.corpus.records import Document
from indexcache.protocols import Tokenizer

_CHARACTERS_PER_TOKEN = 16  # above any tokenizer's average
_PIECE = 1 << 16  # characters tokenised at a time: a tokenizer works in some 200 bytes for each
_REACH = 1024  # characters, beyond which the text has no effect on a token
_T = TypeVar("_T")


def joined(documents: list[Document], tokenizer: Tokenizer) -> str:
    return (tokenizer.eos_token or "\n\n").join(_rendered(document, tokenizer) for document in documents)


def tokenized(text: str, tokenizer: Tokenizer) -> Sequence[int]:
    """The ids of `tokenizer(text)`, found a piece at a time and held in four bytes each."""
    bare, marked = tokenizer("a", add_special_tokens=False).input_ids, tokenizer("a").input_ids
    start = next(i for i in range(len(marked) + 1) if marked[i : i + len(bare)] == bare)
    tokens = array("i", marked[:start])
    for piece in _token_pieces(text, tokenizer):
        tokens.extend(piece)
    tokens.extend(marked[start + len(bare) :])
    return tokens


def windows(text: str, tokenizer: Tokenizer, length: int, count: int) -> list[list[int]]:
    """Runs of `length` tokens, in order. From a long text, only about enough for `count` runs is tokenised."""
    size = length * _CHARACTERS_PER_TOKEN
    pieces = (
        [text] if len(text) <= count * size else [text[i : i + size] for i in spread(range(len(text) - size), count)]
    )
    lead = [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]
    runs, step = [], length - len(lead)
    for piece in pieces:
        tokens = [token for part in _token_pieces(piece, tokenizer) for token in part]
        runs += [lead + tokens[start : start + step] for start in range(0, len(tokens) - step + 1, step)]
    return runs


def spread(items: Sequence[_T], count: int) -> list[_T]:
    """Up to `count` items, evenly spaced from the first."""
    count = min(count, len(items))
    return [items[i * len(items) // count] for i in range(count)]


def _token_pieces(text: str, tokenizer: Tokenizer) -> Iterator[list[int]]:
    """The text's tokens in order, without the special ones that a tokenizer adds."""

    def encode(start: int, stop: int) -> list[int]:
        return tokenizer(text[max(0, start) : stop], add_special_tokens=False, verbose=False).input_ids

    start = 0
    while start < len(text):
        stop = len(text) if start + _PIECE >= len(text) else _cut(encode, start + _PIECE)
        # A piece is tokenised after the text before it, since some tokenizers treat a beginning differently.
        before, tokens = encode(start - _REACH, start), encode(start - _REACH, stop)
        yield tokens[len(before) :] if tokens[: len(before)] == before else encode(start, stop)
        start = stop


def _cut(encode: Callable[[int, int], list[int]], first: int) -> int:
    """A place from `first` on, such that the text after it changes no token before it. Failing that, `first`."""
    for place in range(first, first + _REACH):
        before = encode(place - _REACH, place)
        if encode(place - _REACH, place + _REACH)[: len(before)] == before:
            return place
    return first


def _rendered(document: Document, tokenizer: Tokenizer) -> str:
    if isinstance(document, str):
        return document
    if tokenizer.chat_template:
        return tokenizer.apply_chat_template(document, tokenize=False)
    return "\n\n".join(f"{message['role']}: {message['content']}" for message in document)
