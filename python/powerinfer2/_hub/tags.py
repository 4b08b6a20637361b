"""Which of a repository's GGUF files a tag names, as in `owner/name:Q4_K_M`."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from .._gguf import parts
from .repository import is_gguf_name

_DEFAULT_TAG = "latest"
_MOST_CHOICES = 40
_PREFERRED = ("Q4_K_M", "Q8_0")
# Vision towers and draft heads are GGUF files too.
_COMPANION = re.compile(r"(?i:mmproj)|mtp-|eagle3-|dflash-|dspark-")
_WORD_START, _WORD_END = r"(?<![a-z0-9])", r"(?=[-./])"
_QUANTIZATION = r"(?:UD-)?(?:[IT]?Q\d|BF16|FP?16|FP?32|MXFP4)\w*"


def choose(files: Iterable[str], tag: str) -> str | None:
    """The file that `tag` names, or its first part. Case does not matter."""
    files = sorted(filter(is_gguf_name, files))
    if named := [file for file in files if _is_name(file, tag)]:
        return parts(named[0])[0]
    models = _models(files)
    if tag.lower() == _DEFAULT_TAG:
        preferred = (choose(models, own) for own in _PREFERRED)
        return next(filter(None, (*preferred, *models)), None)
    word = re.compile(_WORD_START + re.escape(tag) + _WORD_END, re.IGNORECASE)
    # `Q4_K_M` is a word of `UD-Q4_K_M` too, which is another quantization.
    return min(filter(word.search, models), key=lambda own: not is_exact(own, tag), default=None)


def is_exact(file: str, tag: str) -> bool:
    """Whether `tag` is the file's name, or the whole name of its quantization."""
    return _is_name(file, tag) or tag.lower() == _quantization(file).lower()


def choices(files: Iterable[str]) -> list[str]:
    """A tag for each model: its quantization, or its path if that would name another file."""
    models = _models(sorted(filter(is_gguf_name, files)))
    tags = {file: _quantization(file) or file for file in models}
    return [tag if choose(models, tag) == file else file for file, tag in tags.items()]


def spell(tags: list[str]) -> str:
    """For a message."""
    return ", ".join(tags[:_MOST_CHOICES]) + ", and more" * (len(tags) > _MOST_CHOICES)


def _models(files: Iterable[str]) -> list[str]:
    """The first part of each model. Names with `imatrix` come last, as they may be only that."""
    models = [file for file in files if file == parts(file)[0] and _is_model(file)]
    return sorted(models, key=lambda file: "imatrix" in PurePosixPath(file).name)


def _is_model(file: str) -> bool:
    name = PurePosixPath(file).name
    # `m-F16-imatrix.gguf` is an importance matrix, and `m-Q4_K_M-imatrix.gguf` was made with one.
    is_importance_matrix = "imatrix" in name and "q" not in _quantization(name).lower()
    return not is_importance_matrix and not _COMPANION.search(name)


def _is_name(file: str, tag: str) -> bool:
    return tag.lower() in (file.lower(), PurePosixPath(file).name.lower())


def _quantization(file: str) -> str:
    """The last one that the path mentions. Empty if it mentions none."""
    found: list[str] = re.findall(_WORD_START + _QUANTIZATION + _WORD_END, file, re.IGNORECASE)
    return found[-1] if found else ""
