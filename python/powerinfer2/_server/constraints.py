"""The fields that bind an answer: a JSON schema, a regular expression, and tools."""

from dataclasses import dataclass

from .errors import ApiError
from .fields import Fields, Json

# A schema is always enforced, whatever `strict` says.
_SCHEMA_LABELS = {"name", "title", "strict"}
_ANY_OBJECT = {"type": "object"}
_REGEX_ESCAPES = {ord(mark): f"\\{mark}" for mark in "\\.+*?()|[]{}^$"}
# Escaping takes several times the memory of the choices, which the body's size does not foretell.
_MOST_CHOICE_CHARACTERS = 16 << 10


@dataclass(frozen=True)
class Format:
    """What the answer's content must be."""

    options: Json
    """The library's `json_schema` or `regex`, or nothing for free text."""
    description: str | None
    """What the schema is for, to be shown to the model."""


def answer_format(fields: Fields) -> Format:
    """Reads OpenAI's `response_format`, and the spellings of llama.cpp, vLLM and ollama."""
    schema, description = _response_format(fields.take_object("response_format"))
    structured = fields.take_object("structured_outputs")
    is_any_object = structured.take("json_object", bool)
    if fields.left.get("format") in ("json", ""):
        is_any_object = bool(fields.take("format", str)) or is_any_object
    schemas = [
        schema,
        *(fields.left.pop(name, None) for name in ("json_schema", "guided_json")),
        fields.take("format", dict),
        structured.left.pop("json", None),
    ]
    patterns = [
        *(fields.take(name, str) or None for name in ("regex", "guided_regex")),
        structured.take("regex", str),
        _one_of(fields, "guided_choice"),
        _one_of(structured, "choice"),
    ]
    structured.refuse(structured.left)
    given = [{"json_schema": schema} for schema in schemas if schema is not None]
    given += [{"regex": pattern} for pattern in patterns if pattern is not None]
    if is_any_object:
        given.append({"json_schema": _ANY_OBJECT})
    # JSON mode beside a schema asks for nothing more than the schema.
    if any(options.get("json_schema", _ANY_OBJECT) is not _ANY_OBJECT for options in given):
        given = [options for options in given if options.get("json_schema") is not _ANY_OBJECT]
    if any(options != given[0] for options in given):
        complaint = "the request has two different schemas or patterns; give one"
        raise ApiError(complaint, "response_format")
    return Format(given[0] if given else {}, description)


def _one_of(fields: Fields, key: str) -> str | None:
    """A pattern that matches any of the strings in a list."""
    choices = fields.take(key, list) or []
    if not all(isinstance(choice, str) for choice in choices):
        raise fields.complaint(key, "must be a list of strings")
    if sum(map(len, choices)) > _MOST_CHOICE_CHARACTERS:
        raise fields.complaint(
            key, f"must have at most {_MOST_CHOICE_CHARACTERS} characters in all"
        )
    return "|".join(choice.translate(_REGEX_ESCAPES) for choice in choices) or None


def _response_format(wanted: Fields) -> tuple[Json | None, str | None]:
    """The schema and its description.

    OpenAI's chat API nests them in `json_schema`. The other APIs have them beside `type`.
    """
    if not wanted.left:
        return None, None
    kind, schema, description = wanted.need("type", str), None, None
    if kind not in ("text", "json_object", "json_schema"):
        complaint = f"`{wanted.name('type')}` must be text, json_object or json_schema"
        raise ApiError(complaint, wanted.path)
    if kind != "text":
        schema, description = wanted.take("schema", dict), wanted.take("description", str)
        if wanted.left.get("json_schema") or (kind == "json_schema" and schema is None):
            named = wanted.need_object("json_schema")
            beside, schema = schema, named.need("schema", dict)
            description = named.take("description", str) or description
            # Keywords such as `required` are sometimes misplaced here, where they bind nothing.
            named.refuse(named.left.keys() - _SCHEMA_LABELS - {"type"})
            if beside and beside != schema:
                raise ApiError(f"`{wanted.path}` has two schemas; give one", wanted.path)
    wanted.refuse(wanted.left.keys() - _SCHEMA_LABELS)
    return (schema or _ANY_OBJECT) if kind == "json_object" else schema, description


def tool_options(fields: Fields) -> Json:
    """The library's `tools`, `tool_choice` and `parallel_tool_calls`, or nothing for no tools."""
    tools = [_tool(tool) for tool in fields.take_objects("tools")]
    is_parallel = fields.take("parallel_tool_calls", bool) is not False
    choice = fields.left.pop("tool_choice", "auto")
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        allowed = Fields(choice, "tool_choice").need_object("allowed_tools")
        names = {_name_of(tool) for tool in allowed.take_objects("tools")}
        tools = [tool for tool in tools if tool["function"]["name"] in names]
        choice = allowed.need("mode", str)
    if isinstance(choice, dict):
        name = _name_of(Fields(choice, "tool_choice"))
        is_possible = any(tool["function"]["name"] == name for tool in tools)
        choice = {"type": "function", "function": {"name": name}}
    else:
        choice = "required" if choice == "any" else choice  # Mistral's spelling.
        is_possible = choice in ("auto", "none") or (choice == "required" and bool(tools))
    if not is_possible:
        raise fields.complaint("tool_choice", "must be auto, none, required, or one of `tools`")
    if choice == "none" or not tools:
        return {}
    return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": is_parallel}


def function_tool(
    name: str, description: str | None, parameters: Json | None, *, strict: bool
) -> Json:
    """A tool in the form of OpenAI's chat API. Some templates fail without a description."""
    parameters = parameters or {"type": "object", "properties": {}}
    function = {"name": name, "description": description or "", "parameters": parameters}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def _name_of(tool: Fields) -> str:
    return tool.need_object("function").need("name", str)


def _tool(tool: Fields) -> Json:
    """Moves a misplaced schema to `function.parameters`, where the grammar of calls finds it."""
    function = tool.need_object("function")
    misplaced = [
        tool.take("parameters", dict),
        *(function.take(key, dict) for key in ("input_schema", "inputSchema")),
    ]
    checked = dict(function.left)
    function.need("name", str)
    function.take("strict", bool)
    if function.take("parameters", dict) is None and any(misplaced):
        checked["parameters"] = next(filter(None, misplaced))
    return {"type": "function", "function": checked}
