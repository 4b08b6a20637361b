"""Runs `powerinfer2 serve` under a memory cap."""

import contextlib
import os
import re
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import cap


class Failure(Exception):
    pass


@dataclass(frozen=True)
class Process:
    pid: int
    port: int


@contextlib.contextmanager
def serving(model: Path, flags: list[str], mib: int | None, deadline: float) -> Iterator[Process]:
    """The server has to start by `deadline`, on the monotonic clock. Its log goes to stderr."""
    cap.evict(model)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as thread:
        log, pid, status = (Path(folder, name) for name in ("log", "pid", "status"))
        log.touch()
        # `cap.run` returns only at the end, so a shell reports on the server through files.
        script = '"$@" 2>"$0/log" & echo $! >"$0/pid"; wait $!; echo $? >"$0/status"'
        command = ["sh", "-c", script, folder]
        command += [sys.executable, "-m", "powerinfer2", "serve", str(model), "--port", "0"]
        command += ["--quiet", *flags]
        running = thread.submit(cap.run, command, "", mib)
        try:
            while not (found := re.search(r"Serving .*:(\d+)/v1", log.read_text())):
                if running.done() or time.monotonic() > deadline:
                    raise Failure("the server did not start")
                time.sleep(0.1)
            yield Process(int(pid.read_text()), int(found[1]))
        finally:
            if not running.done():
                os.kill(int(pid.read_text()), signal.SIGTERM)
            running.result()
            print(
                f"The server ended with status {status.read_text().strip()}. Its log:",
                file=sys.stderr,
            )
            print(log.read_text(), end="", file=sys.stderr)
        if "Traceback" in log.read_text():
            raise Failure("the server logged a traceback")
