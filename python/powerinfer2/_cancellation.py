"""Ends calls from outside."""

import contextlib
from collections.abc import Iterator

from . import _core


class Cancellation:
    """Ends every call that it was given to, even in the middle of a prompt.

    Any thread, or a signal handler, may call `cancel`. It stays cancelled.
    """

    def __init__(self) -> None:
        self._flag = _core.Cancellation()
        self._dependents: set[Cancellation] = set()

    def cancel(self) -> None:
        """Returns at once, without waiting for the calls to end."""
        self._flag.cancel()
        for dependent in self._dependents.copy():
            dependent.cancel()

    @property
    def is_cancelled(self) -> bool:
        return self._flag.is_cancelled


def flag_of(cancellation: Cancellation | None) -> _core.Cancellation | None:
    """What the engine polls."""
    return None if cancellation is None else cancellation._flag


@contextlib.contextmanager
def cancelled_on_exit(parent: Cancellation | None) -> Iterator[Cancellation]:
    """A cancellation that follows `parent`, and also fires when the block is left."""
    parent, dependent = parent or Cancellation(), Cancellation()
    parent._dependents.add(dependent)
    if parent.is_cancelled:
        dependent.cancel()
    try:
        yield dependent
    finally:
        dependent.cancel()
        parent._dependents.discard(dependent)
