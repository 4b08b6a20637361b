"""Reads a file on the hub by ranged requests, and goes on where a connection broke."""

import io
import re
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from huggingface_hub import constants, errors, get_hf_file_metadata, utils

from .._progress import announce
from ..errors import DownloadError

# Seconds to wait after each failure in a row. Any byte that arrives starts the list again.
_PAUSES: Sequence[float] = (0, 1, 2, 4, 8, 15)
# A header is a few megabytes at the start of a huge file. So a request asks for little at first,
# and for twice as much each time that the reader has used it all.
_FIRST_RANGE_BYTES = 64 << 10
_LONGEST_RANGE_BYTES = 1 << 30
# `requests` loses the piece that it was filling when a connection breaks.
_PIECE_BYTES = 16 << 10
_LOG_IN = "log in with `hf auth login` (on Termux, `huggingface-cli login`)"


class NotOnHubError(DownloadError):
    """The hub answered 404 for a file."""

    @property
    def is_certain(self) -> bool:
        """Whether the repository is known to exist. A mirror may not say what it lacks."""
        return isinstance(self.__cause__, errors.EntryNotFoundError)


@dataclass(frozen=True)
class RemoteFile:
    label: str
    """What messages call it."""
    url: str
    commit: str
    etag: str
    """The SHA-256 of a large file, or Git's SHA-1 of a small one. It names the cache's blob."""
    size: int


def look_up(url: str, label: str, *, patient: bool = True) -> RemoteFile:
    """Asks the hub about a file. Unless `patient`, a failure is tried again only once."""
    retries = _Retries(label, _PAUSES if patient else _PAUSES[:1])
    while True:
        try:
            found = get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
            break
        except Exception as error:  # The hub's client lets its HTTP library's errors through.
            retries.wait_or_raise(error)
    commit, etag = found.commit_hash or "", found.etag or ""
    # Both become file names.
    if found.size is None or not all(re.fullmatch(r"\w[\w.-]{0,127}", s) for s in (commit, etag)):
        raise DownloadError(
            f"cannot download {label}: the server gave no commit, ETag or size for it; "
            "check HF_ENDPOINT and any proxy"
        )
    return RemoteFile(label, url, commit, etag, found.size)


class RangedReader(io.RawIOBase):
    """A seekable file that downloads at most about twice what is read, or else the `whole` rest."""

    def __init__(self, file: RemoteFile, *, whole: bool = False) -> None:
        self._file, self._position = file, 0
        self._first_range = _LONGEST_RANGE_BYTES if whole else _FIRST_RANGE_BYTES
        self._pieces = self._pieces_from(0)
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position != self._position:
            self._pieces.close()
            self._position, self._unread = position, memoryview(b"")
            self._pieces = self._pieces_from(position)
        return position

    def readinto(self, buffer: Any) -> int:
        self._unread = self._unread or memoryview(next(self._pieces, b""))
        count = min(len(buffer), len(self._unread))
        buffer[:count], self._unread = self._unread[:count], self._unread[count:]
        self._position += count
        return count

    def close(self) -> None:
        self._pieces.close()
        super().close()

    def _pieces_from(self, position: int) -> Generator[bytes]:
        length, retries = self._first_range, _Retries(self._file.label, _PAUSES)
        while position < self._file.size:
            end = min(position + length, self._file.size)
            try:
                for piece in _request(self._file, position, end):
                    position += len(piece)
                    retries.reset()
                    yield piece
                if position < end:
                    raise ConnectionError("the server closed the connection early")
                length = min(2 * length, _LONGEST_RANGE_BYTES)
            except Exception as error:  # Each HTTP library has errors of its own.
                retries.wait_or_raise(error)


class RemoteShard:
    """A file on the hub, as the converter reads it. Adjacent reads share a request."""

    def __init__(self, file: RemoteFile) -> None:
        self.size, self._reader = file.size, io.BufferedReader(RangedReader(file))

    def read_at(self, offset: int, count: int) -> bytes:
        self._reader.seek(offset)
        return self._reader.read(count)

    def close(self) -> None:
        self._reader.close()


def _request(file: RemoteFile, start: int, end: int) -> Iterator[bytes]:
    """The bytes from `start` to `end`, or to the end of the file if the server ignores ranges.

    Every request starts at the hub, whose redirect is then signed afresh. The session leaves the
    token out when it follows a redirect to another host.
    """
    headers = utils.build_hf_headers()  # type: ignore[attr-defined]
    headers["Range"] = f"bytes={start}-{end - 1 if end < file.size else ''}"
    headers["Accept-Encoding"] = "identity"
    with _get(file.url, headers) as (response, pieces):
        utils.hf_raise_for_status(response)  # type: ignore[attr-defined]
        position, size = 0, int(response.headers.get("Content-Length", file.size))
        if sent := re.fullmatch(
            r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", "")
        ):
            position, size = int(sent[1]), int(sent[2])
        if size != file.size or position > start:
            raise ConnectionError("the server sent other bytes than were asked for")
        for piece in pieces:
            if wanted := piece[max(start - position, 0) : file.size - position]:
                yield wanted
            if (position := position + len(piece)) > file.size:
                return


@contextmanager
def _get(url: str, headers: dict[str, str]) -> Iterator[tuple[Any, Iterator[bytes]]]:
    """The response and its body. The session is from `requests` before version 1 of the client."""
    session: Any = utils.get_session()  # type: ignore[attr-defined]
    options = {"headers": headers, "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}
    if hasattr(session, "build_request"):
        with session.stream("GET", url, follow_redirects=True, **options) as response:
            yield response, response.iter_bytes()
    else:
        with session.get(url, stream=True, **options) as response:
            yield response, response.iter_content(_PIECE_BYTES)


class _Retries:
    """Counts the failures in a row of one request."""

    def __init__(self, label: str, pauses: Sequence[float]) -> None:
        self._label, self._pauses, self._failures = label, pauses, 0

    def reset(self) -> None:
        self._failures = 0

    def wait_or_raise(self, error: Exception) -> None:
        cause = next(iter(str(error).splitlines()), type(error).__name__)
        lasting_advice = _advice_if_lasting(error)
        if lasting_advice or self._failures == len(self._pauses):
            advice = lasting_advice or (
                "check the connection, and try again; what has been downloaded is kept"
            )
            kind = NotOnHubError if _is_missing_file(error) else DownloadError
            raise kind(f"cannot download {self._label}: {advice} ({cause})") from error
        if pause := self._pauses[self._failures]:
            announce(f"The download was cut off ({cause}); trying again in {pause} s")
            time.sleep(pause)
        self._failures += 1


def _status(error: Exception) -> int | None:
    """The status, if the hub itself gave it. A refusal after a redirect is an expired link."""
    response = getattr(error, "response", None)
    return None if response is None or response.history else int(response.status_code)


def _is_missing_file(error: Exception) -> bool:
    others = (errors.RepositoryNotFoundError, errors.RevisionNotFoundError)
    return _status(error) == 404 and not isinstance(error, others)


def _advice_if_lasting(error: Exception) -> str | None:
    """The way out of an error that waiting would not cure."""
    status = _status(error)
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "the hub's cache does not have it; unset HF_HUB_OFFLINE"
    if isinstance(error, errors.GatedRepoError):
        return f"accept its licence on huggingface.co, and {_LOG_IN}"
    if status in (401, 403):
        return f"check the name, and if the model is private, {_LOG_IN}"
    if status is not None and 400 <= status < 500 and status not in (408, 429):
        return "check the name and the revision"
    return None
