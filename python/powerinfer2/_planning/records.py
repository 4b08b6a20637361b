"""Reads JSON into frozen dataclasses, checking every value against its annotation."""

import dataclasses
import functools
import json
import math
import types
import typing
from typing import Any, Literal, TypeVar

_Record = TypeVar("_Record")
_LARGEST = 2**62
_MOST_ITEMS = 4096
_MOST_CHARACTERS = 1 << 20


class RecordError(ValueError):
    """Says which field is wrong. The caller adds the file and the way out."""


def require(sound: bool, complaint: str) -> None:
    if not sound:
        raise RecordError(complaint)


def to_json(record: Any, version: int) -> str:
    """One line for each top-level field, unless it has records of its own."""
    fields = {"version": version} | dataclasses.asdict(record)

    def spell(value: object) -> str:
        nested = isinstance(value, tuple) and any(isinstance(item, dict) for item in value)
        return json.dumps(value, indent=2 if nested else None).replace("\n", "\n  ")

    return "{\n" + ",\n".join(f'  "{k}": {spell(v)}' for k, v in fields.items()) + "\n}\n"


def from_json(kind: type[_Record], text: str, version: int) -> _Record:
    require(len(text) <= _MOST_CHARACTERS, "it is far too long")
    try:
        fields = json.loads(text.encode())
    except (ValueError, RecursionError) as error:
        raise RecordError(f"it is not valid JSON ({error})") from None
    require(isinstance(fields, dict) and "version" in fields, "it has no `version`")
    found = fields.pop("version")
    require(
        type(found) is int and found == version,
        f"it has version {_brief(found)}, and this powerinfer2 reads version {version}",
    )
    return build(kind, fields)


def build(kind: type[_Record], fields: object) -> _Record:
    return typing.cast(_Record, _checked(kind, fields, ""))


def check_fields(record: Any, prefix: str = "") -> None:
    """Checks a record that was made in Python. Its lists become tuples."""
    for name, kind in _annotations(record.__class__).items():
        object.__setattr__(record, name, _checked(kind, getattr(record, name), prefix + name))


@functools.cache
def _annotations(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind)


def _brief(value: object) -> str:
    spelled = repr(value)
    return spelled if len(spelled) <= 40 else f"{spelled[:37]}..."


def _checked(kind: Any, value: Any, name: str) -> Any:
    """No number in a record is negative."""

    def expect(sound: bool, what: str) -> None:
        if not sound:
            raise RecordError(f"`{name}` is {_brief(value)}, but must be {what}")

    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _checked(parts[0], value, name)
    if origin is tuple:
        expect(isinstance(value, list | tuple) and len(value) <= _MOST_ITEMS, "a short list")
        kinds = parts[:1] * len(value) if parts[-1] is ... else parts
        expect(len(value) == len(kinds), f"a list of {len(kinds)}")
        return tuple(_checked(k, value[i], f"{name}[{i}]") for i, k in enumerate(kinds))
    if origin is Literal:
        expect(value in parts, f"one of {', '.join(parts)}")
    elif kind is int:
        expect(type(value) is int and 0 <= value <= _LARGEST, "a whole number, 0 or more")
    elif kind is float:
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        expect(is_number and 0 <= value < 1e30 and math.isfinite(value), "a number, 0 or more")
    elif kind is str:
        expect(isinstance(value, str) and value == value.encode(errors="ignore").decode(), "text")
    elif kind is bool:
        expect(isinstance(value, bool), "true or false")
    else:
        if type(value) is kind:
            return value
        expect(isinstance(value, dict), "an object")
        wanted, prefix = _annotations(kind), f"{name}." if name else ""
        for key in value:
            require(key in wanted, f"it has an unknown field {_brief(prefix + key)}")
        for field in dataclasses.fields(kind):
            is_optional = field.default is not dataclasses.MISSING
            require(is_optional or field.name in value, f"it lacks `{prefix}{field.name}`")
        return kind(**{key: _checked(wanted[key], value[key], prefix + key) for key in value})
    return value
