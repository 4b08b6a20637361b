"""Takes the fields of a JSON object one by one, and names the field in every complaint."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from .errors import ApiError

Json = dict[str, Any]
_Value = TypeVar("_Value")

_TYPE_NAMES = {
    str: "a string",
    bool: "true or false",
    int: "an integer",
    float: "a number",
    dict: "an object",
    list: "a list",
}


class Fields:
    """An object whose fields are taken one by one. `null` counts as absent."""

    def __init__(self, value: object, path: str = "") -> None:
        if not isinstance(value, Mapping):
            raise ApiError(f"`{path or 'the body'}` must be an object", path or None)
        self.left = {key: item for key, item in value.items() if item is not None}
        """The fields that have not been taken."""
        self.path = path

    def name(self, key: str) -> str:
        """A field's path from the top of the body, such as `messages[0].role`."""
        return f"{self.path}.{key}" if self.path else key

    def complaint(self, key: str, fault: str) -> ApiError:
        return ApiError(f"`{self.name(key)}` {fault}", self.name(key))

    def take(self, key: str, kind: type[_Value]) -> _Value | None:
        if (value := self.left.pop(key, None)) is not None and type(value) is not kind:
            raise self.complaint(key, f"must be {_TYPE_NAMES[kind]}")
        return value

    def need(self, key: str, kind: type[_Value]) -> _Value:
        if (value := self.take(key, kind)) is None:
            raise self.complaint(key, "is missing")
        return value

    def take_integer(self, key: str, least: int, most: int | None = None) -> int | None:
        value = self.take(key, int)
        if value is not None and value < least:
            raise self.complaint(key, f"is {value}, but must be at least {least}")
        if value is not None and most is not None and value > most:
            raise self.complaint(key, f"is too large: it must be at most {most}")
        return value

    def take_number(self, key: str) -> float | None:
        return self.take(key, int if type(self.left.get(key)) is int else float)

    def take_word(self, key: str, words: Iterable[str]) -> str | None:
        if (word := self.take(key, str)) is not None and word not in words:
            raise self.complaint(key, f"must be one of {', '.join(words)}")
        return word

    def take_object(self, key: str) -> "Fields":
        """An absent object gives no fields."""
        return Fields(self.take(key, dict) or {}, self.name(key))

    def need_object(self, key: str) -> "Fields":
        return Fields(self.need(key, dict), self.name(key))

    def take_objects(self, key: str) -> Iterator["Fields"]:
        """The objects of a list. An absent list gives none."""
        items, name = self.take(key, list) or [], self.name(key)
        return (Fields(item, f"{name}[{index}]") for index, item in enumerate(items))

    def take_text(self, key: str) -> str | None:
        """A string, or a list of text parts, which are joined by line breaks."""
        if isinstance(self.left.get(key), list):
            return "\n".join(part.text() for part in self.take_objects(key))
        return self.take(key, str)

    def need_text(self, key: str) -> str:
        if (text := self.take_text(key)) is None:
            raise self.complaint(key, "is missing")
        return text

    def text(self) -> str:
        """The text of this object, which is a part of a message's content in any of the APIs."""
        kind = self.need("type", str)
        if kind == "refusal":
            return self.need("refusal", str)
        if kind not in ("text", "input_text", "output_text", "reasoning_text", "summary_text"):
            fault = f"is of the type {kind!r}, but only text is supported"
            raise ApiError(f"`{self.path}` {fault}", self.path)
        return self.need("text", str)

    def discard(self, keys: Iterable[str]) -> None:
        for key in keys:
            self.left.pop(key, None)

    def refuse(self, keys: Iterable[str]) -> None:
        """Raises if one of these fields is left, and is not empty or false."""
        if key := next((key for key in keys if self.left.get(key)), None):
            raise unsupported(self.name(key))


def unsupported(name: str) -> ApiError:
    message = f"`{name}` is not supported, and might change the answer; leave it out"
    return ApiError(message, name, code="unsupported_parameter")
