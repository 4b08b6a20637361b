"""Downloads ranges of a GGUF file in the background, while the converter reads earlier ones."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from .._origins import ShardRange
from ..errors import StorageError
from .download import progress_bar
from .range_file import RangeFile
from .remote import RemoteShard
from .running_hash import RunningHash

_PROGRESS_SECONDS = 0.1


class Spool:
    """The ranges that the converter needs now and next, each in a file of its own in `folder`.

    One thread downloads them in that order, with one request for each.
    """

    def __init__(self, folder: Path, shards: Mapping[str, RemoteShard]) -> None:
        self._folder, self._shards = folder, shards
        self._hashes = {name: RunningHash(shard, folder) for name, shard in shards.items()}
        self._progress = progress_bar("Downloading weights", is_brief=False)
        # The condition guards the three fields below it.
        self._changed = threading.Condition()
        self._wanted: dict[ShardRange, RangeFile] = {}
        self._is_downloading = False
        self._failure: Exception | None = None

    def stage(
        self, now: Sequence[ShardRange], upcoming: Sequence[ShardRange], later_bytes: int
    ) -> list[Path]:
        """Waits for the files of `now`. `Host::stage` in the converter explains the arguments."""
        with self._saving(), self._changed:
            self._want([*now, *upcoming])
            needed = [self._wanted[own] for own in now]
            while not all(file.is_complete for file in needed):
                if self._failure:
                    raise self._failure
                self._report(now, later_bytes)
                self._changed.wait(_PROGRESS_SECONDS)
            self._report(now, later_bytes)
        return [file.path for file in needed]

    def is_sound(self) -> bool:
        """False if a shard does not have the hash that the hub gives. All ranges must have come."""
        with self._saving():
            return not any(running.is_wrong() for running in self._hashes.values())

    def close(self) -> None:
        """Keeps what has come. The thread may be waiting for the network, and ends by itself."""
        for shard in self._shards.values():
            shard.is_abandoned = True
        with self._changed:
            for file in self._wanted.values():
                file.close()
            self._wanted = {}
        self._progress.close()

    @contextmanager
    def _saving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"cannot save a download in {self._folder}: {error.strerror}; "
                "free some space, and try again"
            ) from error

    def _want(self, ranges: Sequence[ShardRange]) -> None:
        """Starts on `ranges`, and deletes the files of all others, an earlier run's included."""
        self._folder.mkdir(parents=True, exist_ok=True)
        earlier, self._wanted = self._wanted, {}
        for own in ranges:
            if own not in self._wanted:
                name = f"{self._shards[own.shard].file.etag}-{own.start}-{own.end}"
                is_new = own not in earlier
                self._wanted[own] = RangeFile(self._folder, name) if is_new else earlier.pop(own)
        for file in earlier.values():
            file.close()
        records = {running.record.path for running in self._hashes.values()}
        for path in set(self._folder.iterdir()) - records:
            if not any(file.owns(path) for file in self._wanted.values()):
                path.unlink(missing_ok=True)
        # A failure while the converter was busy may be long past, so the thread tries afresh.
        self._failure = None
        if not self._is_downloading:
            threading.Thread(target=self._download, name="download", daemon=True).start()
            self._is_downloading = True

    def _report(self, now: Sequence[ShardRange], later_bytes: int) -> None:
        total = sum(shard.size for shard in self._shards.values())
        to_come = later_bytes + sum(own.end - own.start for own in now)
        to_come -= sum(file.length for file in self._wanted.values())
        self._progress(max(total - to_come, 0), total)

    def _download(self) -> None:
        try:
            while own := self._next_range():
                self._fill(*own)
        except Exception as error:  # The thread that waits for the range raises it.
            with self._changed:
                self._failure, self._is_downloading = error, False
                self._changed.notify_all()

    def _next_range(self) -> tuple[ShardRange, RangeFile] | None:
        with self._changed:
            self._changed.notify_all()
            found = next((pair for pair in self._wanted.items() if not pair[1].is_complete), None)
            self._is_downloading = found is not None
            return found

    def _fill(self, own: ShardRange, file: RangeFile) -> None:
        running = self._hashes[own.shard]
        try:
            file.open()
            running.begin_range(own.start, own.end)
            position = own.start
            for piece in file.contents():
                running.feed(position, piece)
                position += len(piece)
            for piece in self._shards[own.shard].pieces(own.start + file.length, own.end):
                position = own.start + file.length
                if not file.append(piece):
                    return
                running.feed(position, piece)
            running.end_range()
            file.complete()
        finally:
            file.pause()
