"""Adapts earlier calls and their results to what one template expects."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..errors import ArgumentError
from .dialects import GRANITE, HARMONY, LFM, Dialect
from .recognition import ToolFormat

Json = dict[str, Any]
Messages = Sequence[Mapping[str, Any]]

_MISTRAL_ID = re.compile("[A-Za-z0-9]{9}")


def has_calls(messages: Messages) -> bool:
    return any(message["role"] == "tool" or message.get("tool_calls") for message in messages)


def adapted(messages: Messages, tools: ToolFormat, source: str) -> list[Json]:
    dialect, result = tools.dialect, []
    names: dict[str, str] = {}  # The function that each id has called.
    for index, given in enumerate(messages):
        message = dict(given)
        if calls := message.get("tool_calls"):
            path = f"messages[{index}]['tool_calls']"
            if not isinstance(calls, list | tuple):
                raise ArgumentError(f"`{path}` must be a list")
            message["tool_calls"] = [_call(path, call, dialect) for call in calls]
            names |= {
                str(call.get("id")): call["function"]["name"] for call in message["tool_calls"]
            }
            _place_prose(message, dialect)
        elif message["role"] == "tool":
            if "tool_call_id" in message:
                message["tool_call_id"] = _id(message["tool_call_id"], dialect)
            if name := names.get(str(message.get("tool_call_id"))):
                message.setdefault("name", name)
            # Granite 3.3, which calls the tools `available_tools`, went over to the usual role.
            if dialect.name == GRANITE.name and "available_tools" not in source:
                message["role"] = "tool_response"
        result.append(message)
    return result if dialect.betweens else list(_one_call_each(result))


def described(tools: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Harmony's template fails on a function that has no description."""

    def with_description(tool: Mapping[str, Any]) -> Mapping[str, Any]:
        if not isinstance(function := tool.get("function"), Mapping):
            return tool
        return {**tool, "function": {**function, "description": function.get("description") or ""}}

    return list(map(with_description, tools))


def written(calls: Sequence[Json], dialect: Dialect) -> str:
    """Calls as the model would write them, for a template that renders only contents."""
    functions = [call["function"] for call in calls]
    opener = dialect.openers[0]
    if dialect.name == LFM.name:
        listed = ", ".join(f"{own['name']}({_keywords(own['arguments'])})" for own in functions)
        return f"{opener}[{listed}]<|tool_call_end|>"
    objects = [_dumped({"name": own["name"], "arguments": own["arguments"]}) for own in functions]
    if dialect.name == GRANITE.name:
        return f"{opener}[{', '.join(objects)}]"
    return "\n".join(f"{opener}\n{text}\n</tool_call>" for text in objects)


def _dumped(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _keywords(arguments: Json) -> str:
    return ", ".join(
        f"{key}={value if isinstance(value, bool | None) else _dumped(value)}"
        for key, value in arguments.items()
    )


def _call(path: str, call: object, dialect: Dialect) -> Json:
    """A call in OpenAI's form, with its arguments as a dict."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not (isinstance(call, Mapping) and isinstance(function, Mapping) and "name" in function):
        raise ArgumentError(f"each of `{path}` needs a 'function' with a 'name' and 'arguments'")
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, Mapping):
        raise ArgumentError(f"the 'arguments' in `{path}` must be a dict, or a JSON object as text")
    id_ = {"id": _id(call["id"], dialect)} if "id" in call else {}
    return {**call, **id_, "function": {"name": function["name"], "arguments": arguments}}


def _id(given: object, dialect: Dialect) -> object:
    """Mistral's templates insist on nine letters or digits."""
    if dialect.name != "mistral" or _MISTRAL_ID.fullmatch(str(given)):
        return given
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]


def _place_prose(message: Json, dialect: Dialect) -> None:
    """Content that the template would refuse or misplace beside calls joins the reasoning."""
    content = message["content"] = message.get("content") or ""
    if dialect.shows_prose_beside_calls or not isinstance(content, str):
        return
    key = "thinking" if dialect.name == HARMONY.name else "reasoning_content"
    texts = [message.get(key) or message.get("reasoning_content"), content]
    if reasoning := "\n\n".join(str(text) for text in texts if text):
        message |= {key: reasoning, "content": ""}


def _one_call_each(messages: list[Json]) -> Iterator[Json]:
    """Gives each call a message of its own, just before the result that has its id."""
    caller: Json = {}  # The first call keeps its message's content and reasoning.
    waiting: list[Json] = []

    def message_for(index: int) -> Json:
        nonlocal caller
        message = caller | {"tool_calls": [waiting.pop(index)]}
        caller = {"role": "assistant", "content": ""}
        return message

    for message in messages:
        if waiting and message["role"] == "tool":
            ids, wanted = [call.get("id") for call in waiting], message.get("tool_call_id")
            yield message_for(ids.index(wanted) if wanted in ids else 0)
        else:
            yield from (message_for(0) for _ in range(len(waiting)))
        if calls := message.get("tool_calls"):
            caller, waiting = message, list(calls)
        else:
            yield message
    yield from (message_for(0) for _ in range(len(waiting)))
