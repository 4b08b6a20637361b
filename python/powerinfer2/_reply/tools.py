"""The tools that a reply may call, from the options that give them."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import ArgumentError

Schema = Mapping[str, Any] | bool

_MOST_TOOLS = 256
_MOST_NAME_CHARACTERS = 128
_MOST_CHARACTERS = 1 << 20
# The grammar counts up to a bound with a state for each step, and runs out of them in mid-call.
_MOST_BOUND = 2000
BOUNDS = ("minLength", "maxLength", "minItems", "maxItems")
NOTES = frozenset(
    {"title", "description", "default", "examples"}
    | {"deprecated", "readOnly", "writeOnly", "$comment"}
)
"""Keywords that are only for a reader."""
# The keywords that hold a schema or a list of them, and the ones that hold schemas by name.
_INNER = frozenset(
    {"allOf", "anyOf", "oneOf", "items", "prefixItems"}
    | {"additionalItems", "additionalProperties", "propertyNames"}
)
_NAMED_INNER = frozenset({"properties", "patternProperties", "$defs", "definitions"})
_MOST_EDITED_DEPTH = 64


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Mapping[str, Any]
    """The schema of the arguments, which says whether others than the named ones are allowed."""
    is_strict: bool
    """Whether a schema that cannot be enforced in full is an error."""
    loosened_from: "Tool | None" = None
    """The tool as it was given, if its `parameters` had to be loosened."""


@dataclass(frozen=True)
class Toolbox:
    tools: Sequence[Tool]
    is_forced: bool
    is_parallel: bool


def toolbox(
    given: Sequence[Mapping[str, Any]], choice: str | Mapping[str, Any], *, is_parallel: bool
) -> Toolbox | None:
    """`None` if no call is wanted. A function that `choice` names is the only one left."""
    if choice == "none" or (choice == "auto" and not given):
        return None
    if len(given) > _MOST_TOOLS:
        raise ArgumentError(f"`tools` has {len(given)} tools, but may have at most {_MOST_TOOLS}")
    _check_size(given)
    is_forced = choice != "auto"
    # A tool with no name, such as a built-in one, is only for the template to show.
    named = ((index, own) for index, own in enumerate(given) if "name" in _function(own))
    checked = (_tool(f"tools[{index}]", own, is_forced) for index, own in named)
    tools = {tool.name: tool for tool in checked}
    if isinstance(choice, Mapping):
        name = _function(choice).get("name")
        tools = {key: tool for key, tool in tools.items() if key == name}
        if not tools:
            complaint = f"`tool_choice` names {str(name)[:_MOST_NAME_CHARACTERS]!r}"
            raise ArgumentError(f"{complaint}, but `tools` has no such function")
    if is_forced and not tools:
        raise ArgumentError("`tool_choice` asks for a call, but `tools` has no function; give one")
    return Toolbox(list(tools.values()), is_forced, is_parallel) if tools else None


def _check_size(tools: Sequence[Mapping[str, Any]]) -> None:
    """A dict whose parts are shared can spell out to any size."""
    size = 0
    try:
        encoder = json.JSONEncoder(allow_nan=False, ensure_ascii=False, default=_as_dict)
        for part in encoder.iterencode(tools):
            part.encode()  # A lone surrogate fails here.
            if (size := size + len(part)) > _MOST_CHARACTERS:
                break
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(f"`tools` is not JSON: {error}") from None
    if size > _MOST_CHARACTERS:
        raise ArgumentError(f"`tools` has over {_MOST_CHARACTERS:,} characters; give fewer")


def _as_dict(value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it has a value of the type {type(value).__name__}")
    return dict(value)


def _function(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """As in transformers, the function may be given without its wrapper."""
    inner = tool.get("function")
    return inner if isinstance(inner, Mapping) else tool


def _tool(path: str, given: Mapping[str, Any], is_forced: bool) -> Tool:
    function = _function(given)
    name, parameters = function.get("name"), function.get("parameters") or {}
    if not (
        isinstance(name, str) and name.isprintable() and 0 < len(name) <= _MOST_NAME_CHARACTERS
    ):
        raise ArgumentError(f"`{path}` needs a 'name' of 1 to {_MOST_NAME_CHARACTERS} characters")
    if not isinstance(parameters, Mapping):
        raise ArgumentError(f"`{path}` has 'parameters' that are not a JSON schema")
    places = (function.get("input_schema"), function.get("inputSchema"), given.get("parameters"))
    if not parameters and (misplaced := next(filter(None, places), None)):
        if is_forced or not isinstance(misplaced, Mapping):
            raise ArgumentError(f"`{path}` must have its schema in 'function', as 'parameters'")
        parameters = misplaced
    plain = json.loads(json.dumps(parameters, default=_as_dict))
    closed = {"additionalProperties": False} if "properties" in plain or not plain else {}
    is_strict = bool(function.get("strict"))

    def what_is_enforced(schema: dict[str, Any]) -> dict[str, Any]:
        """Without their notes, the schemas of many arguments are equal, and share a rule."""
        bounds = () if is_strict else BOUNDS
        large = [
            own for own in bounds if type(schema.get(own)) is int and schema[own] > _MOST_BOUND
        ]
        return {key: item for key, item in schema.items() if key not in NOTES and key not in large}

    return Tool(name, edited({"type": "object", **closed, **plain}, what_is_enforced), is_strict)


def edited(
    schema: Mapping[str, Any], edit: Callable[[dict[str, Any]], dict[str, Any]], depth: int = 0
) -> dict[str, Any]:
    """A copy of `schema`, in which it and each schema inside it have been through `edit`."""

    def inner(value: object) -> object:
        if isinstance(value, dict) and depth < _MOST_EDITED_DEPTH:
            return edited(value, edit, depth + 1)
        return value

    result = edit(dict(schema))
    for key, value in result.items():
        if key in _NAMED_INNER and isinstance(value, dict):
            result[key] = {name: inner(own) for name, own in value.items()}
        elif key in _INNER:
            result[key] = [*map(inner, value)] if isinstance(value, list) else inner(value)
    return result
