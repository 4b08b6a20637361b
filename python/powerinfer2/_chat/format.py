"""Turns messages into tokens, so that only the template can write a control token."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from .. import _core
from .._results import Token
from .._template.meter import Meter, OverLimitError
from ..errors import TemplateError
from . import harmony
from .disguise import Disguise, Spellings, private_characters
from .messages import Conversation, MarkedText, Message
from .turn_ends import Respelling, closing_tokens

if TYPE_CHECKING:
    from .._template.template import Template

_REPLY_TEXT = "\U000f0000"
_QUESTION = {"role": "user", "content": "?"}
_REPLY = {"role": "assistant", "content": _REPLY_TEXT}
# Messages and variables that show how a reply is closed. The second pair is for templates that
# insist on a system message, on reasoning, or on a list of tools.
_PROBES: list[tuple[list[Message], dict[str, Any]]] = [
    ([_QUESTION, _REPLY], {}),
    (
        [_QUESTION | {"role": "system"}, _QUESTION, _REPLY | {"reasoning_content": "?"}],
        {"tools": []},
    ),
]


class ChatFormat:
    """A model's template and control tokens."""

    def __init__(
        self, tokenizer: _core.Tokenizer, source: str | None, variables: Mapping[str, str]
    ) -> None:
        self._tokenizer = tokenizer
        self._source = source
        self._variables = variables
        self.added_tokens = [
            Token(token.id, token.text, token.is_control)
            for token in sorted(tokenizer.added_tokens(), key=lambda token: token.id)
        ]
        self._dividers = harmony.dividers(self.added_tokens)

    @cached_property
    def turn_ends(self) -> list[int]:
        """The token with which the template closes a reply, if it has one."""
        return [token.id for token in self._end_tokens]

    def encode(
        self, messages: object, variables: Mapping[str, Any], context: int | None, opening: str = ""
    ) -> list[int]:
        """The prompt that asks for the next reply, and the `opening` that it must have."""
        conversation = Conversation(messages, variables, context)
        taken = private_characters([*conversation.messages, variables, opening])
        if isinstance(template := self._template, str):
            raise TemplateError(template)
        with Meter(conversation.limits()) as meter:
            disguise = Disguise(taken | self._template_private_characters, meter)
            try:
                rendered = self._render(template, conversation, disguise, meter)
                rendered = meter.joined([rendered, opening]) if opening else rendered
            except OverLimitError as limit:
                raise conversation.error_for(limit) from None
            except TemplateError as refusal:
                raise TemplateError(disguise.remove(str(refusal))) from None
        swaps = [(stand_in, original) for original, stand_in in disguise.stand_ins.items()]
        ids = self._tokenizer.encode(rendered, swaps, context)
        for respelling in self._respellings if swaps else ():
            ids = respelling.apply(ids, rendered, disguise.stand_ins)
        return ids

    def _render(
        self, template: "Template", conversation: Conversation, disguise: Disguise, meter: Meter
    ) -> str:
        messages = []
        for given in conversation.messages:
            # The assistant's own turns may hold markup that the model generated.
            is_reply = given["role"] == "assistant"
            hidden = self._controls if is_reply else self._markup
            has_channels = is_reply and self._dividers
            message = harmony.without_channels(given, meter) if has_channels else given
            disguised = disguise.apply(message, hidden)
            if isinstance(content := message.get("content"), MarkedText):
                before, after = disguise.apply([content.before, content.after], hidden)
                disguised = disguised | {"content": meter.joined([before, content.markup, after])}
            messages.append(disguised)
        variables = disguise.apply(conversation.variables, self._markup)
        rendered = template.render(messages, variables, meter, add_generation_prompt=True)
        return disguise.without_escapes(rendered)

    @cached_property
    def _template(self) -> "Template | str":
        """The template, or what is wrong with it, so that a failure is not repeated."""
        if self._source is None:
            return "this model has no chat template; give it plain text, not messages"
        # Jinja takes longer to import than a small model takes to load.
        from .._template.template import Template

        try:
            return Template(self._source, self._variables)
        except TemplateError as error:
            return str(error)

    @cached_property
    def _template_private_characters(self) -> set[str]:
        template = self._template
        return set() if isinstance(template, str) else private_characters([*template.literals()])

    @cached_property
    def _controls(self) -> Spellings:
        """What no message may write: the control tokens, and the tokens that open or end a turn."""
        tokens = [token for token in self.added_tokens if token.is_control] + self._end_tokens
        return Spellings(token.text for token in tokens + self._dividers)

    @cached_property
    def _markup(self) -> Spellings:
        """Also the ordinary added tokens that the template knows, such as `<think>`."""
        source = self._source or ""
        known = [token for token in self.added_tokens if token.is_control or token.text in source]
        return Spellings(token.text for token in known + self._end_tokens + self._dividers)

    @cached_property
    def _end_tokens(self) -> list[Token]:
        for messages, variables in _PROBES:
            try:
                closing = self._closing(messages, variables)
            except TemplateError:
                continue
            except OverLimitError:
                break
            tokens = closing_tokens(self._tokenizer, self.added_tokens, closing)
            return [token for token in tokens if token not in self._dividers]
        return []

    @cached_property
    def _respellings(self) -> list[Respelling]:
        ordinary = (token for token in self._end_tokens if not token.is_control)
        return [Respelling(self._tokenizer, token) for token in ordinary]

    def _closing(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        """What the template writes after the reply that ends `messages`."""
        if isinstance(template := self._template, str):
            return ""
        # Some templates close a turn only when another follows.
        for turns in (messages, [*messages, _QUESTION]):
            with Meter(Conversation(turns, variables, None).limits()) as meter:
                rendered = template.render(turns, variables, meter, add_generation_prompt=False)
            if closing := rendered.partition(_REPLY_TEXT)[2].lstrip():
                break
        return closing
