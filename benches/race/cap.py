"""Runs a command in a cgroup whose memory limit counts the page cache."""

import contextlib
import itertools
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

CONTESTANT = Path(__file__).with_name("contestant.py")
Command = Sequence[str | Path]
_group_numbers = itertools.count()


def evict(path: Path) -> None:
    """Pages that are cached already would not be charged to the cgroup."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _own_v1_group() -> Path | None:
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if "memory" in controllers.split(","):
            return Path("/sys/fs/cgroup/memory" + path)
    return None


@contextlib.contextmanager
def _capped(command: Command, mib: int | None) -> Iterator[Command]:
    """The command to run in its place. A cap needs root with cgroups v1, and systemd with v2."""
    group = None
    if mib is not None and (parent := _own_v1_group()):
        group = parent / f"powerinfer2-race-{os.getpid()}-{next(_group_numbers)}"
        try:
            group.mkdir()
        except OSError as error:
            sys.exit(f"Cannot create a cgroup ({error}); run as root, or pass --only ram.")
        for name in ("memory.limit_in_bytes", "memory.memsw.limit_in_bytes"):
            if (group / name).exists():
                (group / name).write_text(str(mib << 20))
        command = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', group / "cgroup.procs", *command]
    elif mib is not None:
        user = [] if os.geteuid() == 0 else ["--user"]
        limits = ["-p", f"MemoryMax={mib}M", "-p", "MemorySwapMax=0"]
        command = ["systemd-run", *user, "--scope", "--quiet", *limits, *command]
    try:
        yield command
    finally:
        if group:
            group.rmdir()


def run(command: Command, request: str, mib: int | None, *, with_errors: bool = False) -> str:
    """The command's output, and then perhaps what it wrote to stderr."""
    with _capped(command, mib) as capped:
        done = subprocess.run(
            capped, input=request, capture_output=True, text=True, errors="replace", check=False
        )
    if done.returncode:
        sys.exit(f"{done.stderr[-2000:]}\n{command} ended with status {done.returncode}.")
    return done.stdout + done.stderr * with_errors


def contest(python: str | Path, engine: str, job: dict[str, Any], mib: int | None) -> Any:
    """One run of `contestant.py`, from a cold page cache."""
    evict(Path(job["path"]))
    request = json.dumps(job | {"warm_up": mib is None})
    return json.loads(run([python, CONTESTANT, engine], request, mib))


@contextlib.contextmanager
def resident(
    python: str | Path, job: dict[str, Any], mib: int | None
) -> Iterator[Callable[[dict[str, Any]], Any]]:
    """Keeps powerinfer2 loaded in a process of its own, and yields a function that times a job."""
    evict(Path(job["path"]))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        _capped([python, CONTESTANT, "resident"], mib) as command,
        subprocess.Popen(command, **pipes) as process,
    ):

        def ask(request: dict[str, Any]) -> Any:
            print(json.dumps(request), file=process.stdin, flush=True)
            if not (reply := process.stdout.readline()):
                sys.exit(f"{command} ended with status {process.wait()}.")
            return json.loads(reply)

        ask(job)
        yield ask
