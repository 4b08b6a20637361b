"""The calls that are computing whole results on a model, which closing it lets finish."""

import contextlib
import threading
from collections.abc import Iterator


class CallsInProgress:
    def __init__(self) -> None:
        # The thread of each call, by the event that is set when the call ends.
        self._threads: dict[threading.Event, int] = {}

    @contextlib.contextmanager
    def counted(self) -> Iterator[None]:
        ended = threading.Event()
        try:
            self._threads[ended] = threading.get_ident()
            yield
        finally:
            self._threads.pop(ended, None)
            ended.set()

    def of_other_threads(self) -> list[threading.Event]:
        """For each call that another thread is making now, an event that is set when it ends."""
        caller = threading.get_ident()
        return [ended for ended, thread in self._threads.copy().items() if thread != caller]
