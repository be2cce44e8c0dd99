"""Finding the text in a record: the usual schemas for documents, chats and instructions."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

Message = dict[str, str]  # a role and a content
Document = str | list[Message]

_WHOLE = ("text", "content", "messages", "conversations", "conversation")  # fields that hold all of a document
_REQUESTS = ("instruction", "prompt", "question", "input")
_REPLIES = ("output", "completion", "response", "answer")
_CONTEXTS = ("input", "context")
_FIELDS = (*_WHOLE, *_REQUESTS, *_REPLIES, *_CONTEXTS, "system")

_ROLES = ("role", "from")  # the fields of a message
_CONTENTS = ("content", "value", "text")
_CALLS = ("tool_calls", "function_call")  # a message with one of these needs no content
_SPEAKERS = {"human": "user", "gpt": "assistant"}
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def document_of(record: Any, place: str, column: str | None = None) -> Document:
    """Empty if the record's text is. `place` names the record in errors, and `column` the field to take."""
    if not isinstance(record, dict):
        if column is None and isinstance(record, str | list):
            return _document(record, place)
        raise _no_text_field(place, [], column)

    fields = _folded(record)
    if column is None:
        values = [fields[name] for name in _WHOLE if name in fields]
    else:
        values = [record[name] for name in wanted_fields(list(record), column, place)]
    for value in values:
        if isinstance(value, str | list) and (document := _document(value, place)):
            return document if column is not None else _with_system(document, fields, place)
    if column is None and (exchange := _exchange(fields, place)) is not None:
        return exchange
    if values and all(isinstance(value, str | list | None) for value in values):
        return ""
    raise _no_text_field(place, record, column)


def wanted_fields(names: Sequence[str], column: str | None, place: str) -> list[str]:
    """Those of a record's fields that `document_of` looks at."""
    if column is not None and column in names:
        return [column]
    wanted = [name for name in names if _fold(name) in (_FIELDS if column is None else [_fold(column)])]
    if not wanted:
        raise _no_text_field(place, names, column)
    return wanted


def is_message(value: Any) -> bool:
    return isinstance(_first(_folded(value), _ROLES), str)


def mended(text: str) -> str:
    """Half an emoji, which JSON can hold and no tokenizer takes, becomes the replacement character."""
    return _SURROGATE.sub("\ufffd", text)


def _no_text_field(place: str, names: Iterable[str], column: str | None) -> ValueError:
    wanted = '"text", "messages" or other usual field' if column is None else f'"{column}" field'
    listed = ", ".join(f"{name!r:.40}" for name in list(names)[:12]) or "none"
    return ValueError(f"{place} has no {wanted} with text; name one with --text-column (its fields: {listed})")


def _document(value: str | list[Any], place: str) -> Document:
    if isinstance(value, str):
        return mended(value).strip()
    if all(isinstance(line, str) for line in value):
        return mended("\n".join(value)).strip()
    return _chat([_message(message, place) for message in value])


def _with_system(document: Document, fields: dict[str, Any], place: str) -> Document:
    """ShareGPT keeps a chat's system message beside it. One among the messages wins."""
    if isinstance(document, str) or document[0]["role"] == "system":
        return document
    return [*_turns(fields, "system", "system", place), *document]


def _turns(fields: dict[str, Any], role: str, name: str, place: str) -> list[Message]:
    value = fields.get(name)
    if isinstance(value, list) and all(map(is_message, value)):
        return [_message(message, place) for message in value]
    content = _content(value, f'{place}, "{name}",')
    return [{"role": role, "content": content}] if content else []


def _exchange(fields: dict[str, Any], place: str) -> Document | None:
    """A request and its reply, if the record has a field for each."""
    request, reply = _fullest(fields, _REQUESTS), _fullest(fields, _REPLIES)
    if request is None or reply is None:
        return None
    if (request, reply) == ("prompt", "completion") and all(isinstance(fields[x], str) for x in (request, reply)):
        return _document(fields[request] + fields[reply], place)  # a completion continues its prompt

    asked = _turns(fields, "user", request, place)
    contexts = [fields.get(name) for name in _CONTEXTS if name != request]
    for context in contexts:
        if asked and isinstance(context, str) and context.strip():
            asked[-1]["content"] += f"\n\n{mended(context)}"
    return _chat([*_turns(fields, "system", "system", place), *asked, *_turns(fields, "assistant", reply, place)])


def _chat(messages: list[Message]) -> list[Message]:
    return messages if any(message["content"].strip() for message in messages) else []


def _message(message: Any, place: str) -> Message:
    fields = _folded(message)
    role, name = _first(fields, _ROLES), _fullest(fields, _CONTENTS)
    if not isinstance(role, str) or (name is None and not _first(fields, _CALLS)):
        raise ValueError(f'{place} has a message without a "role" and a "content"')
    role = mended(_fold(role))
    return {"role": _SPEAKERS.get(role, role), "content": "" if name is None else _content(fields[name], place)}


def _content(value: Any, place: str) -> str:
    if isinstance(value, list):  # parts, of which only some may be text
        return "".join(_content(_folded(x).get("text") if isinstance(x, dict) else x, place) for x in value)
    if not isinstance(value, str | int | float | None):
        raise ValueError(f"{place} has a {type(value).__name__} in place of a message's text")
    return "" if value is None else mended(str(value))


def _fullest(fields: dict[str, Any], names: Sequence[str]) -> str | None:
    """The first of these fields that is not empty, or else the first that is there. Tables pad records with nulls."""
    present = [name for name in names if name in fields]
    return min(present, key=lambda name: fields[name] in (None, "", []), default=None)


def _first(fields: dict[str, Any], names: Sequence[str]) -> Any:
    return next((fields[name] for name in names if fields.get(name) is not None), None)


def _folded(record: Any) -> dict[str, Any]:
    return {_fold(name): value for name, value in record.items()} if isinstance(record, dict) else {}


def _fold(name: str) -> str:
    return name.strip().lower()
