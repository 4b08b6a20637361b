"""Turns messages into tokens, so that only the template can write a control token."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from .. import _core
from .._reply import history, recognition
from .._reply.layout import Opening, opening_after
from .._reply.recognition import ToolFormat
from .._results import Token
from .._template.meter import Meter, OverLimitError
from ..errors import ArgumentError, TemplateError
from . import harmony
from .disguise import Disguise, Spellings, private_characters
from .messages import Conversation, MarkedText, Message
from .rendering import Rendering, thinking_variables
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
# No marker of reasoning is longer than this, with the white space after it.
_PROMPT_END_CHARACTERS = 64


@dataclass(frozen=True)
class Encoded:
    ids: list[int]
    opening: Opening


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
        self._harmony_tokens = harmony.markup_tokens(self.added_tokens)
        self.thinking = recognition.thinking_of(source or "", is_harmony=bool(self._harmony_tokens))

    @cached_property
    def turn_ends(self) -> list[int]:
        """The token with which the template closes a reply, if it has one."""
        return [token.id for token in self._end_tokens]

    @cached_property
    def tool_format(self) -> ToolFormat | None:
        spellings = {token.text for token in self.added_tokens}
        return recognition.tool_format(self._probe, self._source or "", spellings, self.thinking)

    def encode(self, messages: object, rendering: Rendering, context: int | None) -> Encoded:
        """The prompt that asks for the next reply, or for more of the last one."""
        conversation = self._conversation(messages, rendering, context)
        given = [*conversation.messages, conversation.variables, rendering.begun]
        taken = private_characters(given)
        if isinstance(template := self._template, str):
            raise TemplateError(template)
        with Meter(conversation.limits()) as meter:
            disguise = Disguise(taken | self._template_private_characters, meter)
            try:
                rendered = self._render(
                    template, conversation, disguise, meter, rendering.continues
                )
                added, opening = self._open_reply(rendered, conversation.messages[-1], rendering)
                rendered = meter.joined([rendered, added]) if added else rendered
            except OverLimitError as limit:
                raise conversation.error_for(limit) from None
            except TemplateError as refusal:
                raise TemplateError(disguise.remove(str(refusal))) from None
        swaps = [(stand_in, original) for original, stand_in in disguise.stand_ins.items()]
        ids = self._tokenizer.encode(rendered, swaps, context)
        for respelling in self._respellings if swaps else ():
            ids = respelling.apply(ids, rendered, disguise.stand_ins)
        return Encoded(ids, opening)

    def _conversation(
        self, messages: object, rendering: Rendering, context: int | None
    ) -> Conversation:
        """The checked messages and variables, in the form that the template expects."""
        variables = dict(rendering.variables)
        if self.thinking and rendering.think is not None:
            variables = thinking_variables(rendering.think) | variables
        if rendering.tools:
            variables["tools"] = (
                history.described(rendering.tools) if self._harmony_tokens else rendering.tools
            )
        conversation = Conversation(messages, variables, context)
        last = conversation.messages[-1]
        is_open = last["role"] == "assistant" and not last.get("tool_calls")
        if rendering.continues and not (is_open and isinstance(last.get("content"), str)):
            raise ArgumentError(
                "`continue_final_message` needs a last message from the assistant, with no calls"
            )
        if not (history.has_calls(conversation.messages) and self.tool_format):
            return conversation
        adapted = history.adapted(conversation.messages, self.tool_format, self._source or "")
        return Conversation(adapted, variables, context)

    def _open_reply(
        self, rendered: str, last: Message, rendering: Rendering
    ) -> tuple[str, Opening]:
        """The text to add to the template's, and where that leaves the reply."""
        end, added = rendered[-_PROMPT_END_CHARACTERS:], rendering.begun
        if rendering.continues and last["content"]:
            return added, opening_after("", last["content"] + added, self.thinking)
        if rendering.think is False and self.thinking:
            opening = opening_after(end, "", self.thinking)
            if opening is Opening.REASONING:
                added = f"{self.thinking.closer}\n\n{added}"
            elif opening is Opening.FREE and self._needs_empty_reasoning:
                added = self.thinking.empty + added
        return added, opening_after(end, added, self.thinking)

    def _render(
        self,
        template: "Template",
        conversation: Conversation,
        disguise: Disguise,
        meter: Meter,
        continues: bool,
    ) -> str:
        messages = [self._disguised(given, disguise, meter) for given in conversation.messages]
        if continues:
            # The mark shows where the content ends, and keeps its last spaces from being trimmed.
            mark = disguise.unused_character()
            messages[-1] = {
                **messages[-1],
                "content": meter.joined([messages[-1]["content"], mark]),
            }
        variables = disguise.apply(conversation.variables, self._markup)
        rendered = template.render(messages, variables, meter, add_generation_prompt=not continues)
        if continues:
            if (end := rendered.rfind(mark)) < 0:
                raise TemplateError("the model's chat template drops the message to continue")
            rendered = meter.track(rendered[:end])
        return disguise.without_escapes(rendered)

    def _disguised(self, given: Message, disguise: Disguise, meter: Meter) -> Message:
        # The assistant's own turns may hold markup that the model generated.
        is_reply = given["role"] == "assistant"
        hidden = self._controls if is_reply else self._markup
        has_channels = is_reply and self._harmony_tokens
        message = harmony.without_channels(given, meter) if has_channels else given
        disguised: Message = disguise.apply(message, hidden)
        if isinstance(content := message.get("content"), MarkedText):
            before, after = disguise.apply([content.before, content.after], hidden)
            disguised = {**disguised, "content": meter.joined([before, content.markup, after])}
        if (calls := message.get("tool_calls")) and (tools := self.tool_format):
            # What a call holds is data, which a tool's result or a user may have supplied.
            calls = disguise.apply(calls, self._markup)
            if tools.is_rendered:
                return {**disguised, "tool_calls": calls}
            written = meter.track(history.written(calls, tools.dialect))
            return {"role": given["role"], "content": meter.joined([disguised["content"], written])}
        return disguised

    def _probe(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """The prompt for some made-up messages, or nothing if the template refuses them."""
        if isinstance(template := self._template, str):
            return ""
        try:
            with Meter(Conversation(messages, variables, None).limits()) as meter:
                return template.render(messages, variables, meter, add_generation_prompt=True)
        except (TemplateError, OverLimitError):
            return ""

    @cached_property
    def _needs_empty_reasoning(self) -> bool:
        """Whether the model reasons, and its template has no switch for that. Some templates name
        the closer only to cut the reasoning out of another model's replies."""
        has_opener = self.thinking and self.thinking.opener in (self._source or "")
        on, off = (self._probe([_QUESTION], thinking_variables(think)) for think in (True, False))
        return on == off and bool(has_opener or self._harmony_tokens)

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
        return Spellings(token.text for token in tokens + self._harmony_tokens)

    @cached_property
    def _markup(self) -> Spellings:
        """Also the ordinary added tokens that the template knows, such as `<think>`."""
        source = self._source or ""
        known = [token for token in self.added_tokens if token.is_control or token.text in source]
        return Spellings(token.text for token in known + self._end_tokens + self._harmony_tokens)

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
            return [token for token in tokens if token not in self._harmony_tokens]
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
