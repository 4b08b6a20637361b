"""Tool calls: how a model writes them, forcing one, and finding them in its text."""

import json
import os
import re
from dataclasses import dataclass
from typing import Any

from .. import MarkedText

Json = dict[str, Any]

_TAG, _GRANITE = "<tool_call>", "<|tool_call|>"
_OPENERS = re.compile(r"<tool_call>|<\|tool_call\|>")
_BETWEEN = re.compile(r"(?:\s|</?tool_call>|<\|tool_call\|>)*")


def _refuse(constant: str) -> None:
    raise ValueError(constant)


DECODER = json.JSONDecoder(parse_constant=_refuse)


def parse_json(text: str) -> Any:
    """`None` if it is not JSON."""
    try:
        return DECODER.decode(text)
    except (ValueError, RecursionError):
        return None


@dataclass(frozen=True)
class Convention:
    """Each call is an object between `<tool_call>` tags, or for Granite all are in one list."""

    is_granite: bool

    @classmethod
    def of(cls, template: str | None) -> "Convention | None":
        source = template or ""
        if _GRANITE in source:
            return cls(is_granite=True)
        # Some templates put XML between the same tags.
        is_json = _TAG in source and "arguments" in source and "<function=" not in source
        return cls(is_granite=False) if is_json and "<arg_key>" not in source else None

    @property
    def opening(self) -> str:
        return _GRANITE if self.is_granite else f"{_TAG}\n"

    def history(self, messages: list[Json]) -> list[Json]:
        """Granite's template renders only roles and contents."""
        return list(map(self._for_granite, messages)) if self.is_granite else messages

    def _for_granite(self, message: Json) -> Json:
        if calls := message.get("tool_calls"):
            listed = json.dumps([call["function"] for call in calls], ensure_ascii=False)
            content = MarkedText(before=message["content"], markup=self.opening, after=listed)
            return {"role": "assistant", "content": content}
        return message | ({"role": "tool_response"} if message["role"] == "tool" else {})


@dataclass(frozen=True)
class Toolbox:
    convention: Convention
    tools: list[Json]
    parameters: dict[str, Json]
    """The schema of each function that may be called."""
    forced: bool
    several: bool

    def schema(self) -> Json | None:
        """The schema of what follows the opening of a forced call."""
        if not self.forced:
            return None
        calls = [
            _call_schema(index, name, parameters)
            for index, (name, parameters) in enumerate(self.parameters.items())
        ]
        call: Json = {"anyOf": calls}
        listed = {"type": "array", "items": call, "minItems": 1, "maxItems": 1}
        return listed if self.convention.is_granite else call


def _call_schema(index: int, name: str, parameters: Json) -> Json:
    # With an id of its own, a schema's references go on pointing into itself.
    closed = {"additionalProperties": False} if "properties" in parameters or not parameters else {}
    arguments = {"type": "object", **closed, **parameters, "$id": f"urn:tool:{index}"}
    return {
        "type": "object",
        "properties": {"name": {"const": name}, "arguments": arguments},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }


class CallFinder:
    """Passes on one answer's text until a call opens, and keeps the rest to the end."""

    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox, self._held = toolbox, ""
        self._calling, self._spoken = toolbox.forced, False
        self._thinking, self._recent = False, ""

    def feed(self, text: str) -> str:
        """The text that is certain not to be part of a call."""
        self._held += text
        if self._calling:
            return ""
        held, self._recent = self._held, self._recent[-len("</think>") :] + text
        # A model that reasons first may draft its calls there.
        if tags := re.findall("</?think>", self._recent):
            self._thinking = tags[-1] == "<think>"
        if self._thinking:
            self._held, self._spoken = "", True
            return held
        # Small Granite models often leave out the opener.
        if (
            self._toolbox.convention.is_granite
            and not self._spoken
            and held.lstrip()[:1] in ("[", "")
        ):
            self._calling = bool(held.strip())
            return ""
        if opener := _OPENERS.search(held):
            self._calling, end = True, opener.start()
        else:
            starts = range(max(len(held) - len(_GRANITE), 0), len(held) + 1)
            end = next(
                i for i in starts if _TAG.startswith(held[i:]) or _GRANITE.startswith(held[i:])
            )
        released = held[:end].rstrip()
        self._held, self._spoken = held[len(released) :], self._spoken or bool(released)
        return released

    def finish(self) -> tuple[str, list[Json]]:
        """The text that is left, and the calls. What is not a well-formed call stays text."""
        held, position = self._held, 0
        texts: list[str] = []
        calls: list[Json] = []
        while self._calling and position < len(held):
            found, end = self._calls_at(_skip(held, position))
            if not found:
                following = _OPENERS.search(held, position + 1)
                end = following.start() if following else len(held)
                texts.append(held[position:end])
            calls, position = calls + found, end
        if not calls:
            return held, []
        rest = re.sub(r"\s*</tool_call>\s*", "", "".join(texts)).rstrip()
        return rest, calls[: None if self._toolbox.several else 1]

    def _calls_at(self, start: int) -> tuple[list[Json], int]:
        try:
            value, end = DECODER.raw_decode(self._held, start)
        except (ValueError, RecursionError):
            return [], start
        found = [self._call(item) for item in (value if isinstance(value, list) else [value])]
        return [call for call in found if call and None not in found], end

    def _call(self, value: object) -> Json | None:
        if not isinstance(value, dict) or str(value.get("name")) not in self._toolbox.parameters:
            return None
        arguments = value.get("arguments", value.get("parameters", {}))
        arguments = parse_json(arguments) if isinstance(arguments, str) else arguments
        function = {"name": value["name"], "arguments": json.dumps(arguments, ensure_ascii=False)}
        call = {"id": f"call_{os.urandom(12).hex()}", "type": "function", "function": function}
        return call if isinstance(arguments, dict) else None


def _skip(text: str, position: int) -> int:
    between = _BETWEEN.match(text, position)
    return between.end() if between else position
