"""Checks a conversation's form and size before anything is copied, and sets its limits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .. import _arguments
from .._template.meter import Limits, OverLimitError
from ..errors import ArgumentError, TemplateError, context_overflow

Message = Mapping[str, Any]
"""A `role` and a `content`, and whatever else the model's template reads."""

_MAX_DEPTH = 64
_TYPICAL_CHARACTERS_PER_TOKEN = 4
_MOST_CHARACTERS_PER_TOKEN = 32
# Each string, number, list and dict counts as this many characters, beside its text.
_CHARACTERS_PER_VALUE = 16
# Room for text that the template drops, such as earlier reasoning. A server's request fits.
_SPARE_CHARACTERS = 1 << 20
_MAX_CHARACTERS = 64 << 20
_MAX_VALUES = 1_000_000


@dataclass(frozen=True, slots=True)
class MarkedText:
    """A message's `content` with control tokens in it, for markup that the template does not write.

    Only `markup` can spell a control token. `before` and `after` stay text, as any content does.
    """

    before: str
    markup: str
    after: str

    def __post_init__(self) -> None:
        for name in ("before", "markup", "after"):
            if not isinstance(part := getattr(self, name), str):
                raise _arguments.wrong_type(name, "a string", part)


class Conversation:
    """Messages and template variables that are well formed, and not far too large for `context`."""

    def __init__(self, messages: object, variables: Mapping[str, Any], context: int | None) -> None:
        if isinstance(messages, str | bytes) or not isinstance(messages, Sequence):
            raise _arguments.wrong_type("messages", "a list of messages", messages)
        if not messages:
            raise ArgumentError("`messages` is empty; give at least one")
        if context is not None and len(messages) > context:
            raise context_overflow(f"{len(messages):,} messages", len(messages), context)
        self.messages: Sequence[Message] = messages
        self.variables = variables
        self._context = context
        self._characters = self._values = 0
        self._most_characters = _MAX_CHARACTERS
        if context is not None:
            room = _SPARE_CHARACTERS + _MOST_CHARACTERS_PER_TOKEN * context
            self._most_characters = min(room, _MAX_CHARACTERS)
        for index, message in enumerate(messages):
            _check_form(f"messages[{index}]", message)
            self._count(message, 0)
        self._count(variables, 0)

    def limits(self) -> Limits:
        """The limits grow with the conversation, up to the size that its context can hold."""
        tokens, messages = self._typical_tokens, len(self.messages)
        if self._context is not None:
            tokens, messages = min(tokens, self._context), min(messages, self._context // 8)
        return Limits(
            # Many templates look through all the messages for each one.
            steps=2_000_000 + 256 * tokens + 32 * messages**2,
            memory=(6 << 20) + 384 * tokens,
            characters=(512 << 10) + _MOST_CHARACTERS_PER_TOKEN * tokens,
        )

    def error_for(self, limit: OverLimitError) -> ArgumentError:
        """Blames the conversation if it is larger than its context, and else the template."""
        if self._context is not None and self._typical_tokens > self._context:
            return context_overflow(
                f"about {self._typical_tokens:,} tokens", self._typical_tokens, self._context
            )
        return TemplateError(
            f"the model's chat template {limit} for these messages; use `generate` instead"
        )

    @property
    def _typical_tokens(self) -> int:
        return self._characters // _TYPICAL_CHARACTERS_PER_TOKEN

    def _count(self, value: object, depth: int) -> None:
        if depth > _MAX_DEPTH:
            raise ArgumentError(f"`messages` is nested more than {_MAX_DEPTH} deep")
        self._values += 1
        self._characters += _CHARACTERS_PER_VALUE
        if isinstance(value, str | bytes):
            self._characters += len(value)
        elif isinstance(value, MarkedText):
            self._characters += len(value.before) + len(value.markup) + len(value.after)
        if self._characters > self._most_characters:
            raise self._too_large(f"more than {self._most_characters:,} characters")
        if self._values > _MAX_VALUES:
            raise self._too_large(f"more than {_MAX_VALUES:,} values")
        if isinstance(value, Mapping):
            for key, item in value.items():
                self._count(key, depth + 2)
                self._count(item, depth + 2)
        elif isinstance(value, list | tuple):
            for item in value:
                self._count(item, depth + 1)

    def _too_large(self, size: str) -> ArgumentError:
        if self._context is None:
            return ArgumentError(f"`messages` has {size}; split it into parts")
        return context_overflow(size, max(self._typical_tokens, self._context + 1), self._context)


def _check_form(name: str, message: object) -> None:
    if not isinstance(message, Mapping):
        raise _arguments.wrong_type(name, "a dict with a role and a content", message)
    if "role" not in message or not ("content" in message or "tool_calls" in message):
        raise ArgumentError(f"`{name}` needs a 'role' and a 'content'")
    has_content = message.get("content") is not None or "tool_calls" not in message
    for key in ("role", "content") if has_content else ("role",):
        if not isinstance(message[key], str if key == "role" else (str, MarkedText)):
            raise _arguments.wrong_type(f"{name}[{key!r}]", "a string", message[key])
