"""A conversation in the terminal."""

import contextlib
import io
import resource
import sys

from .. import ArgumentError, Chunk, ContextError, Message, Model, Options
from .prompts import take_within_context
from .screen import Typist, notify, say

_HELP = (
    "Ctrl-C stops an answer, and Ctrl-D leaves. /clear starts afresh. End a line with \\ to go on."
)


class Chat:
    def __init__(self, model: Model, system: str | None, options: Options, *, raw: bool) -> None:
        self._model, self._options = model, options
        self._raw = system is None and (raw or not model.chat_template)
        self._system: list[Message] = (
            [] if system is None else [{"role": "system", "content": system}]
        )
        self._turns: list[list[Message]] = []

    def run(self) -> None:
        with contextlib.suppress(ImportError):
            import readline  # It gives `input` line editing and a history.

            if "libedit" not in (readline.__doc__ or ""):
                readline.parse_and_bind("set enable-bracketed-paste on")  # A paste is one message.
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(errors="replace")
        # A wrong option, or a template that refuses the system message, would spoil every turn.
        self._model.stream(self._prompt("?", 0), **self._options)
        say("Each text is continued, with no chat template." if self._raw else _HELP)
        while True:
            try:
                self._take(_read())
            except EOFError:
                return print()
            except KeyboardInterrupt:
                print()
            except ArgumentError as error:
                notify(f"error: {error}")

    def _take(self, text: str) -> None:
        if text.strip() == "/clear":
            self._turns.clear()
            say("The conversation is forgotten.")
        elif text.strip():
            self._make_room(take_within_context(self._model, [text]))
            self._answer(text)

    def _prompt(self, text: str, dropped: int) -> str | list[Message]:
        earlier = [message for turn in self._turns[dropped:] for message in turn]
        return text if self._raw else [*self._system, *earlier, {"role": "user", "content": text}]

    def _make_room(self, text: str) -> None:
        """Dropping turns means computing the rest again, so it frees half the context at once."""
        context = self._model.runtime.context

        def length(dropped: int) -> int:
            return len(self._model.tokenize(self._prompt(text, dropped)))

        if (alone := length(len(self._turns))) >= context:
            message = f"that takes {alone} tokens, but the context holds {context}; shorten it"
            raise ContextError(message, alone, context)
        room = min(self._options.get("max_tokens") or context, context // 4)
        if self._turns and length(0) + room > context:
            counts = range(1, len(self._turns))
            count = next((n for n in counts if length(n) <= context // 2), len(self._turns))
            del self._turns[:count]
            turns = f"{count} turns" if count > 1 else "turn"
            say(f"The context is full: dropped the oldest {turns}.")

    def _answer(self, text: str) -> None:
        chunks: list[Chunk] = []
        typist = Typist()
        with contextlib.suppress(KeyboardInterrupt):
            for chunk in self._model.stream(self._prompt(text, 0), **self._options):
                chunks.append(chunk)
                typist.write(chunk.text)
        typist.flush()
        print()
        if not chunks:
            return say("Stopped.")
        if not self._raw:
            reply = "".join(chunk.text for chunk in chunks)
            self._turns.append(
                [{"role": "user", "content": text}, {"role": "assistant", "content": reply}]
            )
        stats = chunks[-1].stats
        if stats.prompt_tokens + stats.generated_tokens == self._model.runtime.context:
            say("The context is full, so it stopped.")
        speed, tokens = stats.decode_tokens_per_second, stats.generated_tokens
        return say(f"[{tokens} tokens, {speed:.1f} tok/s, {_peak_mib()} MiB]")


def _read() -> str:
    lines = [input("> ")]
    while lines[-1].endswith("\\"):
        lines[-1:] = [lines[-1][:-1], input("  ")]
    return "\n".join(lines)


def _peak_mib() -> int:
    """macOS counts bytes, and Linux KiB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> (
        20 if sys.platform == "darwin" else 10
    )
