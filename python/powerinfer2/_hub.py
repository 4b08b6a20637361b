"""Downloads from the Hugging Face Hub only what conversion reads, smallest files first."""

import glob
import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from . import _core
from .errors import CheckpointError, DownloadError

_ID = r"(?P<id>\w[\w.-]*/\w[\w.-]*)"
_URL = rf"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/{_ID}"
_URL_TAIL = r"(?:/(?:tree|blob|resolve)/(?P<revision>[^/?#]+)[^?#]*)?/?(?:[?#].*)?"
_XET_MEMORY = 4 << 30


@dataclass(frozen=True)
class Repository:
    id: str
    revision: str | None

    @classmethod
    def parse(cls, source: str, revision: str | None) -> "Repository | None":
        """Understands `owner/name` and the address of a model's page."""
        if url := re.fullmatch(_URL + _URL_TAIL, source.strip(), re.ASCII):
            revision = revision or unquote(url["revision"] or "")
        match = url or re.fullmatch(_ID, source.strip(), re.ASCII)
        return cls(match["id"], None if revision in ("", "main") else revision) if match else None

    def download(self, memory: int | None) -> Path:
        """The checkpoint's folder, in the hub's own cache."""
        # The Xet client buffers far more than a small device has. Plain HTTP streams to disk.
        if min(filter(None, (memory, _core.available_memory(), _XET_MEMORY))) < _XET_MEMORY:
            os.environ.setdefault("HF_HUB_DISABLE_XET", "1")

        small = ["config.json", "model.safetensors.index.json", *_core.text_files()]
        folder = self._fetch(small, self.revision)
        self._require(folder, "config.json", "name a transformers checkpoint")
        _core.check_config(folder)
        self._require(folder, "tokenizer.json", "use a copy that has one")
        shards = _core.weight_files(folder)
        # The folder is named after its commit, which keeps the weights to the same one.
        self._fetch(shards, folder.name)
        for shard in shards:
            advice = "use a copy with safetensors (pickles can run code, and are never loaded)"
            self._require(folder, shard, advice)
        return folder

    def download_config(self) -> Path:
        """A folder that has the checkpoint's `config.json`, and maybe nothing else."""
        folder = self._fetch(["config.json"], self.revision)
        self._require(folder, "config.json", "name a transformers checkpoint")
        return folder

    def _require(self, folder: Path, name: str, advice: str) -> None:
        if not (folder / name).exists():
            raise CheckpointError(f"{self.id} has no {name}; {advice}")

    def _fetch(self, names: list[str], revision: str | None) -> Path:
        """Downloads those of `names` that the repository has."""
        # Importing this costs tens of megabytes, which a converted model never needs.
        from huggingface_hub import errors, snapshot_download

        patterns = [glob.escape(name) for name in names]
        try:
            return Path(snapshot_download(self.id, revision=revision, allow_patterns=patterns))
        except Exception as error:  # The hub's client lets its HTTP library's errors through.
            if isinstance(error, errors.GatedRepoError):
                advice = "accept its licence on huggingface.co, and run `hf auth login`"
            else:
                advice = "check the name, the connection and the free disk"
            cause = next(iter(str(error).splitlines()), type(error).__name__)
            raise DownloadError(f"cannot download {self.id}: {advice} ({cause})") from error
