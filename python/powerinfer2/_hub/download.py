"""Downloads one file into a partial file, from where that ends, and checks the result."""

import hashlib
import os
from contextlib import closing
from pathlib import Path
from typing import IO

from huggingface_hub import utils

from .. import _cache
from .._progress import ProgressBar, announce
from ..errors import DownloadError
from .remote import RemoteFile, RemoteShard

# Dirty pages count against a memory limit and cannot be dropped, so few are left to pile up.
SYNC_BYTES = 8 << 20
BUFFER_BYTES = 256 << 10
# Smaller files get no progress bar.
_BRIEF_DOWNLOAD_BYTES, _BRIEF_CHECK_BYTES = 64 << 10, 512 << 20
SHA256_DIGITS, _SHA1_DIGITS = 64, 40


def complete(remote: RemoteFile, partial: Path, title: str) -> None:
    """Afterwards `partial` is the whole file. An error leaves it with all that has come."""
    with partial.open("a+b") as file:
        _cache.try_lock(file)  # This tells `rm` that the file is in use.
        if file.tell() > 0:
            _append_rest(remote, file, title)
            if _is_intact(remote, file, title):
                return
            announce(f"What had come of {remote.label} is damaged, so it is downloaded again")
            file.truncate(0)
        _append_rest(remote, file, title)
        # Only a SHA-256 is sure to be one: a mirror's shorter ETag need not be Git's SHA-1.
        if len(remote.etag) == SHA256_DIGITS and not _is_intact(remote, file, title):
            partial.unlink()
            raise DownloadError(
                f"{remote.label} does not have the SHA-256 that the hub gives for it; "
                "check the disk and any proxy, and try again"
            )


def _append_rest(remote: RemoteFile, file: IO[bytes], title: str) -> None:
    done = synced = file.seek(0, os.SEEK_END)
    progress = progress_bar(f"Downloading {title}", is_brief=remote.size < _BRIEF_DOWNLOAD_BYTES)
    with closing(RemoteShard(remote).pieces(done, remote.size)) as pieces, progress:
        progress(done, remote.size)
        for piece in pieces:
            file.write(piece)
            file.flush()
            done += len(piece)
            if done - synced >= SYNC_BYTES or done == remote.size:
                os.fsync(file.fileno())
                _evict(file)
                synced = done
            progress(done, remote.size)


def _is_intact(remote: RemoteFile, file: IO[bytes], title: str) -> bool:
    """Compares what is on the disk with the size and the hash that the hub gives."""
    if file.seek(0, os.SEEK_END) != remote.size:
        return False
    if len(remote.etag) == SHA256_DIGITS:
        digest = hashlib.sha256()
    elif len(remote.etag) == _SHA1_DIGITS:
        digest = hashlib.sha1(b"blob %d\0" % remote.size, usedforsecurity=False)
    else:
        return True
    file.seek(0)
    with progress_bar(f"Checking {title}", is_brief=remote.size < _BRIEF_CHECK_BYTES) as progress:
        while piece := file.read(BUFFER_BYTES):
            digest.update(piece)
            if file.tell() % SYNC_BYTES == 0 or file.tell() == remote.size:
                _evict(file)
                progress(file.tell(), remote.size)
    return digest.hexdigest() == remote.etag


def _evict(file: IO[bytes]) -> None:
    """Drops the file from the page cache. macOS has no such call, and no cgroups to need it."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def progress_bar(label: str, *, is_brief: bool) -> ProgressBar:
    disabled = utils.are_progress_bars_disabled()  # type: ignore[attr-defined]
    return ProgressBar(label, in_bytes=True, hidden=disabled or is_brief)
