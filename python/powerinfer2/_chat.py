"""Turns messages into tokens, so that only the template can write a control token."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from . import _arguments, _core
from .errors import ArgumentError, TemplateError

if TYPE_CHECKING:
    from ._template import Template

Message = Mapping[str, Any]
"""A `role` and a `content`, and whatever else the model's template reads."""

_PRIVATE_USE = range(0xF0000, 0xFFFFE)
_MAX_DEPTH = 64


class Opened(str):
    """A message's text, before which go more text and then markup that is to be taken as such."""

    before: str
    opening: str


def _checked(messages: object) -> list[Message]:
    if isinstance(messages, str | bytes) or not isinstance(messages, Sequence):
        raise _arguments.wrong_type("messages", "a list of messages", messages)
    if not messages:
        raise ArgumentError("`messages` is empty; give at least one")
    checked: list[Message] = []
    for index, message in enumerate(messages):
        name = f"messages[{index}]"
        if not isinstance(message, Mapping):
            raise _arguments.wrong_type(name, "a dict with a role and a content", message)
        if "role" not in message or not {"content", "tool_calls"} & message.keys():
            raise ArgumentError(f"`{name}` needs a 'role' and a 'content'")
        _arguments.text(f"{name}['role']", message["role"])
        if message.get("content") is not None or "tool_calls" not in message:
            _arguments.text(f"{name}['content']", message["content"])
        checked.append(message)
    return checked


def _pattern(spellings: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of any spelling, and of any start of one that ends the text.

    The second kind matters because a template may join two messages.
    """
    whole = {spelling for spelling in spellings if spelling.strip()}
    starts = {spelling[:end] for spelling in whole for end in range(1, len(spelling))}
    either = ["|".join(map(re.escape, sorted(texts))) or "(?!)" for texts in (whole, starts)]
    return re.compile(rf"(?={either[0]}|(?:{either[1]})\s*\Z).", re.DOTALL)


class _Disguise:
    """Swaps characters for stand-ins that occur nowhere else. The tokenizer swaps them back."""

    def __init__(self, taken: str) -> None:
        self._unused = (chr(code) for code in _PRIVATE_USE if chr(code) not in taken)
        self.stand_ins: dict[str, str] = {}

    def apply(self, value: object, pattern: re.Pattern[str], depth: int = 0) -> Any:
        if depth > _MAX_DEPTH:
            raise ArgumentError(f"`messages` is nested more than {_MAX_DEPTH} deep")
        if isinstance(value, str):
            return pattern.sub(self._stand_in, _arguments.text("messages", value))
        if isinstance(value, Mapping):
            return dict(self.apply(list(value.items()), pattern, depth))
        if isinstance(value, list | tuple):
            return [self.apply(item, pattern, depth + 1) for item in value]
        return value

    def _stand_in(self, match: re.Match[str]) -> str:
        if match[0] not in self.stand_ins:
            stand_in = next(self._unused, None)
            if stand_in is None:
                raise ArgumentError("`messages` uses every private-use character; remove some")
            self.stand_ins[match[0]] = stand_in
        return self.stand_ins[match[0]]


class ChatFormat:
    """A model's template and control tokens."""

    def __init__(
        self, tokenizer: _core.Tokenizer, source: str | None, variables: Mapping[str, str]
    ) -> None:
        self._tokenizer = tokenizer
        self._source = source
        self._variables = variables
        self._added = tokenizer.added_tokens()

    @cached_property
    def _template(self) -> "Template":
        if self._source is None:
            raise TemplateError("this model has no chat template; give it plain text, not messages")
        from ._template import Template  # Jinja takes longer to import than a small model to load.

        return Template(self._source, self._variables)

    @cached_property
    def _controls(self) -> re.Pattern[str]:
        return _pattern(spelling for _, spelling, control in self._added if control)

    @cached_property
    def _markup(self) -> re.Pattern[str]:
        """Also the ordinary added tokens that the template knows, such as `<think>`."""
        source = self._source or ""
        return _pattern(text for _, text, control in self._added if control or text in source)

    @cached_property
    def turn_ends(self) -> list[int]:
        """The control token with which the template closes a reply, if it has one."""
        reply = "\U000f0000"
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": reply}]
        try:
            rendered = self._template.render(turns, {}, add_generation_prompt=False)
        except TemplateError:
            return []
        after = rendered.partition(reply)[2].lstrip()
        return [id_ for id_, text, control in self._added if control and after.startswith(text)]

    def encode(
        self, messages: object, variables: Mapping[str, Any], context: int | None, opening: str = ""
    ) -> list[int]:
        """The prompt that asks for the next reply, and the `opening` that it must have."""
        checked, template = _checked(messages), self._template
        disguise = _Disguise(template.render(checked, variables, add_generation_prompt=True))
        # The assistant's own turns may hold markup that the model generated.
        disguised = [
            disguise.apply(
                message, self._controls if message["role"] == "assistant" else self._markup
            )
            for message in checked
        ]
        for message, own in zip(checked, disguised, strict=True):
            if isinstance(content := message.get("content"), Opened):
                before = disguise.apply(content.before, self._controls)
                own["content"] = before + content.opening + own["content"]
        variables = disguise.apply(variables, self._markup)
        rendered = template.render(disguised, variables, add_generation_prompt=True) + opening
        swaps = [(stand_in, original) for original, stand_in in disguise.stand_ins.items()]
        for stand_in, _ in swaps:  # `tojson(ensure_ascii=true)` spells it as an escape.
            rendered = rendered.replace(json.dumps(stand_in)[1:-1], stand_in)
        return self._tokenizer.encode(_arguments.text("messages", rendered), swaps, context)
