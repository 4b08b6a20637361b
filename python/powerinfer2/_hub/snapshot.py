"""One commit of a repository: its files on the hub, and in the hub's own cache.

The cache has the layout that other tools read. `blobs/ETAG` holds a file's bytes,
`snapshots/COMMIT/NAME` links to them, and `refs/BRANCH` holds a commit.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import HfApi, constants, errors, hf_hub_url, try_to_load_from_cache, utils

from .. import _cache
from .._progress import announce
from ..errors import DownloadError, StorageError
from . import download
from .leftovers import PARTIAL_SUFFIX, Partials
from .remote import NotOnHubError, RemoteFile, RemoteShard, ask, listed_entries, look_up
from .repository import Repository


def listed_files(repository: Repository) -> list[str]:
    """The paths of all the files that the hub has at the repository's revision."""
    # The list comes from the server that the files will come from.
    endpoint = _url(repository.id, "file", "main").rpartition(f"/{repository.id}/resolve/")[0]
    api, revision = HfApi(endpoint), repository.revision

    def question() -> list[str]:
        try:
            timeout = constants.HF_HUB_ETAG_TIMEOUT
            if files := api.model_info(repository.id, revision=revision, timeout=timeout).siblings:
                return [file.rfilename for file in files]
        except errors.HfHubHTTPError as error:
            if error.response is None or error.response.status_code != 404:
                raise
        # Some mirrors have only this way, which takes a request for each thousand files.
        # The client's `list_repo_files` would wait for ever on a server that is silent.
        tree = f"{endpoint}/api/models/{repository.id}/tree/{quote(revision or 'main', safe='')}"
        entries = listed_entries(f"{tree}?recursive=true")
        return [entry["path"] for entry in entries if entry["type"] == "file"]

    return ask(question, repository.name, patient=False)


def cached_files(repository: Repository) -> list[str]:
    """The paths of the files that the hub's cache has at the repository's revision."""
    root, revision = cache_root(repository), repository.revision or "main"
    folder = root / "snapshots" / (_cache.recall(root / "refs" / revision).strip() or revision)
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def _url(repository_id: str, name: str, revision: str) -> str:
    try:
        return hf_hub_url(repository_id, name, revision=revision)
    except ValueError as error:
        raise DownloadError(f"cannot download {repository_id}: check the name ({error})") from error


def cache_root(repository: Repository) -> Path:
    return Path(constants.HF_HUB_CACHE).absolute() / f"models--{repository.id.replace('/', '--')}"


class Snapshot:
    """The commit that a repository's revision names now, or did when the hub was last reached."""

    def __init__(self, repository: Repository, main_file: str, partials: Partials) -> None:
        self._id, self._partials = repository.id, partials
        self._root = cache_root(repository)
        self._locks = self._root.parent / ".locks" / self._root.name
        self._remote_shards: dict[str, RemoteShard] = {}
        self._remote_files: dict[str, RemoteFile] = {}
        self._unreachable: DownloadError | None = None
        self._revision = repository.revision or "main"
        self.commit = self._resolve(self._revision, main_file)
        self.folder = self._root / "snapshots" / self.commit
        if self.is_reachable and self.cached(main_file):
            self._record_revision()

    def _resolve(self, revision: str, main_file: str) -> str:
        url = _url(self._id, main_file, revision)
        cached = try_to_load_from_cache(self._id, main_file, revision=revision)
        try:
            return look_up(url, f"{self._id}/{main_file}", patient=False).commit
        except DownloadError as error:
            if not isinstance(cached, str):
                raise
            self._unreachable = error
            return Path(cached).parents[main_file.count("/")].name

    def _record_revision(self) -> None:
        """Only once the commit has a file here, or it would hide an older one from offline use."""
        if self._revision != self.commit and not {"", ".."} & set(self._revision.split("/")):
            _cache.store(self._root / "refs" / self._revision, self.commit)

    @property
    def is_reachable(self) -> bool:
        return self._unreachable is None

    def remote(self, name: str) -> RemoteFile:
        if self._unreachable:
            raise DownloadError(f"{self._unreachable}; the hub's cache lacks {name}")
        if name not in self._remote_files:
            url = _url(self._id, name, self.commit)
            self._remote_files[name] = look_up(url, f"{self._id}/{name}")
        return self._remote_files[name]

    def etag(self, name: str) -> str:
        """Without the hub, it is the name of the file's blob. Empty if neither tells it."""
        with suppress(NotOnHubError):
            if self.is_reachable:
                return self.remote(name).etag
        blob = cached.resolve() if (cached := self.cached(name)) else None
        return blob.name if blob and blob.parent == (self._root / "blobs").resolve() else ""

    def has(self, name: str) -> bool:
        """Without the hub, only the files in its cache count."""
        if self.cached(name):
            return True
        try:
            return self.is_reachable and bool(self.remote(name))
        except NotOnHubError:
            return False

    def cached(self, name: str) -> Path | None:
        return self.folder / name if os.path.isfile(self.folder / name) else None  # noqa: PTH113

    def cached_whole(self, name: str) -> Path | None:
        """As `cached`, but a blob counts as missing if the hub gives another size for it."""
        if (cached := self.cached(name)) is None or not self.is_reachable:
            return cached
        try:
            remote = self.remote(name)
        except NotOnHubError:
            return cached
        # A file that the user has put in the link's place is not a download.
        is_blob = cached.resolve() == self._blob(remote).resolve()
        return None if is_blob and not self._has_blob(remote) else cached

    def stream(self, name: str) -> RemoteShard:
        """Opens a file so that only about as much as is read gets downloaded."""
        return self._remote_shards.setdefault(name, RemoteShard(self.remote(name)))

    def bytes_to_come(self, name: str) -> int:
        """How much of a file is in neither the hub's cache nor a partial download."""
        remote = self.remote(name)
        if self._has_blob(remote):
            return 0
        return max(remote.size - max(map(_size, self._partial_files(remote)), default=0), 0)

    def download(self, name: str, title: str, folder: Path | None = None) -> Path:
        """Into the hub's cache, or into `folder`, unless another commit has brought it already."""
        remote = self.remote(name)
        try:
            with self._turn(remote):
                if cached := self.cached_whole(name):
                    return cached
                if not self._has_blob(remote):
                    if folder:
                        return self._receive(remote, title, folder / name, folder.parent)
                    self._receive(remote, title, self._blob(remote), self._root / "blobs")
                return self._link(remote, name)
        except OSError as error:
            raise StorageError(
                f"cannot save {remote.label} in {folder or self._root}: {error.strerror}; "
                "free some space, or set HF_HUB_CACHE, and try again"
            ) from error

    def _receive(self, remote: RemoteFile, title: str, whole: Path, workplace: Path) -> Path:
        """Completes a partial file in the folder `workplace`, and renames it to `whole`."""
        whole.parent.mkdir(parents=True, exist_ok=True)
        # A partial file is named after its contents, so it outlives a commit to other files.
        partial = workplace.absolute() / f"{remote.etag}{PARTIAL_SUFFIX}"
        self._partials.add(partial)
        try:
            earlier = self._partial_files(remote) | {partial}
            shutil.move(longest := max(earlier, key=_size), partial)
            for shorter in earlier - {longest, partial}:
                shorter.unlink()
            download.complete(remote, partial, title)
            return partial.replace(whole)
        finally:
            self._partials.forget_finished()

    def _partial_files(self, remote: RemoteFile) -> set[Path]:
        """Partial files from earlier tries, or from the hub's client when it was killed."""
        own = {path for path in self._partials.paths() if path.stem == remote.etag}
        return own | set((self._root / "blobs").glob(f"{remote.etag}*{PARTIAL_SUFFIX}"))

    def _blob(self, remote: RemoteFile) -> Path:
        return self._root / "blobs" / remote.etag

    def _has_blob(self, remote: RemoteFile) -> bool:
        return self._blob(remote).is_file() and _size(self._blob(remote)) == remote.size

    def _link(self, remote: RemoteFile, name: str) -> Path:
        link = self.folder / name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)  # Its blob may have been deleted.
        try:
            link.symlink_to(os.path.relpath(self._blob(remote), link.parent))
        except OSError:  # Android's shared storage has no links. The hub's client moves it too.
            self._blob(remote).replace(link)
        self._record_revision()
        return link

    @contextmanager
    def _turn(self, remote: RemoteFile) -> Iterator[None]:
        """Holds the lock that the hub's client takes for the same file."""
        lock = self._locks / f"{remote.etag}.lock"
        with ExitStack() as stack:
            # With `drop_shards`, the hub's cache need not be writable.
            with suppress(OSError):
                self._locks.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(utils.WeakFileLock(lock, timeout=1))  # type: ignore[attr-defined]
                except TimeoutError:
                    announce(f"Waiting for another process, which is downloading {remote.label}")
                    stack.enter_context(utils.WeakFileLock(lock))  # type: ignore[attr-defined]
            yield


def _size(path: Path) -> int:
    """0 if another process has just finished it."""
    try:
        return path.stat().st_size
    except OSError:
        return 0
