"""Runs requests on the model one after another, on a thread of their own."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, cast

from .. import _arguments, _core
from .._model import Model
from .._results import Chunk
from ..errors import GpuError, InternalError, StateError
from .errors import ApiError
from .requests import Request


class Job:
    """One request. The model never waits for its client: chunks queue up, a context at most."""

    def __init__(self, request: Request) -> None:
        self._request: Request | None = request
        self._loop = asyncio.get_running_loop()
        self._cancellation = _core.Cancellation()
        self._news: asyncio.Queue[Chunk | Exception | bool] = asyncio.Queue()
        self.future: Future[None] | None = None
        self.cancelled = self.lost_model = False

    def run(self, model: Model) -> None:
        """Posts true once the request is accepted, then its chunks, and then false."""
        if (request := self._request) is None:
            return
        toolbox = request.toolbox
        try:
            if request.is_chat or isinstance(request.prompt, str):
                opening = toolbox.convention.opening if toolbox and toolbox.forced else ""
                prompt, context = cast(Any, request.prompt), model.runtime.context
                ids = model._encode(prompt, request.options, context, opening)
            else:
                ids = _arguments.token_ids(request.prompt, model._vocabulary)
            chunks = model._start(
                ids,
                request.options,
                request.choices,
                is_reply=request.is_chat,
                cancellation=self._cancellation,
            )
            self._post(True)
            for chunk in chunks:
                self._post(chunk)
            self._post(False)
        except Exception as error:
            self.lost_model = isinstance(error, GpuError | InternalError | StateError)
            self._post(error)

    def _post(self, news: Chunk | Exception | bool) -> None:
        if not self.cancelled:
            self._loop.call_soon_threadsafe(self._news.put_nowait, news)

    def cancel(self) -> None:
        # The executor holds on to a cancelled job until its turn comes.
        self.cancelled, self._request = True, None
        self._cancellation.cancel()
        self._news.put_nowait(False)
        if self.future:
            self.future.cancel()

    async def _next(self) -> Chunk | bool:
        if isinstance(news := await self._news.get(), Exception):
            raise news
        return news

    async def accepted(self) -> bool:
        """Waits for its turn, and raises what is wrong with it. False if it was cancelled."""
        return await self._next() is True

    async def chunks(self) -> AsyncIterator[Chunk]:
        while not self.cancelled and isinstance(news := await self._next(), Chunk):
            yield news


class Worker:
    def __init__(self, model: Model, most_waiting: int) -> None:
        self._model, self._most_waiting = model, most_waiting
        self._thread = ThreadPoolExecutor(1, "pi2-server")
        self._jobs: set[Job] = set()
        """Those that have a client."""
        self.lost_model = False

    def submit(self, request: Request) -> Job:
        """The caller must `drop` the job."""
        if self.unfinished() > self._most_waiting:
            message = f"the queue of {self._most_waiting} requests is full; try again later"
            raise ApiError(message, status=429, code="queue_full")
        job = Job(request)
        job.future = self._thread.submit(job.run, self._model)
        self._jobs.add(job)
        return job

    def unfinished(self) -> int:
        return sum(not job.future.done() for job in self._jobs if job.future)

    def drop(self, job: Job) -> None:
        job.cancel()
        self._jobs.discard(job)
        self.lost_model |= job.lost_model

    def cancel_all(self) -> None:
        for job in self._jobs:
            job.cancel()

    def close(self) -> None:
        self.cancel_all()
        self._thread.shutdown()
