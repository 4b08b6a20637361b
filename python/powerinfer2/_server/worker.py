"""The queue. Jobs start in order, and run together as far as their memory allows.

One thread prepares all the jobs, so that the peaks of parsing and rendering fall on one heap. A
job then reads its answers on a thread of its own, which joins it to the model's running batch.
All the bookkeeping here is done on the event loop.
"""

import asyncio
import concurrent.futures
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from .clients import Clients
from .errors import ApiError
from .job import Job, outgrown
from .turn import Turn


class Worker:
    def __init__(self, clients: Clients, turn: Turn, *, parallel: int, max_queue: int) -> None:
        self._clients, self._turn = clients, turn
        self._parallel, self._max_queue = parallel, max_queue
        self._preparer = ThreadPoolExecutor(1, "pi2-prepare")
        self._waiting: deque[Job] = deque()
        """The jobs that have not started, of which the first may be in preparation."""
        self._running: dict[Job, asyncio.Task[None]] = {}
        """A cancelled job stays here, and keeps its memory, until its thread has left the model."""
        self._short_of_memory: set[Job] = set()
        self._starter: asyncio.Task[None] | None = None
        self._calls: set[Future[None]] = set()
        self._job_left = asyncio.Event()
        self._is_closed = self.lost_model = False

    def submit(self, job: Job) -> None:
        """The caller must `drop` the job."""
        if self._is_closed:
            raise ApiError("the server is shutting down", status=503)
        if self.unfinished() >= self._parallel + self._max_queue:
            message = f"the queue of {self._max_queue} requests is full; try again later"
            raise ApiError(message, status=429, code="queue_full")
        self._waiting.append(job)
        if self._starter is None or self._starter.done():
            self._starter = asyncio.create_task(self._start_in_order())

    def unfinished(self) -> int:
        return len(self._waiting) + sum(not job.is_over for job in self._running)

    def drop(self, job: Job) -> None:
        job.cancel()
        if job in self._waiting:
            self._waiting.remove(job)
        self._job_left.set()  # It wakes all that wait at this moment.
        self._job_left.clear()

    def close(self) -> None:
        """Cancels every job, and refuses new ones."""
        self._is_closed = True
        for job in [*self._waiting, *self._running]:
            self.drop(job)

    def wait_until_idle(self, seconds: float) -> bool:
        """Whether all threads have left the model within that time."""
        return not concurrent.futures.wait(self._calls.copy(), seconds).not_done

    async def _start_in_order(self) -> None:
        while self._waiting:
            await self._start(self._waiting[0])

    async def _start(self, job: Job) -> None:
        while len(self._running) >= self._parallel and not job.is_over:
            await self._job_left.wait()
        while not job.accepted and await self._wait_for_memory(job):
            await self._call(self._preparer, partial(job.advance, self._turn.size))
        if job.error:
            await self._finish(job, self._preparer)
        else:
            self._waiting.remove(job)
            self._running[job] = asyncio.create_task(self._run(job))

    async def _run(self, job: Job) -> None:
        thread, advance = ThreadPoolExecutor(1, "pi2-answer"), partial(job.advance, self._turn.size)
        try:
            await self._call(thread, advance)
        except RuntimeError:
            job.error = ApiError("the system has no thread to spare; try again later", status=503)
            await self._finish(job, self._preparer)
            return
        while await self._wait_for_memory(job):
            await self._call(thread, advance)
        await self._finish(job, thread)
        thread.shutdown(wait=False)

    async def _wait_for_memory(self, job: Job) -> bool:
        """Grants the job's claim. `False` if the job has ended, has failed or is cancelled."""
        self._short_of_memory.add(job)
        try:
            while job.claim and not job.error:
                await self._clients.settle()
                if job.error:
                    break
                if self._turn.grant(job, job.claim):
                    return True
                if job in self._running and self._short_of_memory.issuperset(self._running):
                    job.error = outgrown()  # No other job could end, and so make room.
                else:
                    await self._job_left.wait()
            return False
        finally:
            self._short_of_memory.remove(job)

    async def _finish(self, job: Job, thread: ThreadPoolExecutor) -> None:
        await self._call(thread, job.close)
        self.lost_model |= job.lost_model
        self._running.pop(job, None)
        self._turn.release(job)
        job.end()
        self.drop(job)

    async def _call(self, thread: ThreadPoolExecutor, stage: Callable[[], None]) -> None:
        self._calls.add(call := thread.submit(stage))
        call.add_done_callback(self._calls.discard)
        await asyncio.wrap_future(call)
