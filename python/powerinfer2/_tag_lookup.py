"""From `owner/name:TAG` to a file. The hub is asked once, and its answer is kept in the cache."""

import json
import os
import zlib
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from pathlib import Path

from . import _cache, _library
from ._cache_names import cached_paths
from ._gguf import parts
from ._hub import tags
from ._hub.repository import Repository, is_gguf_name
from ._progress import announce
from .errors import CheckpointError, DownloadError


class AskHub(Enum):
    """When the hub is asked which file a tag names."""

    ALWAYS = auto()
    UNLESS_CONVERTED = auto()
    NEVER = auto()


def with_file(tagged: Repository, ask: AskHub) -> Repository:
    """The repository with the file that its tag names in place of the tag."""
    remembered = _recall(tagged)
    if remembered and ask is AskHub.UNLESS_CONVERTED and _is_converted(tagged, remembered):
        return tagged.with_file(remembered)
    known = remembered or _exact_match(_converted_files(tagged), tagged.tag)
    if ask is AskHub.NEVER:
        if known is None:
            raise CheckpointError(f"{tagged.name} has not been converted; see `powerinfer2 list`")
        return tagged.with_file(known)
    from . import _delegation

    lookup = partial(_ask_hub, tagged, known)
    file = _delegation.run_unless_imported("huggingface_hub", lookup, f"looking up {tagged.name}")
    if file != remembered:
        announce(f"{tagged.name} is {file}")
        _cache.store(_record(tagged), json.dumps({"name": _key(tagged), "file": file}))
    return tagged.with_file(file)


def _ask_hub(tagged: Repository, known: str | None) -> str:
    """Without the hub, gives the `known` file, or one that the hub's cache has."""
    from ._hub import snapshot

    try:
        files = snapshot.listed_files(tagged)
    except DownloadError:
        if file := known or _exact_match(snapshot.cached_files(tagged), tagged.tag):
            return file
        raise
    if file := tags.choose(files, tagged.tag):
        return file
    if several := tags.matches(files, tagged.tag):
        listed = tags.spell(tags.choices(files, among=several))
        raise CheckpointError(
            f"{tagged.id} has several files for `:{tagged.tag}`; choose one of {listed}"
        )
    if not (choices := tags.choices(files)):
        raise CheckpointError(
            f"{tagged.id} has no model in GGUF; if it is a checkpoint, leave out `:{tagged.tag}`"
        )
    listed = tags.spell(choices)
    raise CheckpointError(f"{tagged.id} has no file for `:{tagged.tag}`; choose one of {listed}")


def _exact_match(files: list[str], tag: str) -> str | None:
    """`files` are only some of the repository's, so a loose match might be the wrong file."""
    return tags.choose([file for file in files if tags.is_exact(file, tag)], tag)


def _is_converted(tagged: Repository, file: str) -> bool:
    return any(map(os.path.lexists, cached_paths(tagged.with_file(file))))


def _converted_files(tagged: Repository) -> list[str]:
    """The repository's files that have a conversion in the cache folder."""
    sources = (Repository.parse(stored.model, None) for stored in _library.stored())
    files = (parts(own.file)[0] for own in sources if own and own.id == tagged.id and own.file)
    return [file for file in files if _is_converted(tagged, file)]


def _key(tagged: Repository) -> str:
    return f"{replace(tagged, tag=tagged.tag.lower()).name}@{tagged.revision or 'main'}"


def _record(tagged: Repository) -> Path:
    """Unlike a `_cache.entry`, it outlives an upgrade, as the conversion does."""
    return _cache.folder() / "tags" / f"{zlib.crc32(_key(tagged).encode()):08x}.json"


def _recall(tagged: Repository) -> str | None:
    try:
        record = json.loads(_cache.recall(_record(tagged)))
        is_sound = record["name"] == _key(tagged) and is_gguf_name(record["file"])
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    return str(record["file"]) if is_sound else None
