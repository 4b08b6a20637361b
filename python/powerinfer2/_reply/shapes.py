"""Takes a tool's schema apart into *shapes*: schemas that have one type, and no references."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from ..errors import ArgumentError
from .tools import BOUNDS, NOTES, Schema, Tool

Shape = dict[str, Any]

_TYPES: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
    list: "array",
    dict: "object",
}
_KINDS: dict[str, type] = {
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "enum", "required", "prefixItems"), list),
    **dict.fromkeys(("$ref", "pattern", "format"), str),
    "properties": dict,
}
# Keywords that say nothing about which values are valid.
_IGNORED = NOTES | {"$schema", "$id", "$defs", "definitions", "discriminator"}
# Keywords that can apply to a value of any type, and that no grammar follows.
_UNENFORCED = ("not", "if", "$dynamicRef", "$recursiveRef")
_MOST_STEPS = 20_000
_MOST_DEPTH = 64


def refusal(tool: Tool, why: str) -> ArgumentError:
    return ArgumentError(f"`tools` cannot be enforced: {tool.name!r} {why}; simplify it")


def is_malformed(keyword: str, value: object) -> bool:
    if keyword in BOUNDS:
        return type(value) is not int or value < 0
    if keyword == "type":
        kinds = value if isinstance(value, list) else [value]
        return any(kind not in _TYPES.values() for kind in kinds)
    return not isinstance(value, _KINDS.get(keyword, object))


class Shapes:
    """The shapes of the parts of one tool's schema."""

    def __init__(self, tool: Tool) -> None:
        self.tool = tool
        self._steps = 0

    def of(self, schema: Schema) -> list[Shape]:
        """A value is valid if it has one of these shapes. An `enum` gives one for each value."""
        self._steps = 0
        return list(self._expand(schema, 0))

    def give_up_on(self, what: str) -> None:
        """Notes a rule that will not be enforced, which only a strict tool minds."""
        if self.tool.is_strict:
            raise refusal(self.tool, f"is strict, but this model's calls cannot keep to its {what}")

    def _expand(self, schema: object, depth: int) -> Iterator[Shape]:
        self._steps += 1
        if self._steps > _MOST_STEPS or depth > _MOST_DEPTH:
            raise refusal(self.tool, "has too many options, or references that go round")
        if schema is False:
            return
        own = self._keywords(schema)
        if "$ref" in own:
            yield from self._expand(self._merged(self._target(own.pop("$ref")), own), depth + 1)
        elif parts := own.pop("allOf", None):
            rest = own | ({"allOf": parts[1:]} if parts[1:] else {})
            yield from self._expand(self._merged(parts[0], rest), depth + 1)
        elif options := own.pop("anyOf", None) or own.pop("oneOf", None):
            for option in options:
                yield from self._expand(self._merged(option, own), depth + 1)
        else:
            yield from self._typed(own)

    def _keywords(self, schema: object) -> Shape:
        if schema is True:
            return {}
        if not isinstance(schema, Mapping):
            raise refusal(self.tool, "has a schema that is not an object")
        for key, value in schema.items():
            if is_malformed(key, value):
                raise refusal(self.tool, f"has a malformed `{key}`, {str(value)[:40]!r}")
            if key in _UNENFORCED:
                self.give_up_on(f"`{key}`")
        return {key: value for key, value in schema.items() if key not in _IGNORED}

    def _typed(self, own: Shape) -> Iterator[Shape]:
        given = own.get("type", [kind for kind in _TYPES.values() if kind != "integer"])
        kinds = [given] if isinstance(given, str) else given
        if "const" not in own and "enum" not in own:
            yield from (own | {"type": kind} for kind in kinds)
            return
        for value in [own["const"]] if "const" in own else own["enum"]:
            kind = _TYPES[type(value)]
            if kind in kinds or (kind == "integer" and "number" in kinds):
                yield _constant(kind, value)

    def _merged(self, first: object, second: Shape) -> Schema:
        """Both schemas as one. Of two values for a keyword, the first's counts."""
        if first is False:
            return False
        own = self._keywords(first)
        merged = second | own
        for key in own.keys() & second.keys():
            if key == "required":
                merged[key] = [*own[key], *second[key]]
            elif key == "properties" and not own[key].keys() & second[key].keys():
                merged[key] = own[key] | second[key]
            elif own[key] != second[key]:
                self.give_up_on(f"two values of `{key}`")
        return merged

    def _target(self, reference: str) -> object:
        start, *steps = unquote(reference).split("/")
        target: Any = {"#": self.tool.parameters}
        try:
            for step in (start, *steps):
                key = step.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, TypeError, ValueError):
            raise refusal(self.tool, f"has a `$ref` to nowhere, {reference[:80]!r}") from None
        return target


def _constant(kind: str, value: Any) -> Shape:
    """A list or a dict is described by its members."""
    if kind == "array":
        items = [{"const": item} for item in value]
        return {"type": kind, "prefixItems": items, "minItems": len(items), "items": False}
    if kind == "object":
        members = {key: {"const": item} for key, item in value.items()}
        closed = {"required": list(members), "additionalProperties": False}
        return {"type": kind, "properties": members, **closed}
    return {"type": kind, "const": value}
