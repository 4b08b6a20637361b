"""Downloads from the Hugging Face Hub only what conversion reads.

Importing the hub's client costs tens of megabytes, which a converted model never needs.
"""

import glob
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO
from urllib.parse import unquote

from . import _core
from .errors import CheckpointError, DownloadError, PowerInferError

_ID = r"(?P<id>\w[\w.-]*/\w[\w.-]*)"
_FILE = r"(?P<file>(?:\w[^/?#]*/)*\w[^/?#]*\.(?i:gguf))"
_URL = rf"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/{_ID}"
_URL_TAIL = rf"(?:/(?:tree|blob|resolve)/(?P<revision>[^/?#]+)(?:/{_FILE}|[^?#]*))?/?(?:[?#].*)?"
_XET_MEMORY = 4 << 30
_NO_PICKLES = "use a copy with safetensors (pickles can run code, and are never loaded)"


def spare_memory(memory: int | None) -> None:
    """The Xet client buffers far more than a small device has. Plain HTTP streams to disk."""
    if min(filter(None, (memory, _core.available_memory(), _XET_MEMORY))) < _XET_MEMORY:
        os.environ.setdefault("HF_HUB_DISABLE_XET", "1")


@dataclass(frozen=True)
class Repository:
    id: str
    revision: str | None
    file: str = ""
    """A GGUF file in it, if that is the model."""

    @classmethod
    def parse(cls, source: str, revision: str | None) -> "Repository | None":
        """Understands `owner/name`, `owner/name/file.gguf`, and the address of either."""
        if url := re.fullmatch(_URL + _URL_TAIL, source.strip(), re.ASCII):
            revision = revision or unquote(url["revision"] or "")
        match = url or re.fullmatch(f"{_ID}(?:/{_FILE})?", source.strip(), re.ASCII)
        if match is None or ".." in (file := unquote(match["file"] or "")).split("/"):
            return None
        if match["id"].lower().endswith(".gguf") and not url:
            return None
        return cls(match["id"], None if revision in ("", "main") else revision, file)

    @property
    def name(self) -> str:
        return f"{self.id}/{self.file}" if self.file else self.id

    def download_config(self, *others: str) -> Path:
        """The checkpoint's folder, in the hub's own cache. It may have nothing else yet."""
        folder = self._snapshot(["config.json", *others])
        gguf = f"name a transformers checkpoint, or a GGUF file as {self.id}/FILE.gguf"
        self._require(folder, "config.json", gguf)
        return folder

    def download_small_files(self) -> Path:
        return self.download_config("model.safetensors.index.json", *_core.text_files())

    def download_together(self, shards: list[str]) -> None:
        if shards:
            folder = self._snapshot(shards)
            for shard in shards:
                self._require(folder, shard, _NO_PICKLES)

    def download(self, name: str, folder: Path | None) -> Path:
        """Into `folder`, or into the hub's cache. A download that was cut off goes on."""
        from huggingface_hub import errors, hf_hub_download

        with self._errors():
            try:
                return Path(
                    hf_hub_download(self.id, name, revision=self.revision, local_dir=folder)
                )
            except errors.EntryNotFoundError as error:
                if self.file or isinstance(error, errors.LocalEntryNotFoundError):
                    raise
                raise CheckpointError(f"{self.id} has no {name}; {_NO_PICKLES}") from None

    def cached(self, name: str) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(self.id, name, revision=self.revision)
        return Path(found) if isinstance(found, str) else None

    @staticmethod
    def cache() -> Path:
        from huggingface_hub import constants

        return Path(constants.HF_HUB_CACHE)

    def commit(self) -> str:
        """The one that has its GGUF file. Without a network, the one that the cache has."""
        from huggingface_hub import get_hf_file_metadata

        try:
            with self._errors():
                return str(get_hf_file_metadata(self._url(self.file)).commit_hash)
        except DownloadError:
            if cached := self.cached(self.file):
                return cached.parents[self.file.count("/")].name
            raise

    @contextmanager
    def stream(self, name: str) -> Iterator[tuple[IO[bytes], int]]:
        """A file and its size. Only about as much as is read gets downloaded."""
        from urllib.request import Request, urlopen

        from huggingface_hub import get_hf_file_metadata
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        with self._errors():
            size, request = get_hf_file_metadata(self._url(name)).size, Request(self._url(name))
            for header, value in build_hf_headers().items():
                request.add_unredirected_header(header, value)  # The token is for the hub alone.
            with urlopen(request, timeout=60) as response:
                yield response, size or 0

    def _url(self, name: str) -> str:
        from huggingface_hub import hf_hub_url

        return hf_hub_url(self.id, name, revision=self.revision)

    def _require(self, folder: Path, name: str, advice: str) -> None:
        if not (folder / name).exists():
            raise CheckpointError(f"{self.id} has no {name}; {advice}")

    def _snapshot(self, names: list[str]) -> Path:
        """Downloads those of `names` that the repository has."""
        from huggingface_hub import snapshot_download

        patterns = [glob.escape(name) for name in names]
        with self._errors():
            return Path(snapshot_download(self.id, revision=self.revision, allow_patterns=patterns))

    @contextmanager
    def _errors(self) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except PowerInferError:
            raise
        except Exception as error:  # The hub's client lets its HTTP library's errors through.
            if isinstance(error, errors.GatedRepoError):
                advice = "accept its licence on huggingface.co, and run `hf auth login`"
            else:
                advice = "check the name, the connection and the free disk"
            cause = next(iter(str(error).splitlines()), type(error).__name__)
            raise DownloadError(f"cannot download {self.name}: {advice} ({cause})") from error
