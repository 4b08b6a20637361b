"""Checks the types of arguments, and that their values can cross into native code."""

import math
import numbers
import operator
import os
import re
from collections.abc import Collection, Iterable
from decimal import Decimal
from itertools import groupby, islice
from pathlib import Path
from typing import SupportsIndex

from .errors import ArgumentError

PathLike = str | os.PathLike[str]

_MOST_CORES = 4096
_LARGEST = 2**63 - 1
_SURROGATE = re.compile("[\ud800-\udfff]")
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
    if not value.isascii() and (surrogate := _SURROGATE.search(value)):
        raise ArgumentError(
            f"`{name}` has a lone surrogate at index {surrogate.start()}; decode it from UTF-8"
        )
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


def spell_size(count: int, *, up: bool = False) -> str:
    """As `size` reads it. It rounds `up` for a size that has to be enough."""
    for unit, shift, digits in (("GiB", 30, 2), ("MiB", 20, 0), ("KiB", 10, 0)):
        if count >= (1 if digits else 10) << shift or (shift == 10 and count >= 1 << shift):
            steps = (math.ceil if up else round)(count * 10**digits / (1 << shift))
            return f"{steps / 10**digits:g} {unit}"
    return f"{count} B"


def path(name: str, value: object) -> Path:
    spelled = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(spelled, str):
        raise wrong_type(name, "a string or a path", value)
    if not spelled or re.search("[\0\ud800-\udc7f\udd00-\udfff]", spelled):
        raise ArgumentError(f"`{name}` is {spelled!r}, which is not a path")
    return Path(os.path.expanduser(spelled))  # noqa: PTH111 - `Path`'s raises on an unknown user.


def cores(value: object) -> int | tuple[int, ...]:
    """A count, or ids."""
    if isinstance(value, str | bytes):
        raise wrong_type("cores", "a count or a list of ids", value)
    if not isinstance(value, Iterable):
        return integer("cores", value, 1)
    if not (ids := {integer("cores", core) for core in islice(value, _MOST_CORES)}):
        raise ArgumentError("`cores` is empty, but must name at least one core")
    return tuple(sorted(ids))


def parse_cores(spelled: str) -> int | list[int]:
    """A bare number is a count. Ids are listed as for `taskset`, and a single one as `3,`."""
    if re.fullmatch(r"\s*\d{1,4}\s*", spelled, re.ASCII):
        return int(spelled)
    parts = spelled.strip().removesuffix(",").split(",")
    ranges = [re.fullmatch(r"\s*(\d{1,4})(?:-(\d{1,4}))?\s*", part, re.ASCII) for part in parts]
    ends = [(int(match[1]), int(match[2] or match[1])) for match in ranges if match]
    if len(ends) < len(parts) or any(first > last for first, last in ends):
        raise ArgumentError(f"`cores` is {spelled!r}; give a count, or ids such as 0-3,7")
    return [core for first, last in ends for core in range(first, last + 1)]


def spell_cores(ids: Iterable[int]) -> str:
    runs = groupby(enumerate(sorted(ids)), key=lambda pair: pair[1] - pair[0])
    lists = [[core for _, core in run] for _, run in runs]
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in lists)
