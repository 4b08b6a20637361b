"""Conversations in the form that the library takes, which is that of OpenAI's chat API."""

from dataclasses import dataclass, field

from . import bodies
from .errors import ApiError
from .fields import Fields, Json

# Other servers obey these fields of a message. Fields that are unknown here are notes, such as
# `annotations`, which clients send back as they got them.
_UNSUPPORTED = ("prefix", "partial", "images", "tools")
_PARAGRAPH_BREAK = "\n\n"


def from_chat(fields: Fields) -> list[Json]:
    """Checks the `messages` of a chat request."""
    given, checked = fields.need("messages", list), []
    for index, item in enumerate(given):
        message = Fields(item, f"messages[{index}]")
        # With these fields, Mistral's and Moonshot's clients ask to continue the last message.
        for key in ("prefix", "partial") if index == len(given) - 1 else ():
            if message.take(key, bool):
                fields.left["continue_final_message"] = True
        checked.append(_message(message))
    return checked


def _message(fields: Fields) -> Json:
    role, path = fields.need("role", str), fields.path
    if role not in ("system", "developer", "user", "assistant", "tool"):
        raise ApiError(f"`{path}.role` must be system, developer, user, assistant or tool", path)
    if "function_call" in fields.left or "audio" in fields.left:
        raise ApiError(f"`{path}` has a function call or audio; use text and `tool_calls`", path)
    fields.refuse(_UNSUPPORTED)
    if role == "assistant":
        content = fields.take_text("content") or fields.take("refusal", str) or ""
        if isinstance(fields.left.get("reasoning"), str):  # OpenRouter's and vLLM's name.
            fields.left.setdefault("reasoning_content", fields.left["reasoning"])
    else:
        content = fields.need_text("content")
    message: Json = {"role": role.replace("developer", "system"), "content": content}
    others = ("name", "tool_call_id", "reasoning_content")
    message |= {key: text for key in others if (text := fields.take(key, str))}
    if calls := [_chat_call(call) for call in fields.take_objects("tool_calls")]:
        message["tool_calls"] = calls
    return message


def _chat_call(call: Fields) -> Json:
    function = call.need_object("function")
    return _call(call.take("id", str), function.need("name", str), take_arguments(function))


def _call(call_id: str | None, name: str, arguments: object) -> Json:
    named = {"id": call_id} if call_id else {}
    return {**named, "type": "function", "function": {"name": name, "arguments": arguments}}


def take_arguments(call: Fields) -> object:
    """The `arguments` of an earlier call: JSON text, or an object as ollama sends it."""
    if isinstance(call.left.get("arguments"), dict):
        return call.need("arguments", dict)
    try:
        return bodies.DECODER.decode(call.need("arguments", str) or "{}")
    except (ValueError, RecursionError):
        raise call.complaint("arguments", "is not JSON") from None


def with_description(messages: list[Json], description: str) -> list[Json]:
    """Shows a schema's description after the last user message, since any template takes one."""
    if not messages:
        return messages
    users = (index for index, message in enumerate(messages) if message["role"] == "user")
    index = max(users, default=0)
    note = f"{_PARAGRAPH_BREAK}Answer in JSON of this kind: {description}"
    described = messages[index] | {"content": messages[index]["content"] + note}
    return [*messages[:index], described, *messages[index + 1 :]]


@dataclass(slots=True)
class _Turn:
    role: str
    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    answered_call: str | None = None


class History:
    """Builds messages from the flat items of the Responses API, or from Anthropic's blocks.

    Many templates want one system message at the start, and then roles that alternate. So pieces
    of one role that follow each other become one message, and a later system text is the user's.
    """

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    def add_text(self, role: str, text: str) -> None:
        if role == "system":
            if not text:
                return
            if self._turns and self._turns[-1].role != "system":
                role = "user"
        self._turn_of(role).texts.append(text)

    def add_reasoning(self, text: str) -> None:
        if text:
            self._turn_of("assistant").reasoning.append(text)

    def add_call(self, call_id: str, name: str, arguments: object) -> None:
        self._turn_of("assistant").calls.append(_call(call_id, name, arguments))

    def add_result(self, call_id: str, text: str) -> None:
        self._turns.append(_Turn("tool", [text], answered_call=call_id))

    def messages(self) -> list[Json]:
        return [_joined(turn) for turn in self._turns]

    def _turn_of(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]


def _joined(turn: _Turn) -> Json:
    optional = {
        "reasoning_content": _PARAGRAPH_BREAK.join(turn.reasoning),
        "tool_calls": turn.calls,
        "tool_call_id": turn.answered_call,
    }
    message = {"role": turn.role, "content": _PARAGRAPH_BREAK.join(filter(None, turn.texts))}
    return message | {key: value for key, value in optional.items() if value}
