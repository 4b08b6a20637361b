"""Translates a request of Anthropic's Messages API to a chat request."""

import re
from dataclasses import replace

from . import foreign, requests, sampling
from .constraints import function_tool
from .errors import NO_THREADS, ApiError
from .fields import Fields, Json
from .messages import History
from .requests import Request, Served

# Fields that concern billing, speed, and the trimming of long conversations.
_IGNORED = (
    *("context_management", "diagnostics", "inference_geo", "speed", "user_profile_id"),
    "workspace_id",
)
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none", "tool": None}
# Claude Code starts its system text with a stamp that differs in each request. With the stamp, no
# request could reuse the computed prompt of the one before.
_BILLING_STAMP = re.compile(r"\Ax-anthropic-billing-header:(?: ?\w+=[^;\n]*;)*+\s*")


def read(body: object, served: Served) -> Request:
    fields, history = Fields(body), History()
    fields.discard(_IGNORED)
    if "thread" in fields.left:
        complaint = "`thread` needs a stored conversation, but this server stores nothing"
        advice = "leave it out, and send the whole conversation in `messages`"
        raise ApiError(f"{complaint}; {advice}", "thread", code=NO_THREADS)
    history.add_text("system", _BILLING_STAMP.sub("", fields.take_text("system") or ""))
    if not fields.left.get("messages"):
        raise fields.complaint("messages", "is missing or empty; give at least one")
    for message in fields.take_objects("messages"):
        _add_message(message, history)
    conversation = history.messages()
    # This API continues a last message of the assistant's.
    continues = bool(conversation) and conversation[-1]["role"] == "assistant"

    # Anthropic's clients expect no thinking unless they ask, and take the first block for the text.
    think = sampling.take_thinking_type(fields)
    think = bool(served.default_think) if think is None else think
    output = fields.take_object("output_config")
    translated = {
        "tools": [_tool(tool) for tool in fields.take_objects("tools")],
        **_tool_choice(fields.take_object("tool_choice")),
        "response_format": output.take("format", dict) or fields.take("output_format", dict),
        "reasoning_effort": output.take_word("effort", sampling.EFFORTS),
        "think": think,
        "include_reasoning": think,
        "continue_final_message": continues,
    }
    fields.left |= {key: value for key, value in translated.items() if value is not None}
    foreign.adopt(fields)
    return requests.from_conversation(conversation, fields, served)


def read_for_count(body: object, served: Served) -> Request:
    request = read(body, served)
    return replace(request, form=replace(request.form, stream=False, counts_only=True))


def _add_message(message: Fields, history: History) -> None:
    if (role := message.take_word("role", ("user", "assistant", "system"))) is None:
        raise message.complaint("role", "is missing")
    if not isinstance(message.left.get("content"), list):
        history.add_text(role, message.need("content", str))
    for block in message.take_objects("content"):
        match block.left.get("type"):
            case "thinking":
                history.add_reasoning(block.need("thinking", str))
            case "redacted_thinking":
                pass  # Only Anthropic can read it.
            case "tool_use":
                call_id, name = block.need("id", str), block.need("name", str)
                history.add_call(call_id, name, block.need("input", dict))
            case "tool_result":
                mark = "Error: " if block.take("is_error", bool) else ""
                text = mark + (block.take_text("content") or "")
                history.add_result(block.need("tool_use_id", str), text)
            case _:
                history.add_text(role, block.text())


def _tool(tool: Fields) -> Json:
    if (kind := tool.take("type", str)) not in (None, "custom"):
        fault = f"is a {kind!r} tool, which only Anthropic's models know"
        raise ApiError(f"`{tool.path}` {fault}; give tools with an `input_schema`", tool.path)
    name, description = tool.need("name", str), tool.take("description", str)
    schema, strict = tool.take("input_schema", dict), bool(tool.take("strict", bool))
    return function_tool(name, description, schema, strict=strict)


def _tool_choice(choice: Fields) -> Json:
    mode = _TOOL_CHOICES[choice.take_word("type", _TOOL_CHOICES) or "auto"]
    return {
        "tool_choice": mode or {"function": {"name": choice.need("name", str)}},
        "parallel_tool_calls": not choice.take("disable_parallel_tool_use", bool),
    }
