"""Calls a function in a child process, so that what it imports and allocates ends with it.

The child's progress, warnings and errors come back as pickled messages. Its stdin is its lifeline:
that closes when the parent is interrupted or killed, and the child then stops.
"""

import contextlib
import io
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TypeVar, cast

from . import _arguments, _core, errors
from ._planning import child
from ._printing import unguarded
from .errors import InternalError, PowerInferError, PowerInferWarning

# Ctrl-C reaches both processes, and is the parent's to handle.
_PROGRAM = """
import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)
from powerinfer2._delegation import serve; serve(int(sys.argv[1]))
"""
# How long a child that has been told to stop may take to tidy up.
_GRACE_SECONDS = 2

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class _Request:
    work: Callable[[], object]
    stderr_is_terminal: bool


@dataclass(frozen=True)
class _Started:
    """The child could import this package, and has its request."""


@dataclass(frozen=True)
class _Printed:
    text: str


@dataclass(frozen=True)
class _Warned:
    message: str


@dataclass(frozen=True)
class _Ended:
    result: object = None
    error: PowerInferError | None = None


def run_unless_imported(library: str, work: Callable[[], _Result], activity: str) -> _Result:
    """As `run`, for work that imports `library`, whose tens of megabytes the model would lack.

    A library that is here already costs nothing more, and the caller may have configured it.
    """
    return work() if library in sys.modules else run(work, activity)


def run(work: Callable[[], _Result], activity: str) -> _Result:
    """Calls `work` in a child, or here if none can be started. It and its result are pickled.

    `activity` is for messages, as in "converting owner/name".
    """
    reading, writing = os.pipe()
    with open(reading, "rb") as replies:  # noqa: PTH123 - It is a descriptor.
        process = _start(writing)
        if process is None or process.stdin is None:
            return work()
        try:
            last = _converse(work, process.stdin, replies)
        finally:
            process.stdin.close()
            for message in _messages(replies):  # An interrupted child closes its progress bars.
                if isinstance(message, _Printed):
                    _print(message.text)
            status = process.wait()
    if last is None:
        return work()
    if not isinstance(last, _Ended):
        raise _death(activity, status)
    if last.error:
        raise last.error
    return cast(_Result, last.result)


def _start(writing: int) -> subprocess.Popen[bytes] | None:
    """Hands the child the descriptor that it is to write its messages to."""
    try:
        if command := child.command(_PROGRAM, str(writing), isolated=False):
            return subprocess.Popen(
                command,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[writing],
            )
    except OSError:
        pass
    finally:
        os.close(writing)
    return None


def _converse(work: Callable[[], object], requests: IO[bytes], replies: IO[bytes]) -> object:
    """Passes the child's messages on. Gives the last, or `None` if the child never started."""
    is_terminal = sys.stderr is not None and unguarded(sys.stderr).isatty()
    unsent = memoryview(pickle.dumps(_Request(work, is_terminal)))
    with contextlib.suppress(BrokenPipeError):
        while unsent:
            unsent = unsent[requests.write(unsent) :]
    message = None
    for message in _messages(replies):
        if isinstance(message, _Printed):
            _print(message.text)
        elif isinstance(message, _Warned):
            warnings.warn(message.message, PowerInferWarning, stacklevel=2)
        elif isinstance(message, _Ended):
            break
    return message


def _messages(replies: IO[bytes]) -> Iterator[object]:
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            yield pickle.load(replies)


def _print(text: str) -> None:
    if sys.stderr is not None:
        print(text, end="", file=unguarded(sys.stderr), flush=True)


def _death(activity: str, status: int) -> PowerInferError:
    if status != -signal.SIGKILL:
        return PowerInferError(f"{activity} ended with status {status}; try again to resume it")
    limit = _core.memory_limit()
    room = f" ({_arguments.spell_size(limit.left)} is free)" if limit else ""
    return PowerInferError(
        f"{activity} was killed, most likely for lack of memory{room}; try again with more to "
        "resume it, or convert the model on a larger device and copy the .pi2 file"
    )


def serve(descriptor: int) -> None:
    """The child's side."""
    relay = _Relay(descriptor, pickle.load(sys.stdin.buffer))
    # Where memory runs out, the system is to kill this process, so that the parent can say so.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    sys.stderr = relay
    warnings.showwarning = lambda message, *_, **__: relay.send(_Warned(str(message)))
    warnings.simplefilter("ignore")
    warnings.simplefilter("always", PowerInferWarning)
    try:
        relay.send(_Started())
        relay.send(_outcome(relay.request.work))
    finally:
        os._exit(0)  # An interruption is not to print a traceback.


def _outcome(work: Callable[[], object]) -> _Ended:
    try:
        return _Ended(work())
    except PowerInferError as error:
        # Unpickling a private subclass would import its module, and that one's libraries.
        public = next(kind for kind in type(error).mro() if kind.__module__ == errors.__name__)
        return _Ended(error=cast(PowerInferError, public(*error.args)))
    except MemoryError:
        os.kill(os.getpid(), signal.SIGKILL)
        raise
    except Exception as error:
        return _Ended(error=InternalError(f"a bug in powerinfer2: {error!r}; please report it"))


def _stop_with_parent() -> None:
    os.read(0, 1)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)
    time.sleep(_GRACE_SECONDS)
    os._exit(0)


class _Relay(io.TextIOBase):
    """The child's stderr, which the parent writes to its own: that may be a notebook's."""

    encoding = getattr(sys.stderr, "encoding", "utf-8")

    def __init__(self, descriptor: int, request: _Request) -> None:
        self.request = request
        self._replies = open(descriptor, "wb")  # noqa: SIM115 - It lasts to the end.

    def send(self, message: object) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._replies.write(pickle.dumps(message))
            self._replies.flush()

    def write(self, text: str) -> int:
        self.send(_Printed(text))
        return len(text)

    def isatty(self) -> bool:
        return self.request.stderr_is_terminal

    def fileno(self) -> int:
        """A progress bar asks this terminal for its width."""
        return 2
