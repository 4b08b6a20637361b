"""JSON and server-sent events, made in pieces so that a long reply is never whole in memory."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from .fields import Json

_RAW_PIECE_CHARACTERS = 4096


@dataclass(frozen=True)
class Text:
    """A JSON string, in parts."""

    parts: Iterable[str]


@dataclass(frozen=True)
class Items:
    """A JSON list whose items are made as they are needed, and may hold these classes."""

    items: Iterable[object]


@dataclass(frozen=True)
class Raw:
    """A value that is JSON text already."""

    text: str


def encode(value: object) -> Iterator[str]:
    """As `json.dumps`. An iterator is a list of plain values, which is quicker than `Items`."""
    if isinstance(value, Text):
        yield '"'
        yield from (json.dumps(part)[1:-1] for part in value.parts)
        yield '"'
    elif isinstance(value, Raw):
        for start in range(0, len(value.text), _RAW_PIECE_CHARACTERS):
            yield value.text[start : start + _RAW_PIECE_CHARACTERS]
    elif isinstance(value, dict):
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            yield f"{', ' if index else ''}{json.dumps(key)}: "
            yield from encode(item)
        yield "}"
    elif isinstance(value, list | Items | Iterator):
        yield "["
        for index, item in enumerate(value.items if isinstance(value, Items) else value):
            yield ", " if index else ""
            yield from [json.dumps(item)] if isinstance(value, Iterator) else encode(item)
        yield "]"
    else:
        yield json.dumps(value)


def data_event(event: Json) -> str:
    """An event of OpenAI's chat and completions APIs."""
    return f"data: {json.dumps(event, default=list)}\n\n"


def named_event(name: str, fields: Json) -> Iterator[str]:
    """An event of the Responses API or of Anthropic's, which has its name as its `type` too."""
    yield f"event: {name}\ndata: "
    yield from encode({"type": name} | fields)
    yield "\n\n"
