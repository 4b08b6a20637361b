"""Measures values as printing or comparing them would: a shared part counts each time it occurs."""

from collections.abc import Callable, ItemsView, KeysView, Mapping, ValuesView
from dataclasses import dataclass
from json.encoder import encode_basestring_ascii
from types import BuiltinMethodType, MethodType
from typing import Any

from jinja2.runtime import Macro
from jinja2.utils import Namespace

from .meter import Meter, OverLimitError, character_bytes

CHARACTERS_SCANNED_PER_STEP = 128

# Messages may be nested 64 deep. Python hashes nested tuples with no check of its own stack.
_MAX_DEPTH = 100
_ESCAPED_WINDOW = 16 << 10
# What `repr` and `json.dumps` hold for each value until they join their pieces.
_PIECE_BYTES = 96


@dataclass(slots=True)
class Size:
    characters: int = 0
    """An upper bound on the length of its `repr`, and of its JSON without indentation."""
    values: int = 0
    levels: int = 0
    """The sum of the depths of its values, which is how often JSON repeats its indentation."""
    character_bytes: int = 1

    @property
    def bytes(self) -> int:
        """The memory that printing takes: the pieces, and then their join."""
        return 2 * self.characters * self.character_bytes + _PIECE_BYTES * self.values


def printed_size(meter: Meter, value: object) -> Size:
    size = Size()
    _add(size, meter, value, 0, _escaped_length)
    return size


def text_size(meter: Meter, value: object) -> Size:
    """The size of `str(value)`, which leaves a string as it is."""
    if isinstance(value, str):
        return Size(len(value), 1, 0, character_bytes(value))
    return printed_size(meter, value)


def charge_visit(meter: Meter, value: object) -> None:
    """Charges the steps of comparing or hashing all of `value`."""
    _add(Size(), meter, value, 0, len)


def _escaped_length(text: str) -> int:
    if len(text) <= _ESCAPED_WINDOW:
        return len(encode_basestring_ascii(text)) + text.count("'")
    starts = range(0, len(text), _ESCAPED_WINDOW)
    return sum(_escaped_length(text[start : start + _ESCAPED_WINDOW]) for start in starts)


def _add(size: Size, meter: Meter, value: Any, depth: int, length: Callable[[str], int]) -> None:
    size.values += 1
    size.levels += depth
    size.characters += 4  # Brackets or quotes, and a separator.
    if isinstance(value, str):
        meter.spend(2 + len(value) // CHARACTERS_SCANNED_PER_STEP)
        size.characters += length(value)
        if not value.isascii():
            size.character_bytes = 4
        return
    meter.spend(2)
    if depth > _MAX_DEPTH:
        raise OverLimitError(f"nests values more than {_MAX_DEPTH} deep")
    if isinstance(value, int):
        size.characters += 5 + value.bit_length() // 3
    elif isinstance(value, (dict, Mapping)):
        for key, item in value.items():
            _add(size, meter, key, depth + 1, length)
            _add(size, meter, item, depth + 1, length)
    elif isinstance(value, (list, tuple, range, KeysView, ValuesView, ItemsView)):
        for item in value:
            _add(size, meter, item, depth + 1, length)
    elif isinstance(value, Namespace):
        _add(size, meter, value._Namespace__attrs, depth + 1, length)
    elif isinstance(value, (MethodType, BuiltinMethodType)):
        _add(size, meter, value.__self__, depth + 1, length)
    else:  # A float, none, or an object that prints as its type or its name.
        size.characters += 64 + (len(value.name) if isinstance(value, Macro) else 0)
