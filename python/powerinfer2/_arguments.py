"""Checks the types of arguments, and that their values can cross into native code."""

import numbers
import operator
import re
from collections.abc import Collection, Iterable
from decimal import Decimal
from typing import SupportsIndex

from .errors import ArgumentError

_LARGEST = 2**63 - 1
_SIZE = re.compile(r"\s*(\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})\s*(?:([kmgt])(i?b?)|b?)\s*", re.I)


def wrong_type(name: str, expected: str, value: object) -> TypeError:
    return TypeError(f"`{name}` must be {expected}, not {type(value).__name__}")


def integer(name: str, value: object, least: int = 0, most: int = _LARGEST) -> int:
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise wrong_type(name, "an integer", value)
    number = operator.index(value)
    if number < least:
        raise ArgumentError(f"`{name}` is {number}, but must be at least {least}")
    if number > most:
        raise ArgumentError(f"`{name}` is too large: it must be at most {most}")
    return number


def real(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise wrong_type(name, "a number", value)
    try:
        return float(value)
    except OverflowError:
        raise ArgumentError(f"`{name}` is too large") from None


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise wrong_type(name, "a string", value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(
            f"`{name}` has a lone surrogate at index {error.start}; decode it from UTF-8"
        ) from None
    return value


def choice(name: str, value: object, choices: Collection[str]) -> str:
    chosen = text(name, value)
    if chosen not in choices:
        raise ArgumentError(f"`{name}` is {chosen!r}; choose one of {', '.join(choices)}")
    return chosen


def token_ids(ids: object, vocabulary: int) -> list[int]:
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        raise wrong_type("ids", "a sequence of integers", ids)
    checked = [integer("ids", token, -_LARGEST) for token in ids]
    for token in checked:
        if not 0 <= token < vocabulary:
            raise ArgumentError(f"there is no token {token}: ids run from 0 to {vocabulary - 1}")
    return checked


def size(name: str, value: object) -> int:
    """Bytes. `G` and `GiB` are powers of 1024, as in `ulimit`; `GB` is a power of 1000."""
    if isinstance(value, str):
        match = _SIZE.fullmatch(value)
        if match is None:
            raise ArgumentError(f"`{name}` is {value!r}; write a size such as 400MiB or 1.5G")
        digits, prefix, suffix = match.groups(default="")
        base = 1000 if suffix.lower() == "b" else 1024
        value = int(Decimal(digits) * base ** " kmgt".index(prefix.lower() or " "))
    elif isinstance(value, float):
        if not 0 <= value <= _LARGEST:
            raise ArgumentError(f"`{name}` is {value}, but must be a number of bytes")
        value = int(value)
    return integer(name, value)
