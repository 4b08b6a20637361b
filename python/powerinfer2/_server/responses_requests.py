"""Translates a request of OpenAI's Responses API to a chat request. Nothing is stored."""

import json
from dataclasses import replace

from . import foreign, requests
from .constraints import function_tool
from .errors import ApiError
from .fields import Fields, Json
from .messages import History, take_arguments
from .requests import CalledAs, Request, Served

CUSTOM_INPUT = "input"
"""The one argument of the function that stands for a custom tool."""
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {CUSTOM_INPUT: {"type": "string"}},
    "required": [CUSTOM_INPUT],
}
# Each of a namespace's tools gets a copy of its name, which the body's size does not foretell.
_LONGEST_NAMESPACE = 128
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
# The fields that a response repeats, each with its value for a request that leaves it out.
_REPEATED: Json = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "metadata": {}}
_REPEATED |= dict.fromkeys(("instructions", "max_output_tokens", "temperature", "top_p"))
_REPEATED["text"] = {"format": {"type": "text"}}  # LangChain parses a streamed answer by it.


def read(body: object, served: Served) -> Request:
    fields = Fields(body)
    for key in ("previous_response_id", "conversation", "prompt"):
        if fields.left.get(key):
            raise _stateless(key)
    given = {key: fields.left.get(key, default) for key, default in _REPEATED.items()}
    if "message.output_text.logprobs" in (fields.take("include", list) or []):
        raise fields.complaint("include", "asks for logprobs; get them from /v1/chat/completions")
    fields.discard(["max_tool_calls"])  # It limits only hosted tools.

    history, tools = History(), _Tools()
    history.add_text("system", fields.take("instructions", str) or "")
    for tool in fields.take_objects("tools"):
        tools.add(tool)
    if isinstance(fields.left.get("input"), str):
        history.add_text("user", fields.need("input", str))
    for item in fields.take_objects("input"):
        _add_item(item, history, tools)
    if not (conversation := history.messages()):
        raise fields.complaint("input", "is missing or empty; give a text, or a list of items")

    translated = {
        "tools": tools.functions,
        "tool_choice": _tool_choice(fields),
        "max_tokens": fields.take_integer("max_output_tokens", 0),
        "response_format": fields.take_object("text").take("format", dict),
    }
    fields.left |= {key: value for key, value in translated.items() if value is not None}
    foreign.adopt(fields)
    request = requests.from_conversation(conversation, fields, served)
    repeated = {key: json.dumps(value) for key, value in given.items()}
    form = replace(request.form, repeated_fields=repeated, called_as=tools.called_as)
    return replace(request, form=form)


def _stateless(name: str) -> ApiError:
    advice = "send the whole conversation in `input`, and set `store` to false"
    complaint = f"`{name}` refers to something stored, but this server stores nothing"
    return ApiError(f"{complaint}; {advice}", name, code="unsupported_parameter")


def _flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


class _Tools:
    """Gathers a request's tools as the plain functions that chat templates know."""

    def __init__(self) -> None:
        self.functions: list[Json] = []
        self.called_as: dict[str, CalledAs] = {}

    def add(self, tool: Fields, namespace: str | None = None) -> None:
        kind = tool.need("type", str)
        if kind == "namespace" and namespace is None:
            if len(name := tool.need("name", str)) > _LONGEST_NAMESPACE:
                raise tool.complaint("name", f"must have at most {_LONGEST_NAMESPACE} characters")
            for member in tool.take_objects("tools"):
                self.add(member, name)
        elif kind in ("function", "custom"):
            self._add_function(tool, namespace, takes_text=kind == "custom")
        # Codex offers a search of OpenAI's own cache unasked, and works as well without it.
        elif kind != "web_search" or tool.left.get("external_web_access") is not False:
            fault = f"is a {kind!r} tool, but this server runs no tools itself"
            complaint = f"`{tool.path}` {fault}; give only function and custom tools"
            raise ApiError(complaint, tool.path, code="unsupported_parameter")

    def _add_function(self, tool: Fields, namespace: str | None, *, takes_text: bool) -> None:
        name, description = tool.need("name", str), tool.take("description", str)
        parameters = _CUSTOM_PARAMETERS if takes_text else tool.take("parameters", dict)
        if grammar := tool.take_object("format").take("definition", str):
            description = f"{description or ''}\nThe input follows this grammar:\n{grammar}"
        flat_name, strict = _flat_name(namespace, name), bool(tool.take("strict", bool))
        self.functions.append(function_tool(flat_name, description, parameters, strict=strict))
        if namespace or takes_text:
            self.called_as[flat_name] = CalledAs(name, namespace, takes_text)


def _add_item(item: Fields, history: History, tools: _Tools) -> None:
    kind = item.take("type", str) or ("message" if "role" in item.left else "item_reference")
    match kind:
        case "message":
            if (role := item.take_word("role", _ROLES)) is None:
                raise item.complaint("role", "is missing")
            history.add_text(_ROLES[role], item.need_text("content"))
        case "reasoning":
            history.add_reasoning(item.take_text("content") or item.take_text("summary") or "")
        case "function_call":
            history.add_call(item.need("call_id", str), _called_name(item), take_arguments(item))
        case "custom_tool_call":
            arguments = {CUSTOM_INPUT: item.need("input", str)}
            history.add_call(item.need("call_id", str), _called_name(item), arguments)
        case "function_call_output" | "custom_tool_call_output":
            history.add_result(item.need("call_id", str), item.need_text("output"))
        case "additional_tools":
            for tool in item.take_objects("tools"):
                tools.add(tool)
        case "item_reference":
            raise _stateless(item.path)
        case _:
            fault = f"is of the type {kind!r}, which is not supported"
            advice = "give messages, reasoning, and calls of functions with their outputs"
            raise ApiError(f"`{item.path}` {fault}; {advice}", item.path)


def _called_name(fields: Fields) -> str:
    return _flat_name(fields.take("namespace", str), fields.need("name", str))


def _tool_choice(fields: Fields) -> object:
    if not isinstance(fields.left.get("tool_choice"), dict):
        return fields.take("tool_choice", str)
    choice = fields.need_object("tool_choice")
    if choice.left.get("type") != "allowed_tools":
        return _named_function(choice)
    tools = [_named_function(tool) for tool in choice.take_objects("tools")]
    allowed = {"mode": choice.need("mode", str), "tools": tools}
    return {"type": "allowed_tools", "allowed_tools": allowed}


def _named_function(tool: Fields) -> Json:
    tool.take_word("type", ("function", "custom"))
    return {"function": {"name": _called_name(tool)}}
