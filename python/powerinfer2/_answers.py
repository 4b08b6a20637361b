"""From the engine's steps to chunks and whole answers, for `for` and for `async for`."""

import contextlib
import io
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Sequence
from dataclasses import fields
from operator import attrgetter

from . import _core
from ._cancellation import Cancellation, cancelled_on_exit
from ._model_file import ModelFile, marking_damage
from ._results import Chunk, Generation, Logprob, Stats
from .errors import StateError

Chunks = Generator[Chunk, None, None]

_stats_fields = attrgetter(*(field.name for field in fields(Stats)))


def chunks_of(
    answers: _core.Answers, prompt_lengths: Sequence[int], files: Sequence[ModelFile]
) -> Chunks:
    """Yields until each answer has had a last chunk. `prompt_lengths` has one for each answer."""
    unfinished = {index: _stats_at_start(length) for index, length in enumerate(prompt_lengths)}
    try:
        while unfinished:
            with marking_damage(files):
                if (step := answers.next()) is None:
                    break
            chunk = _chunk(step)
            unfinished[chunk.index] = chunk.stats
            if chunk.finish_reason:
                del unfinished[chunk.index]
            yield chunk
    finally:
        with contextlib.suppress(StateError):  # A closed model has nothing left to free.
            answers.close()
    for index, stats in unfinished.items():
        yield Chunk("", [], "cancelled", stats, index, [])


def _chunk(step: _core.Step) -> Chunk:
    token, logprob = step.token, step.logprob
    return Chunk(
        text=step.text,
        tokens=[] if token is None else [token],
        finish_reason=step.finish_reason,
        stats=Stats(*_stats_fields(step.stats)),
        index=step.index,
        logprobs=[] if token is None or logprob is None else [Logprob(token, logprob, step.top)],
    )


def _stats_at_start(prompt_tokens: int) -> Stats:
    zeros = dict.fromkeys((field.name for field in fields(Stats)), 0)
    return Stats(**zeros | {"prompt_tokens": prompt_tokens})


class _PartialAnswer:
    """An unfinished answer. Keeping its chunks would take ten times the memory."""

    def __init__(self) -> None:
        self.text = io.StringIO(newline="")
        self.tokens: list[int] = []
        self.logprobs: list[Logprob] = []


def gather(chunks: Iterable[Chunk]) -> list[Generation]:
    """The whole answers, in the order of their indices."""
    partials: dict[int, _PartialAnswer] = {}
    finished: dict[int, Generation] = {}
    for chunk in chunks:
        if (partial := partials.get(chunk.index)) is None:
            partial = partials[chunk.index] = _PartialAnswer()
        partial.text.write(chunk.text)
        partial.tokens += chunk.tokens
        partial.logprobs += chunk.logprobs
        if reason := chunk.finish_reason:
            text = partials.pop(chunk.index).text.getvalue()
            finished[chunk.index] = Generation(
                text, partial.tokens, reason, chunk.stats, partial.logprobs
            )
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
