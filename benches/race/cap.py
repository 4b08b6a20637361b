"""Runs a command in a cgroup whose memory limit counts the page cache."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any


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


def run(command: Sequence[str | Path], request: str, mib: int | None) -> str:
    """The command's output. A cap needs root with cgroups v1, and systemd with v2."""
    group = None
    if mib is not None and (parent := _own_v1_group()):
        group = parent / f"powerinfer2-race-{os.getpid()}"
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
        done = subprocess.run(command, input=request, capture_output=True, text=True, check=False)
    finally:
        if group:
            group.rmdir()
    if done.returncode:
        sys.exit(f"{done.stderr[-2000:]}\n{command} ended with status {done.returncode}.")
    return done.stdout


def contest(python: str | Path, engine: str, job: dict[str, Any], mib: int | None) -> Any:
    """One run of `contestant.py`, from a cold page cache."""
    evict(Path(job["path"]))
    command = [python, Path(__file__).with_name("contestant.py"), engine]
    return json.loads(run(command, json.dumps(job | {"warm_up": mib is None}), mib))
