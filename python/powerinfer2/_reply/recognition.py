"""Finds out how a template writes reasoning and tool calls, by having it render some."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .calls import CallReader
from .dialects import (
    DIALECTS,
    GRANITE,
    HARMONY_THINKING,
    HERMES,
    LFM,
    THINKING,
    Dialect,
    ReasoningMarkers,
)
from .patterns import either, regex
from .tools import Tool

Render = Callable[[Sequence[Mapping[str, Any]], Mapping[str, Any]], str]
"""The prompt for some messages and variables, which is empty if the template refuses them."""

_QUESTION, _RESULT = "\U000f0001", "\U000f0002"
_TOOL = Tool(
    "probe_tool",
    {
        "type": "object",
        "properties": {
            "words": {"type": "string", "description": "?"},
            "count": {"type": "integer", "description": "?"},
            "pair": {"type": "object", "description": "?", "properties": {}},
        },
        "required": ["words"],
    },
    is_strict=False,
)
_FUNCTION = {"name": _TOOL.name, "description": "?", "parameters": _TOOL.parameters}
_VARIABLES = {"tools": [{"type": "function", "function": _FUNCTION}]}
_ARGUMENTS = [{"words": "two words", "count": 12, "pair": {"key": "value"}}, {"words": "7"}]
_ASKING = [{"role": "user", "content": _QUESTION}]


@dataclass(frozen=True)
class ToolFormat:
    dialect: Dialect
    is_rendered: bool
    """False if the template leaves out a message's calls, which then have to go in its content."""


def thinking_of(source: str, *, is_harmony: bool) -> ReasoningMarkers | None:
    named = (own for own in THINKING if own.opener in source or own.closer in source)
    return HARMONY_THINKING if is_harmony else next(named, None)


def tool_format(
    render: Render, source: str, added_tokens: Collection[str], thinking: ReasoningMarkers | None
) -> ToolFormat | None:
    """`None` unless the template shows tools, and its own rendering of a call parses back."""
    prompt = render(_ASKING, _VARIABLES)
    if _TOOL.name not in prompt:
        return None
    opening = prompt.rpartition(_QUESTION)[2]
    one, two = (render(_exchange(count), _VARIABLES).rpartition(_QUESTION)[2] for count in (1, 2))
    if _RESULT not in one:
        return None
    for dialect in DIALECTS:
        if _read_back(one, opening, dialect, thinking) == _ARGUMENTS[:1]:
            is_parallel = _read_back(two, opening, dialect, thinking) == _ARGUMENTS
            return ToolFormat(dialect if is_parallel else replace(dialect, betweens=()), True)
    described = None if "two words" in one else _described(source, added_tokens)
    return ToolFormat(described, is_rendered=False) if described else None


def _exchange(count: int) -> list[dict[str, Any]]:
    """A question, so many calls, and their results. Mistral wants ids of nine characters."""
    ids = [f"probe000{index}" for index in range(count)]
    calls = [
        {"id": id_, "type": "function", "function": {"name": _TOOL.name, "arguments": arguments}}
        for id_, arguments in zip(ids, _ARGUMENTS, strict=False)
    ]
    results = [
        {"role": "tool", "tool_call_id": id_, "name": _TOOL.name, "content": _RESULT} for id_ in ids
    ]
    return [*_ASKING, {"role": "assistant", "content": "", "tool_calls": calls}, *results]


def _read_back(
    rendered: str, opening: str, dialect: Dialect, thinking: ReasoningMarkers | None
) -> list[dict[str, Any]]:
    """The calls' arguments, if nothing but the reply's `opening` stands before the calls."""
    bare = regex(*(dialect.lead + head for head in dialect.heads), name=_TOOL.name)
    starts = [either(dialect.openers)] if dialect.openers else []
    if dialect.may_omit_opener or not dialect.openers:
        starts.append(f"(?={bare})")
    if not (start := re.search("|".join(starts), rendered)):
        return []
    markers = [thinking.opener, thinking.closer] if thinking else []
    ignored = re.compile(rf"\s|{either(markers)}" if markers else r"\s")
    if ignored.sub("", rendered[: start.start()]) != ignored.sub("", opening):
        return []
    return [call.arguments for call in CallReader(dialect, [_TOOL]).feed(rendered[start.end() :])]


def _described(source: str, added_tokens: Collection[str]) -> Dialect | None:
    """The dialect of a template that renders no calls, from its instructions or its vocabulary."""
    if GRANITE.openers[0] in source:
        return GRANITE
    if LFM.openers[0] in added_tokens:
        return LFM
    return (
        HERMES
        if HERMES.openers[0] in source and '"arguments"' in source.replace("\\", "")
        else None
    )
