"""One line on stderr for each request. It never holds the text of a prompt or of an answer."""

import contextlib
import os
import select
import sys
import time

from starlette.types import Scope

from .errors import ApiError
from .job import Job

_LONGEST_NAME = 100


class LogEntry:
    def __init__(self, scope: Scope) -> None:
        self._started = time.monotonic()
        address = (scope.get("client") or ["-"])[0]
        # The query is left out, since some clients put their key there.
        self._request = " ".join(map(_escaped, (address, scope["method"], scope["path"])))
        self._work: list[str] = []
        self._ending = ""
        self.status: int | None = None

    @classmethod
    def start(cls, scope: Scope) -> "LogEntry":
        scope["log_entry"] = entry = cls(scope)
        return entry

    @staticmethod
    def of(scope: Scope) -> "LogEntry":
        entry: LogEntry = scope["log_entry"]
        return entry

    def note_error(self, error: ApiError) -> None:
        """An error's message may quote the request, so only its code and its field are noted."""
        names = [_escaped(name) for name in (error.code, error.param) if name]
        self._ending = " ".join(["error:", *names]) if names else "error"

    def note_job(self, job: Job, *, has_client_left: bool) -> None:
        if job.accepted:
            transcript = job.accepted.transcript
            self._work = [f"{transcript.prompt_tokens} prompt tokens"]
            if stats := transcript.stats:
                speed = f"{stats.decode_tokens_per_second:.1f} tok/s"
                self._work.append(f"{transcript.reused_tokens} cached")
                self._work.append(f"{transcript.generated_tokens} generated at {speed}")
            reasons = {choice.finish_reason or "" for choice in transcript.choices}
            self._ending = "/".join(sorted(reasons))
        if job.error and has_client_left:
            self._ending = "the client left"
        elif job.error:
            self.note_error(job.error)

    def write(self) -> None:
        seconds = f"{time.monotonic() - self._started:.2f} s"
        details = ", ".join(filter(None, [seconds, *self._work, self._ending]))
        write_line(f"{self._request} {self.status or '-'} {details}")


def write_line(text: str) -> None:
    """Drops the line if stderr is a full pipe: a parent that never reads must not stall us."""
    with contextlib.suppress(OSError, ValueError):
        if select.select([], [sys.stderr], [], 0)[1]:
            os.write(sys.stderr.fileno(), f"{time.strftime('%H:%M:%S')} {text}\n".encode())


def _escaped(name: str) -> str:
    """Printable ASCII with no space, so that a client can forge no line and no field."""
    escaped = name[:_LONGEST_NAME].encode("unicode_escape").decode()
    return escaped.replace(" ", r"\x20")[: 2 * _LONGEST_NAME]
