"""From the engine's steps to chunks and whole answers, for `for` and for `async for`."""

import contextlib
import io
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, fields
from operator import attrgetter

from . import _core
from ._cancellation import Cancellation, cancelled_on_exit
from ._model_file import ModelFile, marking_damage
from ._reply.plan import ReplyPlan
from ._reply.reader import ReplyReader
from ._results import Chunk, Generation, Logprob, Stats, ToolCall
from .errors import StateError

Chunks = Generator[Chunk, None, None]

_stats_fields = attrgetter(*(field.name for field in fields(Stats)))


@dataclass(frozen=True)
class Expected:
    """What is known of an answer before its first token."""

    prompt_tokens: int
    plan: ReplyPlan
    stop: Sequence[str]


def chunks_of(
    answers: _core.Answers, expected: Sequence[Expected], files: Sequence[ModelFile]
) -> Chunks:
    """Yields until each of the `expected` answers has had a last chunk."""
    unfinished = {index: _Unfinished(index, own) for index, own in enumerate(expected)}
    try:
        while unfinished:
            with marking_damage(files):
                if (step := answers.next()) is None:
                    break
            chunk = unfinished[step.index].chunk(step)
            if chunk.finish_reason:
                del unfinished[chunk.index]
            yield chunk
    finally:
        with contextlib.suppress(StateError):  # A closed model has nothing left to free.
            answers.close()
    for answer in unfinished.values():
        yield answer.cancelled()


class _Unfinished:
    """Makes one answer's chunks."""

    def __init__(self, index: int, expected: Expected) -> None:
        self._index, self._expected = index, expected
        self._stats = _stats_at_start(expected.prompt_tokens)
        self._reader = ReplyReader(expected.plan.layout)

    def chunk(self, step: _core.Step) -> Chunk:
        token, text, stop = step.token, step.text, step.stop_string
        parts = self._reader.feed(self._with_markup(text, token), step.finish_reason)
        self._stats = Stats(*_stats_fields(step.stats))
        scored = step.likelihood
        return Chunk(
            text=text,
            tokens=[] if token is None else [token],
            finish_reason=step.finish_reason,
            stats=self._stats,
            index=self._index,
            logprobs=[Logprob(token, scored.logprob, scored.top)]
            if token is not None and scored
            else [],
            reasoning=parts.reasoning,
            content=parts.content,
            tool_calls=parts.tool_calls,
            stop_string=None if stop is None else self._expected.stop[stop],
        )

    def _with_markup(self, text: str, token: int | None) -> str:
        """A step's text as the reader needs it."""
        plan = self._expected.plan
        if token is None:
            return text
        text += plan.dividers.get(token, "")
        return text.removesuffix(plan.strays.get(token, "")) if self._reader.is_in_content else text

    def cancelled(self) -> Chunk:
        parts = self._reader.feed("", "cancelled")
        return Chunk(
            "", [], "cancelled", self._stats, self._index, [], parts.reasoning, parts.content
        )


def _stats_at_start(prompt_tokens: int) -> Stats:
    zeros = dict.fromkeys((field.name for field in fields(Stats)), 0)
    return Stats(**zeros | {"prompt_tokens": prompt_tokens})


class _PartialAnswer:
    """An unfinished answer. Keeping its chunks would take ten times the memory."""

    def __init__(self) -> None:
        self._text, self._reasoning, self._content = (io.StringIO(newline="") for _ in range(3))
        self._tokens: list[int] = []
        self._logprobs: list[Logprob] = []
        self._calls: list[ToolCall] = []

    def add(self, chunk: Chunk) -> Generation | None:
        """The whole answer, if this is its last chunk."""
        self._text.write(chunk.text)
        self._reasoning.write(chunk.reasoning)
        self._content.write(chunk.content)
        self._tokens += chunk.tokens
        self._logprobs += chunk.logprobs
        self._calls += chunk.tool_calls
        if chunk.finish_reason is None:
            return None
        text, content = self._text.getvalue(), self._content.getvalue()
        return Generation(
            text=text,
            tokens=self._tokens,
            finish_reason=chunk.finish_reason,
            stats=chunk.stats,
            logprobs=self._logprobs,
            reasoning=self._reasoning.getvalue(),
            content=text if content == text else content,  # One copy will do for both.
            tool_calls=self._calls,
            stop_string=chunk.stop_string,
        )


def gather(chunks: Iterable[Chunk]) -> list[Generation]:
    """The whole answers, in the order of their indices."""
    partials: dict[int, _PartialAnswer] = defaultdict(_PartialAnswer)
    finished: dict[int, Generation] = {}
    for chunk in chunks:
        if whole := partials[chunk.index].add(chunk):
            finished[chunk.index] = whole
            del partials[chunk.index]
    return [finished[index] for index in sorted(finished)]


async def from_a_thread(
    start: Callable[[Cancellation], Chunks], cancellation: Cancellation | None
) -> AsyncGenerator[Chunk, None]:
    """Starts, reads and closes a stream on a new thread.

    The loop's default executor has few threads, and streams that queued for them would be left
    out of the running batch.
    """
    # Programs that do without `astream` are spared the memory of these modules.
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    def started(cancellation: Cancellation) -> Chunks:
        yield from start(cancellation)

    loop, thread = asyncio.get_running_loop(), ThreadPoolExecutor(1, "pi2-astream")
    with cancelled_on_exit(cancellation) as dependent:
        chunks = started(dependent)
        try:
            while chunk := await loop.run_in_executor(thread, next, chunks, None):
                yield chunk
        finally:
            with contextlib.suppress(RuntimeError):  # The interpreter is shutting down.
                thread.submit(chunks.close)
            thread.shutdown(wait=False)
