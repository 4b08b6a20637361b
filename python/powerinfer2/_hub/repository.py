"""The name of a model on the hub."""

import re
from dataclasses import dataclass
from urllib.parse import unquote

_ID = r"(?P<id>\w[\w.-]*/\w[\w.-]*)"
_FILE = r"(?P<file>(?:\w[^/?#]*/)*\w[^/?#]*\.(?i:gguf))"
_URL = rf"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/{_ID}"
_URL_TAIL = rf"(?:/(?:tree|blob|resolve)/(?P<revision>[^/?#]+)(?:/{_FILE}|[^?#]*))?/?(?:[?#].*)?"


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
