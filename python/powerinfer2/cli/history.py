"""What has been typed in chats, kept across runs for the up arrow.

The file has one JSON string to a line. readline's own format would split a message of several
lines, and differs between GNU readline and libedit.
"""

import contextlib
import json
import os

from . import private_files
from .screen import notify

_KEPT_ENTRIES = 1000
_KEPT_BYTES = 512 << 10
# A longer entry is a pasted document, which would push out everything else.
_LONGEST_ENTRY_CHARACTERS = 8192


class History:
    def __init__(self) -> None:
        self._path = private_files.folder() / "history"
        self._is_on = os.environ.get("POWERINFER2_HISTORY") != "0"

    def load(self) -> list[str]:
        """The newest entries, oldest first. Older ones are cut from the file."""
        lines: list[bytes] = []
        if self._is_on:
            with contextlib.suppress(OSError), self._path.open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                file.seek(max(size - _KEPT_BYTES, 0))
                lines = file.read(_KEPT_BYTES).splitlines(keepends=True)[-_KEPT_ENTRIES:]
                # The slack spares most runs a rewrite, which could lose another chat's entry.
                if size > 2 * sum(map(len, lines)):
                    private_files.replace(self._path, b"".join(lines))
        return list(filter(None, map(_entry, lines)))

    def append(self, entry: str) -> None:
        """As in shells, an entry that starts with a space is not saved."""
        if not self._is_on or entry.startswith(" ") or len(entry) > _LONGEST_ENTRY_CHARACTERS:
            return
        try:
            private_files.make_folder(self._path.parent)
            with open(self._path, "ab", opener=private_files.opener) as file:
                file.write(f"{json.dumps(entry)}\n".encode())
        except OSError as error:
            self._is_on = False
            notify(f"cannot write {self._path}: {error.strerror}; this chat's input is not kept")


def _entry(line: bytes) -> str | None:
    """`None` for a line that is damaged or cut."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(entry := json.loads(line), str):
            return entry
    return None
