"""Which of a repository's GGUF files a tag names, as in `owner/name:Q4_K_M`."""

import re
from collections.abc import Callable, Collection, Iterable
from pathlib import PurePosixPath
from typing import Any

from .._gguf import parts
from .repository import is_gguf_name

_DEFAULT_TAG = "latest"
_MOST_CHOICES = 40
_PREFERRED = ("Q4_K_M", "Q8_0")
# Vision towers and draft heads are GGUF files too.
_COMPANION = re.compile(r"(?i:mmproj)|mtp-|eagle3-|dflash-|dspark-")
_WORD_END = r"(?=[-./])"
_BITS = r"(?i:Q|MXFP)(\d)"
_PART_NUMBER = r"-\d{5}-of-\d{5}"
_QUANTIZATION = r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d|BF16|FP?16|FP?32|MXFP4)\w*"


def choose(files: Iterable[str], tag: str) -> str | None:
    """The file that `tag` names, or its first part. `None` if it fits none, or several."""
    found = matches(files, tag)
    return found[0] if len(found) == 1 else None


def matches(files: Iterable[str], tag: str) -> list[str]:
    """The first parts of the models that fit `tag` equally well. Case does not matter."""
    files = sorted(filter(is_gguf_name, files))
    if named := [parts(file)[0] for file in files if _is_name(file, tag)]:
        return _best(named, lambda file: parts(tag.lower())[0] != file.lower())
    models = _models(files)
    if tag.lower() == _DEFAULT_TAG:
        fitting = _best(models, _rank_as_default)
    else:
        word = re.compile(rf"(?<!\w){re.escape(tag)}{_WORD_END}", re.IGNORECASE)
        # `Q4_K_M` is a word of `UD-Q4_K_M` too, which is another quantization.
        exact = [file for file in models if is_exact(file, tag)]
        fitting = exact or _best(filter(word.search, models), lambda file: not _bits(file))
    # Some repositories have a model both whole and in parts.
    distinct = {re.sub(_PART_NUMBER, "", file): file for file in fitting}
    return _best(distinct.values(), _mentions_imatrix)


def is_exact(file: str, tag: str) -> bool:
    """Whether `tag` is the file's name, or the whole name of its quantization."""
    return _is_name(file, tag) or tag.lower() == _quantization(file).lower()


def choices(files: Iterable[str], among: Collection[str] = ()) -> list[str]:
    """A tag for each model, or each in `among`: its quantization if that names it, or its path."""
    models = _models(sorted(filter(is_gguf_name, files)))
    tags = {file: _quantization(file) or file for file in among or models}
    return [tag if choose(models, tag) == file else file for file, tag in tags.items()]


def spell(tags: list[str]) -> str:
    """For a message."""
    return ", ".join(tags[:_MOST_CHOICES]) + ", and more" * (len(tags) > _MOST_CHOICES)


def _best(files: Iterable[str], rank: Callable[[str], Any]) -> list[str]:
    """All the files that share the lowest rank."""
    ranks = {file: rank(file) for file in files}
    lowest = min(ranks.values(), default=None)
    return [file for file, own in ranks.items() if own == lowest]


def _rank_as_default(file: str) -> tuple[object, ...]:
    """After the preferred types come 4 bits and upwards, then 3 and downwards, and then floats."""
    name, bits = _quantization(file).upper(), _bits(file)
    is_not_preferred = (name.removeprefix("UD-") != own for own in _PREFERRED)
    return *is_not_preferred, not bits, bits < 4, abs(bits - 4), name


def _bits(file: str) -> int:
    """The digit in the name of its quantization. 0 for floats, or if the path mentions none."""
    found = re.search(_BITS, _quantization(file))
    return int(found[1]) if found else 0


def _mentions_imatrix(file: str) -> bool:
    return "imatrix" in PurePosixPath(file).name


def _models(files: Iterable[str]) -> list[str]:
    """The first part of each model. Names with `imatrix` come last, as they may be only that."""
    models = [file for file in files if file == parts(file)[0] and _is_model(file)]
    return sorted(models, key=_mentions_imatrix)


def _is_model(file: str) -> bool:
    name = PurePosixPath(file).name
    # `m-F16-imatrix.gguf` is an importance matrix, and `m-Q4_K_M-imatrix.gguf` was made with one.
    is_importance_matrix = "imatrix" in name and "q" not in _quantization(name).lower()
    return not is_importance_matrix and not _COMPANION.search(name)


def _is_name(file: str, tag: str) -> bool:
    return tag.lower() in (file.lower(), PurePosixPath(file).name.lower())


def _quantization(file: str) -> str:
    """The last one that the path mentions. Empty if it mentions none."""
    found: list[str] = re.findall(_QUANTIZATION + _WORD_END, file, re.IGNORECASE)
    return found[-1] if found else ""
