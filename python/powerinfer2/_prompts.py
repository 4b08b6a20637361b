"""From text, messages or ids to the tokens that the engine is given."""

import os
import threading
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import cast

from . import _arguments, _core
from ._chat import ChatFormat, Message, Rendering
from ._context_advice import offering_q8
from ._reply.layout import Opening
from ._results import Runtime
from .errors import ArgumentError, ContextError, context_overflow

_JUDGED_CHARACTERS = 1 << 19
# Texts to encode a continuation behind. One that merges with it is passed over for the next.
_ANCHORS = ("\n", "0", "\U000f0000")


@dataclass(frozen=True, slots=True)
class Prompt:
    """A prompt's token ids, as `Model.encode_prompt` gives them. It can stand for any prompt."""

    ids: Sequence[int]
    is_reply: bool = False
    """Whether the answer starts a text, as a chat's reply does, and does not continue one. Such
    an answer loses the space that some tokenizers put before every text."""
    opening: Opening | None = field(default=None, compare=False, repr=False)
    """Where the template has left a reply, such as inside its reasoning."""


PromptLike = str | Sequence[Message] | Sequence[int] | Prompt


def is_conversation(prompt: object) -> bool:
    """Judges by the first item. Strings count too, so that their error speaks of messages."""
    if isinstance(prompt, str | bytes) or not isinstance(prompt, Sequence):
        return False
    return not prompt or isinstance(prompt[0], Mapping | str)


class PromptEncoder:
    """A model's tokenizer and chat template."""

    def __init__(self, tokenizer: _core.Tokenizer, info: _core.ModelInfo, runtime: Runtime) -> None:
        self.tokenizer, self._runtime = tokenizer, runtime
        self.chat = ChatFormat(tokenizer, info.chat_template, info.named_tokens)
        self._vocabulary_size, self._context = info.vocabulary, runtime.context
        # By process id: in a forked child, the parent's lock may be held by a thread that is gone.
        self._locks: dict[int, threading.RLock] = defaultdict(threading.RLock)

    @property
    def workspace(self) -> "threading.RLock":
        """The memory budget has room to render, encode or compile one thing at a time."""
        return self._locks[os.getpid()]

    def prompt(self, prompt: object, rendering: Rendering) -> Prompt:
        """The tokens of any kind of prompt, which must fit the context."""
        with offering_q8(self._runtime):
            return self._prompt(prompt, rendering)

    def _prompt(self, prompt: object, rendering: Rendering) -> Prompt:
        if is_conversation(prompt):
            with self.workspace:
                encoded = self.chat.encode(prompt, rendering, self._context)
            is_reply = not (rendering.continues and encoded.opening is Opening.CONTINUED)
            return Prompt(encoded.ids, is_reply, encoded.opening)
        is_from_messages = isinstance(prompt, Prompt) and (prompt.is_reply or prompt.opening)
        if rendering.variables or (rendering.tools and not is_from_messages):
            raise ArgumentError("`tools` and `chat_template_kwargs` need messages, not a prompt")
        if rendering.begun:
            raise ArgumentError("`opening` needs messages; add it to the prompt instead")
        if rendering.continues:
            raise ArgumentError("`continue_final_message` needs messages, not a prompt")
        if isinstance(prompt, Prompt):
            return Prompt(self._ids("prompt", prompt.ids), bool(prompt.is_reply), prompt.opening)
        if isinstance(prompt, str):
            return Prompt(self._text(_arguments.text("prompt", prompt), adds_bos=True))
        return Prompt(self._ids("prompt", prompt))

    def continuation(self, name: str, continuation: object) -> list[int]:
        """The tokens of a text by itself, with no BOS and no space before it, or checked ids."""
        if not isinstance(continuation, str):
            return self._ids(name, continuation)
        text = _arguments.text(name, continuation)
        if not self._adds_first_space:
            return self._text(text, adds_bos=False)
        for anchor in _ANCHORS:
            anchor_ids = self.tokenizer.encode(anchor, [], None)
            ids = self._text(anchor + text, adds_bos=False, spare_tokens=len(anchor_ids))
            if ids[: len(anchor_ids)] == anchor_ids:
                return ids[len(anchor_ids) :]
        raise ArgumentError(f"`{name}` cannot be encoded without a space before it; give its ids")

    @cached_property
    def _adds_first_space(self) -> bool:
        ids = self.tokenizer.encode("a", [], None)
        return b"".join(map(self.tokenizer.token_bytes, ids)).startswith(b" ")

    def _ids(self, name: str, ids: object) -> list[int]:
        if isinstance(ids, bytes | bytearray | Mapping | set) or not isinstance(ids, Collection):
            raise _arguments.wrong_type(name, "a string or a list of token ids", ids)
        if len(ids) > self._context:
            raise context_overflow(f"{len(ids)} tokens", len(ids), self._context)
        return _arguments.token_ids(ids, self._vocabulary_size)

    def _text(self, text: str, *, adds_bos: bool, spare_tokens: int = 0) -> list[int]:
        # The tokenizer adds no BOS to a text that comes with a list of stand-ins.
        stand_ins = None if adds_bos else cast(list[tuple[str, str]], [])
        with self.workspace:
            self._refuse_by_its_start(text)
            return self.tokenizer.encode(text, stand_ins, self._context + spare_tokens)

    def _refuse_by_its_start(self, text: str) -> None:
        """The tokenizer needs a UTF-8 copy of any text but ASCII, which a huge one is spared."""
        if len(text) > _JUDGED_CHARACTERS and not text.isascii():
            try:
                self.tokenizer.encode(text[:_JUDGED_CHARACTERS], None, 2 * self._context)
            except ContextError as error:
                tokens = error.tokens * len(text) // _JUDGED_CHARACTERS
                raise context_overflow(f"about {tokens} tokens", tokens, self._context) from None
