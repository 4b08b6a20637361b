"""Reads a file on the hub by ranged requests, and goes on where a connection broke."""

import json
import re
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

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

_Answer = TypeVar("_Answer")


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


def ask(question: Callable[[], _Answer], label: str, *, patient: bool) -> _Answer:
    """Calls the hub's client. Unless `patient`, a failure is tried again only once."""
    retries = _Retries(label, _PAUSES if patient else _PAUSES[:1])
    while True:
        try:
            return question()
        except Exception as error:  # The hub's client lets its HTTP library's errors through.
            retries.wait_or_raise(error)


def look_up(url: str, label: str, *, patient: bool = True) -> RemoteFile:
    """Asks the hub about a file."""
    timeout = constants.HF_HUB_ETAG_TIMEOUT
    found = ask(lambda: get_hf_file_metadata(url, timeout=timeout), label, patient=patient)
    commit, etag = found.commit_hash or "", found.etag or ""
    # Both become file names.
    if found.size is None or not all(re.fullmatch(r"\w[\w.-]{0,127}", s) for s in (commit, etag)):
        raise DownloadError(
            f"cannot download {label}: the server gave no commit, ETag or size for it; "
            "check HF_ENDPOINT and any proxy"
        )
    return RemoteFile(label, url, commit, etag, found.size)


def listed_entries(url: str) -> Iterator[Any]:
    """The entries of a list in JSON, from all of its pages."""
    seen = set()
    while url and url not in seen:
        seen.add(url)
        with _get(url, utils.build_hf_headers()) as (response, pieces):  # type: ignore[attr-defined]
            utils.hf_raise_for_status(response)  # type: ignore[attr-defined]
            page, url = b"".join(pieces), response.links.get("next", {}).get("url", "")
        yield from json.loads(page)


class RemoteShard:
    """A file on the hub, of which any range can be read."""

    def __init__(self, file: RemoteFile) -> None:
        self.file, self.size = file, file.size
        self.ignores_ranges = False
        """Whether the server has answered a request for a range with the whole file."""
        self.is_abandoned = False
        """Another thread sets it, and a request that fails is then not tried again."""
        self.reads_past_header: set[tuple[int, bytes]] = set()
        """What `read_at` has given that does not adjoin the header, each with its offset."""
        # What `read_at` has read from offset 0 on. The converter may parse a header twice.
        self._header = bytearray()
        # The request that `read_at` has open, and what it has given from `_position` on.
        self._open: Generator[bytes] | None = None
        self._position, self._unread = 0, bytearray()

    def read_at(self, offset: int, count: int) -> bytes:
        """For small reads. Adjacent ones share a request, and at most twice as much is fetched."""
        if offset > (known := len(self._header)):
            self.reads_past_header.add((offset, read := self._read(offset, count)))
            return read
        if offset + count > known:
            self._header += self._read(known, offset + count - known)
        return bytes(self._header[offset : offset + count])

    def close(self) -> None:
        """Closes the connection of `read_at`. Another read opens a new one."""
        if self._open:
            self._open.close()
        self._open = None

    def take_header(self) -> bytes:
        """The bytes from the start of the file that have come so far. They are not kept."""
        header, self._header = bytes(self._header), bytearray()
        return header

    def pieces(self, start: int, end: int, length: int = _LONGEST_RANGE_BYTES) -> Generator[bytes]:
        """The bytes from `start` to `end`, in requests of `length` bytes at first."""
        position, retries = start, _Retries(self.file.label, _PAUSES)
        while position < end:
            request_end = min(position + length, end)
            try:
                with closing(self._request(position, request_end)) as pieces:
                    for piece in pieces:
                        wanted = piece[: end - position]
                        position += len(wanted)
                        retries.reset()
                        yield wanted
                        if position == end and self.ignores_ranges:
                            return
                if position < request_end:
                    raise ConnectionError("the server closed the connection early")
                length = min(2 * length, _LONGEST_RANGE_BYTES)
            except DownloadError:
                raise
            except Exception as error:  # Each HTTP library has errors of its own.
                if self.is_abandoned:
                    raise
                if position < end:
                    retries.wait_or_raise(error)

    def _read(self, offset: int, count: int) -> bytes:
        if self._open is None or offset != self._position:
            self.close()
            self._open = self.pieces(offset, self.size, _FIRST_RANGE_BYTES)
            self._unread = bytearray()
        while len(self._unread) < count and (piece := next(self._open, b"")):
            self._unread += piece
        result = bytes(self._unread[:count])
        del self._unread[:count]
        self._position = offset + len(result)
        return result

    def _request(self, start: int, end: int) -> Generator[bytes]:
        """The bytes from `start` to `end`, or to the end of the file if the server ignores ranges.

        Every request starts at the hub, whose redirect is then signed afresh. The session leaves
        the token out when it follows a redirect to another host.
        """
        file = self.file
        headers = utils.build_hf_headers()  # type: ignore[attr-defined]
        headers["Range"] = f"bytes={start}-{end - 1 if end < file.size else ''}"
        headers["Accept-Encoding"] = "identity"
        with _get(file.url, headers) as (response, pieces):
            utils.hf_raise_for_status(response)  # type: ignore[attr-defined]
            _require_same_contents(file, response)
            position, size = 0, int(response.headers.get("Content-Length", file.size))
            if sent := re.fullmatch(
                r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", "")
            ):
                position, size = int(sent[1]), int(sent[2])
            if size != file.size or position > start:
                raise ConnectionError("the server sent other bytes than were asked for")
            self.ignores_ranges |= sent is None
            for piece in pieces:
                if wanted := piece[max(start - position, 0) : file.size - position]:
                    yield wanted
                if (position := position + len(piece)) > file.size:
                    return


def _require_same_contents(file: RemoteFile, response: Any) -> None:
    """An address with a commit in it should always give the same file, but a mirror's may not."""
    for step in (*response.history, response):
        etag = step.headers.get("X-Linked-Etag", file.etag)
        if etag.removeprefix("W/").strip('"') != file.etag:
            raise DownloadError(f"{file.label} changed on the hub while it was read; try again")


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
