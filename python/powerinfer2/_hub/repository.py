"""The name of a model on the hub."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote

_ID = r"(?P<id>\w[\w.-]*/\w[\w.-]*)"
_FILE = r"(?P<file>(?:\w[^/?#]*/)*\w[^/?#]*\.(?i:gguf))"
_TAG = r"(?P<tag>\w[^:?#]*)"
_HOST = r"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/"
_URL = _HOST + _ID
_URL_TAIL = rf"(?:/(?:tree|blob|resolve)/(?P<revision>[^/?#]+)(?:/{_FILE}|[^?#]*))?/?(?:[?#].*)?"


@dataclass(frozen=True)
class Repository:
    id: str
    revision: str | None
    file: str = ""
    """A GGUF file in it, if that is the model."""
    tag: str = ""
    """What follows the colon in `owner/name:Q4_K_M`, until the file that it names is known."""

    @classmethod
    def parse(cls, source: str, revision: str | None) -> "Repository | None":
        """Understands `owner/name`, `owner/name:tag`, `owner/name/file.gguf`, and addresses."""
        if tagged := re.fullmatch(f"(?:{_HOST})?{_ID}:{_TAG}", source.strip(), re.ASCII):
            return cls(
                tagged["id"], None if revision in ("", "main") else revision, tag=tagged["tag"]
            )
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
        if self.tag:
            return f"{self.id}:{self.tag}"
        return f"{self.id}/{self.file}" if self.file else self.id

    def with_file(self, file: str) -> "Repository":
        return replace(self, file=file, tag="")


def folder_name(folder: Path) -> str:
    """What a checkpoint folder's model is called.

    The hub's cache names a folder after its commit: `models--OWNER--NAME/snapshots/COMMIT`. The
    model in such a folder is called `OWNER/NAME`.
    """
    folder = folder.resolve()
    cached = re.fullmatch("models--(.+)", folder.parent.parent.name)
    if cached and folder.parent.name == "snapshots":
        return cached[1].replace("--", "/", 1)
    return folder.name


def is_gguf_name(path: str) -> bool:
    """Whether `path` can name a GGUF file in a repository. It cannot lead out of a folder."""
    return re.fullmatch(_FILE, path, re.ASCII) is not None
