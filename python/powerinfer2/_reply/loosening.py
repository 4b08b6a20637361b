"""What to enforce instead, when the tools' schemas cannot be compiled or take too much memory."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..errors import ArgumentError
from .argument_rules import ArgumentRules
from .dialects import Dialect, Tags
from .lark import Grammar
from .layout import AllowedCalls
from .shapes import Shapes, is_malformed
from .tools import Schema, Tool, edited

_MOST_NAMED_TOOLS = 3


@dataclass(frozen=True)
class Fallback:
    calls: AllowedCalls
    warning: str


@dataclass(frozen=True)
class _Step:
    parameters: Callable[[Tool, Dialect], dict[str, Any]]
    """Gives a looser schema for a tool's arguments."""
    effect: str


def fallbacks(calls: AllowedCalls) -> Iterator[Fallback]:
    """Ever looser forms of `calls`. A strict tool stays as it is."""
    tools = list(calls.toolbox.tools)
    effects: dict[str, str] = {}  # By the name of each tool that has been loosened.
    steps_taken = [len(_STEPS) if tool.is_strict else 0 for tool in tools]
    for least_steps in range(1, len(_STEPS) + 1):
        before = list(tools)
        for index, original in enumerate(calls.toolbox.tools):
            # A tool for which no rules can be written goes ahead alone, which spares the others.
            while steps_taken[index] < len(_STEPS) and (
                steps_taken[index] < least_steps or not _has_rules(tools[index], calls.dialect)
            ):
                step = _STEPS[steps_taken[index]]
                steps_taken[index] += 1
                parameters = step.parameters(tools[index], calls.dialect)
                if parameters != tools[index].parameters:
                    tools[index] = replace(original, parameters=parameters, loosened_from=original)
                    effects[original.name] = step.effect
        if tools != before:
            toolbox = replace(calls.toolbox, tools=list(tools))
            yield Fallback(replace(calls, toolbox=toolbox), _warning(effects))


def _has_rules(tool: Tool, dialect: Dialect) -> bool:
    with contextlib.suppress(ArgumentError):
        return bool(ArgumentRules(Grammar(), tool, dialect.arguments).all_arguments())
    return False


def _warning(effects: dict[str, str]) -> str:
    clauses = [
        f"calls of {_listed([name for name, own in effects.items() if own == effect])} {effect}"
        for effect in dict.fromkeys(effects.values())
    ]
    return (
        f"`tools` cannot be enforced in full, so {', and '.join(clauses)}; simplify the schemas or "
        'give fewer tools, or set "strict": true to see the cause'
    )


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMED_TOOLS
    return ", ".join(map(repr, names[:_MOST_NAMED_TOOLS])) + f" and {more} more" * (more > 0)


def _without_patterns(tool: Tool, _: Dialect) -> dict[str, Any]:
    def edit(schema: dict[str, Any]) -> dict[str, Any]:
        if schema.pop("patternProperties", None):
            schema["additionalProperties"] = True
        schema.pop("pattern", None)
        return {key: value for key, value in schema.items() if not is_malformed(key, value)}

    return edited(tool.parameters, edit)


def _outermost_types(tool: Tool, _: Dialect) -> dict[str, Any]:
    def outermost(schema: Schema) -> Schema:
        try:
            shapes = Shapes(tool).of(schema)
        except ArgumentError:
            return True
        kinds = dict.fromkeys(shape["type"] for shape in shapes if "const" not in shape)
        options: list[Schema] = [{"type": kind} for kind in kinds]
        if constants := [shape["const"] for shape in shapes if "const" in shape]:
            options.append({"enum": constants})
        return {"anyOf": options} if options[1:] else next(iter(options), False)

    named, required = tool.parameters.get("properties", {}), tool.parameters.get("required", [])
    others = tool.parameters.get("additionalProperties", True)
    return {
        "type": "object",
        "properties": {name: outermost(schema) for name, schema in named.items()},
        "required": [name for name in named if name in required],
        "additionalProperties": others is not False,
    }


def _any_arguments(_: Tool, dialect: Dialect) -> dict[str, Any]:
    """Between tags any value passes as a string, and the reader gives it its type."""
    is_tagged = isinstance(dialect.arguments, Tags)
    return {"type": "object", "additionalProperties": {"type": "string"} if is_tagged else True}


_STEPS = (
    _Step(_without_patterns, "ignore patterns and malformed keywords"),
    _Step(_outermost_types, "keep only to their arguments' names, outermost types and enums"),
    _Step(_any_arguments, "may have any arguments"),
)
