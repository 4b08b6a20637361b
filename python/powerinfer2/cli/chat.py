"""A conversation in the terminal."""

import contextlib
import re
import resource
import sys
import textwrap
from collections.abc import Callable
from functools import partial

from .. import ArgumentError, Model, Options, StorageError
from .conversation import Conversation, saved_names, turn_starts
from .dialogue import Dialogue
from .keyboard import Keyboard, Typed
from .prompts import take_within_context
from .replies import ReplyPrinter, ReplyStyle
from .screen import notify, say

_HELP = '''\
/help      Show this list
/bye       Leave, as Ctrl-D does
/clear     Forget the conversation
/continue  Go on with the last answer
"""        Start and end a long message
\\          At a line's end: add a line
Ctrl-C     Stop an answer
Up, Down   Recall what you have typed'''
_COMMAND = re.compile(r"/(?:[a-z]+|\?)")
_RECALLED_CHARACTERS = 300


class Chat:
    """With `raw`, each text is continued by itself, and there is no conversation."""

    def __init__(
        self,
        model: Model,
        conversation: Conversation,
        options: Options,
        style: ReplyStyle,
        *,
        raw: bool,
    ) -> None:
        self._model, self._conversation, self._options = model, conversation, options
        self._style, self._raw = style, raw
        self._dialogue = Dialogue(model, conversation, options)

    def run(self, model_name: str) -> None:
        keyboard = Keyboard()
        if self._raw:
            self._model.stream("?", **self._options)  # A wrong option would spoil every turn.
            say("Each text is continued, with no chat template. /help lists the commands.")
        else:
            self._dialogue.check()
            say(f"Chatting with {model_name}. /help lists the commands, and /bye leaves.")
            self._introduce_conversation()
        while True:
            try:
                ask_for_result(self._conversation)
                if not self._take(keyboard.read()):
                    return None
            except EOFError:
                return print()
            except KeyboardInterrupt:
                print()
            except (ArgumentError, StorageError) as error:
                notify(f"error: {error}")

    def _introduce_conversation(self) -> None:
        name, messages = self._conversation.name, self._conversation.messages
        if starts := turn_starts(messages):
            turns = f"{len(starts)} turn{'s' * (len(starts) > 1)}"
            say(f"Resuming {name}, which has {turns}. It ended:")
            for message in (own for own in messages[starts[-1] :] if own["content"]):
                line = f"{message['role']}: {message['content'][: 2 * _RECALLED_CHARACTERS]}"
                say(textwrap.shorten(line, _RECALLED_CHARACTERS, placeholder=" ..."))
        elif name is not None:
            others = ", ".join(other for other in saved_names() if other != name)
            say(f"Starting {name}." + f" You also have: {others}." * bool(others))

    def _take(self, typed: Typed) -> bool:
        """Gives whether the chat goes on."""
        line = typed.text.strip()
        if typed.is_quoted or not _COMMAND.fullmatch(line):
            if line:
                self._show(partial(self._send, take_within_context(self._model, [typed.text])))
        elif line in ("/bye", "/exit", "/quit"):
            return False
        elif line in ("/help", "/?"):
            print(_HELP, file=sys.stderr)
        elif line == "/clear":
            self._conversation.clear()
            say("The conversation is forgotten.")
        elif line == "/continue":
            self._show(self._dialogue.continue_answer)
        else:
            say(f'{line} is not a command; see /help. To send it, type """{line}""".')
        return True

    def _send(self, text: str, printer: ReplyPrinter) -> None:
        if not self._raw:
            return self._dialogue.send(text, printer)
        for chunk in self._model.stream(text, **self._options):
            printer.write(chunk)
        return None

    def _show(self, answer: Callable[[ReplyPrinter], None]) -> None:
        printer, is_stopped = ReplyPrinter(self._style), True
        with contextlib.suppress(KeyboardInterrupt), printer:
            answer(printer)
            is_stopped = False
        if printer.last_chunk is None:
            if is_stopped:
                print()
                say("Stopped.")
            return
        stats = printer.last_chunk.stats
        if stats.prompt_tokens + stats.generated_tokens == self._model.runtime.context:
            say("The context is full, so it stopped.")
        speed, tokens = stats.decode_tokens_per_second, stats.generated_tokens
        say(f"[{tokens} tokens, {speed:.1f} tok/s, {_peak_mib()} MiB]")


def ask_for_result(conversation: Conversation) -> None:
    if calls := conversation.unanswered_calls():
        say(f"Your next message is the result of {calls[0]['function']['name']}.")


def _peak_mib() -> int:
    """macOS counts bytes, and Linux KiB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> (
        20 if sys.platform == "darwin" else 10
    )
