"""Checks a request's fields. One that would change the answer is obeyed or refused."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from .. import Options, Prompt
from .errors import ApiError
from .tools import Convention, Toolbox, parse_json

Json = dict[str, Any]
_Value = TypeVar("_Value")

MAX_CHOICES = 16
MAX_TOP_LOGPROBS = 20
_REAL_OPTIONS = ("temperature", "top_p", "min_p", "repetition_penalty")
_HARMLESS = (
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "prediction"),
)
# Clients often send these with the value that does nothing.
_NEUTRAL: dict[str, object] = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "modalities": ["text"],
    "echo": False,
    "suffix": "",
    "best_of": 1,
}
# How other servers spell "no limit", or for the seed "random", and what that is here.
_MINUS_ONE = {"top_k": 0, "max_tokens": None, "seed": None}
# Other servers obey these fields of a message. Fields that are unknown here are notes, such as
# `annotations`, which clients send back as they got them.
_UNSUPPORTED_IN_MESSAGES = ("prefix", "partial", "images", "tools")
# A schema is always enforced, whatever `strict` says.
_SCHEMA_LABELS = {"name", "title", "strict"}
_NAMES = {
    str: "a string",
    bool: "true or false",
    int: "an integer",
    float: "a number",
    dict: "an object",
    list: "a list",
}


@dataclass(frozen=True)
class ReplyForm:
    """The part of a request that its reply depends on."""

    is_chat: bool
    choices: int
    stream: bool
    include_usage: bool
    top_logprobs: int | None
    """`None` if no logprobs are wanted."""


@dataclass(frozen=True)
class Request:
    prompt: str | Prompt | list[Json]
    template_variables: Json | None
    options: Options
    """Of the right types. The model checks their ranges."""
    form: ReplyForm
    toolbox: Toolbox | None


class _Fields:
    """An object whose fields are taken one by one. `null` counts as absent."""

    def __init__(self, value: object, path: str = "") -> None:
        if not isinstance(value, Mapping):
            raise ApiError(f"`{path or 'the body'}` must be an object", path or None)
        self.left = {key: item for key, item in value.items() if item is not None}
        self._path = path and f"{path}."

    def take(self, key: str, kind: type[_Value]) -> _Value | None:
        if (value := self.left.pop(key, None)) is not None and type(value) is not kind:
            raise ApiError(f"`{self._path}{key}` must be {_NAMES[kind]}", self._path + key)
        return value

    def take_integer(self, key: str, least: int, most: int | None = None) -> int | None:
        value, name = self.take(key, int), self._path + key
        if value is not None and value < least:
            raise ApiError(f"`{name}` is {value}, but must be at least {least}", name)
        if value is not None and most is not None and value > most:
            raise ApiError(f"`{name}` is too large: it must be at most {most}", name)
        return value

    def take_number(self, key: str) -> float | None:
        return self.take(key, int if type(self.left.get(key)) is int else float)

    def need(self, key: str, kind: type[_Value]) -> _Value:
        if (value := self.take(key, kind)) is None:
            raise ApiError(f"`{self._path}{key}` is missing", self._path + key)
        return value

    def refuse(self, keys: Iterable[str]) -> None:
        """Raises if one of these fields is left, and is not empty or false."""
        if key := next((key for key in keys if self.left.get(key)), None):
            raise _unsupported(self._path + key)


def _unsupported(name: str) -> ApiError:
    message = f"`{name}` is not supported, and might change the answer; leave it out"
    return ApiError(message, name, code="unsupported_parameter")


def chat(body: object, convention: Convention | None) -> Request:
    fields = _Fields(body)
    messages = [
        _message(item, f"messages[{i}]") for i, item in enumerate(fields.need("messages", list))
    ]
    options: Json = {}
    if (longest := fields.take("max_completion_tokens", int)) is not None:
        fields.left["max_tokens"] = longest
    top = fields.take_integer("top_logprobs", 0, MAX_TOP_LOGPROBS)
    if fields.take("logprobs", bool):
        options["logprobs"] = top or 0
    elif top:
        raise ApiError("`top_logprobs` needs `logprobs` to be true", "top_logprobs")

    toolbox = _toolbox(fields, convention)
    if any(message["role"] == "tool" or "tool_calls" in message for message in messages):
        messages = _required(convention, "messages").history(messages)
    options["json_schema"] = _schema(fields)
    if toolbox:
        if options["json_schema"] is not None and not toolbox.forced:
            raise ApiError(
                "`response_format` would rule out every tool call; leave out one of the two",
                "response_format",
            )
        options["json_schema"] = toolbox.schema()
    return _request(fields, messages, options, toolbox, is_chat=True)


def completion(body: object) -> Request:
    fields = _Fields(body)
    prompt: Any = fields.left.pop("prompt", None)
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    is_ids = isinstance(prompt, list) and all(type(token) is int for token in prompt)
    if not (is_ids or isinstance(prompt, str)):
        raise ApiError("`prompt` must be one text, or one list of token ids", "prompt")
    fields.left.setdefault("max_tokens", 16)
    logprobs = fields.take_integer("logprobs", 0, MAX_TOP_LOGPROBS)
    options = {"logprobs": logprobs, "json_schema": _schema(fields)}
    return _request(fields, Prompt(prompt) if is_ids else prompt, options, None, is_chat=False)


def _request(
    fields: _Fields, prompt: Any, options: Json, toolbox: Toolbox | None, *, is_chat: bool
) -> Request:
    options |= _sampling(fields)
    variables = fields.take("chat_template_kwargs", dict) if is_chat else None
    count = fields.take_integer("n", 1, MAX_CHOICES) or 1
    streaming = _Fields(fields.take("stream_options", dict) or {}, "stream_options")
    stream, usage = fields.take("stream", bool), streaming.take("include_usage", bool)
    for name, value in fields.left.items():
        neutral = count if name == "best_of" and value == count else _NEUTRAL.get(name)
        if name not in _HARMLESS and value != neutral:
            raise _unsupported(name)
    form = ReplyForm(is_chat, count, bool(stream), bool(usage), options.get("logprobs"))
    return Request(prompt, variables, cast(Options, options), form, toolbox)


def _sampling(fields: _Fields) -> Json:
    for name, meaning in _MINUS_ONE.items():
        if fields.left.get(name) == -1:
            fields.left[name] = meaning
    options: Json = {name: fields.take_number(name) for name in _REAL_OPTIONS}
    options |= {name: fields.take_integer(name, 0) for name in ("max_tokens", "top_k")}
    stop = fields.left.pop("stop", [])
    if not all(isinstance(text, str) for text in (stop if isinstance(stop, list) else [stop])):
        raise ApiError("`stop` must be a string, or a list of strings", "stop")
    return options | {"seed": fields.take("seed", int), "stop": stop}


def _message(value: object, path: str) -> Json:
    fields = _Fields(value, path)
    role = fields.need("role", str)
    if role not in ("system", "developer", "user", "assistant", "tool"):
        raise ApiError(f"`{path}.role` must be system, developer, user, assistant or tool", path)
    if isinstance(parts := fields.left.get("content"), list):
        texts = [_text_part(part, f"{path}.content[{i}]") for i, part in enumerate(parts)]
        fields.left["content"] = "\n".join(texts)
    if "function_call" in fields.left or "audio" in fields.left:
        raise ApiError(f"`{path}` has a function call or audio; use text and `tool_calls`", path)
    fields.refuse(_UNSUPPORTED_IN_MESSAGES)
    calls = fields.take("tool_calls", list)
    if role == "assistant":
        content = fields.take("content", str) or fields.take("refusal", str) or ""
    else:
        content = fields.need("content", str)
    message: Json = {"role": role.replace("developer", "system"), "content": content}
    others = ("name", "tool_call_id", "reasoning_content")
    message |= {key: text for key in others if (text := fields.take(key, str))}
    if calls:
        message["tool_calls"] = [
            _call(call, f"{path}.tool_calls[{i}]") for i, call in enumerate(calls)
        ]
    return message


def _text_part(value: object, path: str) -> str:
    fields = _Fields(value, path)
    if (kind := fields.need("type", str)) != "text":
        raise ApiError(f"`{path}` is of the type {kind!r}, but only text is supported", path)
    return fields.need("text", str)


def _call(value: object, path: str) -> Json:
    """Templates take the arguments as an object."""
    fields = _Fields(value, path)
    function = _Fields(fields.need("function", dict), f"{path}.function")
    name, arguments = (
        function.need("name", str),
        parse_json(function.need("arguments", str) or "{}"),
    )
    if arguments is None:
        raise ApiError(f"`{path}.function.arguments` is not JSON", path)
    return {
        "id": fields.take("id", str),
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


def _schema(fields: _Fields) -> Json | None:
    """OpenAI puts the schema in `json_schema`. Other servers take it beside `type`."""
    wanted = _Fields(fields.take("response_format", dict) or {"type": "text"}, "response_format")
    kind, schema = wanted.need("type", str), None
    if kind not in ("text", "json_object", "json_schema"):
        complaint = "`response_format.type` must be text, json_object or json_schema"
        raise ApiError(complaint, "response_format")
    if kind != "text":
        schema = wanted.take("schema", dict)
        if wanted.left.get("json_schema") or (kind == "json_schema" and schema is None):
            named = _Fields(wanted.need("json_schema", dict), "response_format.json_schema")
            beside, schema = schema, _named_schema(named)
            if beside and beside != schema:
                raise ApiError("`response_format` has two schemas; give one", "response_format")
    wanted.refuse(wanted.left.keys() - _SCHEMA_LABELS)
    return schema or {"type": "object"} if kind == "json_object" else schema


def _named_schema(named: _Fields) -> Json:
    if named.take("description", str):
        complaint = "the model is not shown a schema's `description`; put it in a message"
        raise ApiError(complaint, "response_format.json_schema.description")
    schema = named.need("schema", dict)
    # Keywords such as `required` are sometimes misplaced here, where they would bind nothing.
    named.refuse(named.left.keys() - _SCHEMA_LABELS - {"type"})
    return schema


def _toolbox(fields: _Fields, convention: Convention | None) -> Toolbox | None:
    tools, choice = fields.take("tools", list) or [], fields.left.pop("tool_choice", "auto")
    several = fields.take("parallel_tool_calls", bool) is not False
    parameters: dict[str, Json] = {}
    for index, tool in enumerate(tools):
        outer = _Fields(tool, f"tools[{index}]")
        function = _Fields(outer.need("function", dict), f"tools[{index}].function")
        if choice not in ("auto", "none") and "parameters" not in function.left:
            # A forced call would have no arguments, as its schema is not where it belongs.
            outer.refuse(["parameters"])
            function.refuse(["input_schema", "inputSchema"])
        parameters[function.need("name", str)] = function.take("parameters", dict) or {}
        if function.take("strict", bool) and choice == "auto":
            complaint = (
                "`strict` is enforced only if `tool_choice` forces a call; set one or unset it"
            )
            raise ApiError(complaint, f"tools[{index}].function.strict")
    if isinstance(choice, dict):
        name = _Fields(_Fields(choice).need("function", dict), "tool_choice.function").need(
            "name", str
        )
        choice, parameters = (
            "required",
            {key: schema for key, schema in parameters.items() if key == name},
        )
    if choice not in ("auto", "none", "required") or (choice == "required" and not parameters):
        raise ApiError(
            "`tool_choice` must be auto, none, required, or one of `tools`", "tool_choice"
        )
    if choice == "none" or not tools:
        return None
    return Toolbox(_required(convention, "tools"), tools, parameters, choice == "required", several)


def _required(convention: Convention | None, param: str) -> Convention:
    if convention is None:
        raise ApiError(
            "this model's chat template has no tool calls that the server knows; it knows the "
            "<tool_call> JSON convention, and Granite's",
            param,
        )
    return convention
