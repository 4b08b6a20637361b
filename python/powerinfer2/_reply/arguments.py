"""Reads a call's arguments, in any notation, from text that may not have all arrived."""

import contextlib
import json
import operator
import re
import sys
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from ..errors import ArgumentError
from .dialects import GEMMA_QUOTE, Notation, Tags
from .patterns import literal, regex
from .shapes import Shape, Shapes
from .tools import Tool

_WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_WORD = re.compile("|".join(_WORDS))
_BLANK = re.compile(r"[ \t\r\n]*")
_QUOTE = literal(GEMMA_QUOTE)
_GEMMA_STRING = re.compile(f"{_QUOTE}(.*?){_QUOTE}", re.DOTALL)
_PYTHON_STRING = re.compile("|".join(rf"{q}(?:[^{q}\\]|\\.)*+{q}" for q in "'\""), re.DOTALL)
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|.)", re.DOTALL)
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f"} | {c: c for c in "\\'\""}
_BARE_KEY = re.compile(r"""[^\x00-\x20"'\\:=<>,{}()]+""")
_BRACKETS = {"[": "array", "{": "object"}
_KINDS = {bool: ["boolean"], int: ["integer", "number"], float: ["number"], type(None): ["null"]}
_RANGES: dict[str, Callable[[float, float], bool]] = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
    "multipleOf": lambda value, step: not step or Fraction(str(value)) % Fraction(str(step)) == 0,
}


def _finite(number: str) -> float:
    """JSON has no infinity, so a number such as `1e999` becomes the largest float."""
    return max(-sys.float_info.max, min(float(number), sys.float_info.max))


# `int` refuses `NaN` and `Infinity`, which Python would otherwise take for JSON.
_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=int)


class IncompleteError(Exception):
    """The text ends before the arguments do, or is not in their notation."""


class Cursor:
    """A place in a text."""

    def __init__(self, text: str, position: int) -> None:
        self.text, self.position = text, position

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self.text, self.position):
            self.position = match.end()
        return match

    def need(self, pattern: re.Pattern[str]) -> re.Match[str]:
        if not (match := self.take(pattern)):
            raise IncompleteError
        return match

    def takes_mark(self, mark: str) -> bool:
        """Passes any white space, and then `mark` if it is there."""
        self.take(_BLANK)
        is_there = self.text.startswith(mark, self.position)
        self.position += len(mark) * is_there
        return is_there

    def need_mark(self, mark: str) -> None:
        if not self.takes_mark(mark):
            raise IncompleteError
        self.take(_BLANK)


def read(cursor: Cursor, notation: Notation | Tags, tool: Tool) -> dict[str, Any]:
    """Arguments in tags have no end of their own, so more of them may be still to come."""
    try:
        if isinstance(notation, Tags):
            return _tagged(cursor, notation, tool)
        if notation is Notation.JSON:
            arguments = _json(cursor)
        elif notation is Notation.PYTHON:
            arguments = _members(cursor, "(=)", _PYTHON_STRING)
        else:
            arguments = _members(cursor, "{:}", _GEMMA_STRING)
    except (ValueError, RecursionError):
        raise IncompleteError from None
    if not isinstance(arguments, dict):
        raise IncompleteError
    return arguments


def _json(cursor: Cursor) -> Any:
    value, cursor.position = _DECODER.raw_decode(cursor.text, cursor.position)
    return value


def _listed(cursor: Cursor, opening: str, closing: str, read_one: Callable[[], None]) -> None:
    cursor.need_mark(opening)
    while not cursor.takes_mark(closing):
        read_one()
        cursor.takes_mark(",")


def _members(cursor: Cursor, marks: str, strings: re.Pattern[str]) -> dict[str, Any]:
    """`marks` are the opening bracket, what follows a key, and the closing bracket."""
    members = {}

    def read_one() -> None:
        quoted = cursor.take(strings)
        key = _unquoted(quoted) if quoted else cursor.need(_BARE_KEY)[0]
        cursor.need_mark(marks[1])
        members[key] = _value(cursor, strings)

    _listed(cursor, marks[0], marks[2], read_one)
    return members


def _value(cursor: Cursor, strings: re.Pattern[str]) -> Any:
    if quoted := cursor.take(strings):
        return _unquoted(quoted)
    if word := cursor.take(_WORD):
        return _WORDS[word[0]]
    if number := cursor.take(_NUMBER):
        return _DECODER.decode(number[0])
    if not cursor.text.startswith("[", cursor.position):
        return _members(cursor, "{:}", strings)
    items: list[Any] = []
    _listed(cursor, "[", "]", lambda: items.append(_value(cursor, strings)))
    return items


def _unquoted(quoted: re.Match[str]) -> str:
    def unescaped(escape: re.Match[str]) -> str:
        """As in Python, an unknown escape such as a regex's `\\d` keeps its backslash."""
        code = escape[1]
        return chr(int(code[1:], 16)) if len(code) > 1 else _ESCAPED.get(code, escape[0])

    return quoted[1] if quoted.re is _GEMMA_STRING else _ESCAPE.sub(unescaped, quoted[0][1:-1])


def _tagged(cursor: Cursor, tags: Tags, tool: Tool) -> dict[str, Any]:
    """The schema that was enforced says where a value ends, and the given one says its type."""
    head = re.compile(regex(tags.head, name="([^<>]+)"))
    arguments: dict[str, Any] = {}
    while match := cursor.take(head):
        key, possible = match[1], _shapes_of_member(match[1], tool)
        if _starts_container(cursor.text[cursor.position :], possible):
            cursor.take(_BLANK)
            arguments[key] = _json(cursor)
            cursor.need(re.compile(regex(f" {tags.closer}")))
            continue
        end = cursor.text.index(tags.closer, cursor.position)
        text = cursor.text[cursor.position : end].removesuffix(tags.padding)
        if tool.loosened_from:
            with contextlib.suppress(ArgumentError):  # The given schema may be malformed.
                possible = _shapes_of_member(key, tool.loosened_from)
        arguments[key], cursor.position = _typed(text, possible), end + len(tags.closer)
    return arguments


def _shapes_of_member(key: str, tool: Tool) -> list[Shape]:
    shapes = Shapes(tool)
    objects = [own for own in shapes.of(tool.parameters) if own["type"] == "object"]
    schemas = [own["properties"][key] for own in objects if key in own.get("properties", ())]
    others = [own.get("additionalProperties") or True for own in objects]
    return [shape for schema in schemas or others for shape in shapes.of(schema)]


def _starts_container(text: str, possible: list[Shape]) -> bool:
    kind = _BRACKETS.get(text.lstrip(" \t\r\n")[:1])
    return any(shape["type"] == kind for shape in possible)


def _typed(text: str, possible: list[Shape]) -> Any:
    """Only the schema can tell the string "12" from the number."""
    bare = text.strip()
    if _starts_container(text, possible):
        with contextlib.suppress(ValueError, RecursionError):
            return _DECODER.decode(bare)
    if bare not in _WORDS and not _NUMBER.fullmatch(bare):
        return text
    value = _WORDS[bare] if bare in _WORDS else _DECODER.decode(bare)
    may_be_text = any(
        own["type"] == "string" and own.get("const", text) == text for own in possible
    )
    return text if may_be_text and not any(_fits(value, own) for own in possible) else value


def _fits(value: Any, shape: Shape) -> bool:
    """Whether a number, a boolean or null has the `shape`."""
    if shape["type"] not in _KINDS[type(value)] or shape.get("const", value) != value:
        return False
    limits = [key for key in _RANGES if type(shape.get(key)) in (int, float)]
    return type(value) not in (int, float) or all(_RANGES[key](value, shape[key]) for key in limits)
