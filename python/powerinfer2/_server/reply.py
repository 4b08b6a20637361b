"""What the replies of all the APIs have in common."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from .. import Model
from .errors import ApiError
from .requests import ReplyForm
from .transcript import Call, Part, Step, Transcript
from .wire import Text


class Reply(ABC):
    """Turns a transcript into one API's text."""

    def __init__(self, form: ReplyForm, transcript: Transcript, model: Model, name: str) -> None:
        self._form, self._transcript, self._model, self._name = form, transcript, model, name
        self._id, self._created = os.urandom(12).hex(), int(time.time())

    @abstractmethod
    def whole(self) -> Iterator[str]:
        """The JSON of a finished reply that is not streamed."""


class StreamableReply(Reply):
    """A stream is `opening`, then `news` any number of times, and then `closing` or `failing`."""

    _sent_steps = 0

    @abstractmethod
    def opening(self) -> Iterable[str]:
        """The events that come before any text."""

    @abstractmethod
    def news(self) -> Iterable[str]:
        """The events for the steps that have been recorded since the last call."""

    def keep_alive(self) -> Iterable[str]:
        """Events that say nothing new, for clients that give up on a silent stream."""
        return ()

    @abstractmethod
    def closing(self) -> Iterable[str]:
        """The last events of a stream that has ended well."""

    @abstractmethod
    def failing(self, error: ApiError) -> Iterable[str]:
        """The last events of a stream that has failed."""


@dataclass(frozen=True)
class Block:
    """A run of reasoning, a run of content, or one call."""

    part: Part
    index: int
    """How many blocks come before it."""
    start: int
    stop: int
    """The block has the steps from `start` up to `stop`. An open block has none yet."""


class BlockReply(StreamableReply):
    """A reply whose one answer is a list of blocks, as in the Responses API and Anthropic's."""

    def __init__(self, form: ReplyForm, transcript: Transcript, model: Model, name: str) -> None:
        super().__init__(form, transcript, model, name)
        self._choice = transcript.choices[0]
        self._latest: Block | None = None

    @abstractmethod
    def _open(self, block: Block) -> Iterable[str]:
        """The events that start a block."""

    @abstractmethod
    def _extend(self, block: Block, step: Step) -> Iterable[str]:
        """The events that add a step to a block."""

    @abstractmethod
    def _close(self, block: Block) -> Iterable[str]:
        """The events that end a block."""

    def news(self) -> Iterator[str]:
        while (position := self._sent_steps) < len(self._transcript.order):
            step, self._sent_steps = self._choice.step(position), position + 1
            if started := _block_started_by(step, position, self._latest):
                yield from self._close_latest(position)
                self._latest = started
                yield from self._open(started)
            if step.text and self._latest:
                yield from self._extend(self._latest, step)

    def _close_latest(self, stop: int) -> Iterable[str]:
        return self._close(replace(self._latest, stop=stop)) if self._latest else ()

    def _blocks(self) -> Iterator[Block]:
        """All the blocks of a finished answer."""
        latest = None
        for position, step in enumerate(self._choice.steps()):
            if started := _block_started_by(step, position, latest):
                if latest:
                    yield replace(latest, stop=position)
                latest = started
        if latest:
            yield replace(latest, stop=len(self._choice))

    def _text(self, block: Block) -> Text:
        return Text(self._choice.step(position).text for position in range(block.start, block.stop))

    def _call(self, block: Block) -> Call:
        return self._choice.step(block.start).call()


def _block_started_by(step: Step, position: int, latest: Block | None) -> Block | None:
    if not step.text or (latest and latest.part is step.part and step.part is not Part.CALL):
        return None
    return Block(step.part, latest.index + 1 if latest else 0, position, position)
