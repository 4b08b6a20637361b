"""The data folder, which keeps what the user has typed. Only the user can read its files."""

import os
import tempfile
from pathlib import Path

from .. import _arguments


def folder() -> Path:
    """It is apart from the cache folder, whose files can all be made again."""
    import platformdirs

    home = os.environ.get("POWERINFER2_DATA") or platformdirs.user_data_dir("powerinfer2")
    return _arguments.path("POWERINFER2_DATA", home)


def make_folder(path: Path) -> None:
    """Creates the data folder, and `path` if that lies inside it."""
    for level in (folder(), path):
        level.mkdir(mode=0o700, parents=True, exist_ok=True)


def opener(path: str, flags: int) -> int:
    """For `open`: a file that it creates is private from its first moment."""
    return os.open(path, flags, 0o600)


def replace(path: Path, data: bytes) -> None:
    """After a crash or a power cut, the file has either all its old bytes or all of `data`."""
    descriptor, partial = tempfile.mkstemp(".partial", ".", path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        Path(partial).replace(path)
    finally:
        Path(partial).unlink(missing_ok=True)
