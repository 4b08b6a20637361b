"""A request's body as JSON, and what parsing it will cost, which is known beforehand."""

import codecs
import json
from typing import Any

from .errors import ApiError

MAX_DEPTH = 512

# An upper bound on the bytes of the Python objects that each mark can stand for: a list with
# four slots, a dict with five, a dict's entry, half of a string's header, and a slot and a number.
_MARK_BYTES = {b"[": 96, b"{": 192, b":": 96, b'"': 40, b",": 48}
# A tool also gets a schema or a grammar for its calls.
_MARK_BYTES[b'"name"'] = 512
# No JSON is denser than `[[[]]]`, however many marks its strings hold.
_DENSEST_BYTES_PER_BYTE = 48
# Messages and tools are copied once on their way to the template.
_OBJECT_COPIES = 2
# Text exists as the decoded body and as parsed strings, and later joined and encoded again.
_TEXT_COPIES = 3
# One emoji makes Python keep every character of its string in four bytes.
_WIDE_CHARACTER_BYTES = 4

MOST_PARSED_BYTES_PER_BYTE = (
    _OBJECT_COPIES * _DENSEST_BYTES_PER_BYTE + _TEXT_COPIES * _WIDE_CHARACTER_BYTES
)


def _refuse(constant: str) -> None:
    raise ValueError(constant)


DECODER = json.JSONDecoder(parse_constant=_refuse)
"""Refuses `NaN` and `Infinity`, which are not JSON."""


def parsed_bytes(body: bytes) -> int:
    """An upper bound on the memory that parsing and checking `body` takes.

    Marks inside strings count too, because the arguments of a tool call are JSON in a string.
    """
    width = 1 if body.isascii() and b"\\u" not in body else _WIDE_CHARACTER_BYTES
    objects = sum(size * body.count(mark) for mark, size in _MARK_BYTES.items())
    objects = min(objects, _DENSEST_BYTES_PER_BYTE * len(body))
    return _TEXT_COPIES * width * len(body) + _OBJECT_COPIES * objects


def parse(body: bytes) -> Any:
    try:
        value = DECODER.decode(_text(body))
        if not _is_too_deep(value):
            return value
    except RecursionError:
        pass
    except UnicodeDecodeError as error:
        raise ApiError(f"the body is not valid JSON in UTF-8: see byte {error.start}") from None
    except json.JSONDecodeError as error:
        raise ApiError(f"the body is not valid JSON in UTF-8: {error}") from None
    except ValueError:
        raise ApiError("the body is not valid JSON: a number is infinite or too long") from None
    raise ApiError(f"the body is nested more than {MAX_DEPTH} deep; flatten it")


def _text(body: bytes) -> str:
    is_utf_16 = body.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return body.decode("utf-16" if is_utf_16 else "utf-8-sig")


def _is_too_deep(value: object) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        members = (parent.values() if isinstance(parent, dict) else parent for parent in level)
        level = [item for items in members for item in items if isinstance(item, dict | list)]
        if not level:
            return False
    return True
