"""The cache folder. It holds converted models, and small records that can always be made again."""

import contextlib
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from . import _arguments, _core
from ._text_files import write_text
from .errors import StorageError


def folder() -> Path:
    import platformdirs

    home = os.environ.get("POWERINFER2_CACHE") or platformdirs.user_cache_dir("powerinfer2")
    return _arguments.path("POWERINFER2_CACHE", home)


def entry(kind: str, key: object) -> Path:
    """Where the record that depends on `key`, and on this version of the package, is kept."""
    spelled = ascii([_core.__version__, key]).encode()
    # hashlib would load OpenSSL, and several MiB with it.
    return folder() / kind / f"{zlib.crc32(spelled):08x}{zlib.crc32(spelled[::-1]):08x}.json"


def recall(path: Path) -> str:
    """Empty if it cannot be read."""
    try:
        with path.open(encoding="utf-8", errors="replace") as file:
            return file.read(1 << 20)
    except OSError:
        return ""


def store(path: Path, text: str) -> None:
    """A cache that cannot be written only makes the next load slower."""
    with contextlib.suppress(OSError, StorageError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, text)


@contextlib.contextmanager
def turn(kind: str) -> Iterator[None]:
    """Keeps other processes out, where the file system has locks."""
    import fcntl

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            (folder() / kind).mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context((folder() / kind / "lock").open("a")), fcntl.LOCK_EX)
        yield


def try_lock(file: IO[bytes]) -> bool:
    """False if another process holds the file's lock. The lock lasts until the file is closed."""
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # Android's shared storage has no locks.
    return True
